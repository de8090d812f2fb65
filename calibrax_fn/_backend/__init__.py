"""The choices that depend on the device: CPU kernels, the rewriting of a trace, and threads."""
