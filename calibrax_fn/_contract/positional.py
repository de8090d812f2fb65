"""Reading a column or a data frame by position, whatever its index says."""

from typing import Any

import numpy as np


def by_position(values: Any) -> Any:
    """A column or a data frame of pandas, Polars or Arrow as a NumPy array. All else as it is.

    After a shuffle or a filter, `column[3]` in pandas is not the fourth row. Cells that hold
    numbers, or arrays of one shape, give an array of numbers; other cells stay objects.
    """
    if not hasattr(values, "to_numpy"):
        return values
    array = np.asarray(values)
    if array.dtype != object or any(isinstance(cell, str) for cell in array.flat):
        return array
    try:
        numbers = np.array(array.tolist())
    except ValueError:
        return array
    return numbers if numbers.dtype.kind in "biuf" else array
