"""The losses, one file per family, with what they learn and the transforms between them."""
