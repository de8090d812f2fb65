"""The losses. `pairs` and `classes` hold the formulas, which are written with `custom`."""
