"""Axes, colours, and drawing users' text without interpreting it."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

# These colours stay distinguishable with any kind of colour blindness.
RIGHT, WRONG, GREY = "#0072B2", "#D55E00", "#777777"


def one_axes(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def grid_of_axes(axes: Any, shape: tuple[int, int], inches: tuple[float, float]) -> np.ndarray:
    """The given axes as a grid, or a new figure with panels of the given width and height."""
    if axes is None:
        size = shape[1] * inches[0], shape[0] * inches[1]
        return plt.subplots(*shape, figsize=size, squeeze=False, layout="constrained")[1]
    if np.size(axes) != shape[0] * shape[1]:
        raise ValueError(
            f"This picture needs {shape[0]} × {shape[1]} axes, but got {np.size(axes)}."
        )
    return np.reshape(axes, shape)


def literal(text: Any) -> dict[str, Any]:
    """Properties that make a `Text` show `text` verbatim, so dollar signs start no formula."""
    return {"text": str(text), "parse_math": False, "usetex": False}


def add_legend(ax: Axes, handles: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    """A legend that also shows the names that matplotlib would hide or read as formulas."""
    legend = ax.legend(handles, ["-"] * len(names), **options)
    for entry, name in zip(legend.get_texts(), names, strict=True):
        entry.set(**literal(name))
