"""Converting a column of texts or photos to a list, whatever container holds it."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

from calibrax_fn._contract.positional import by_position
from calibrax_fn.data._tables import Frame, frame_header


def as_list(values: Any, what: str) -> list[Any]:
    """The values in row order. A whole table raises, since iterating it gives its column names."""
    if isinstance(values, Frame) and len(header := frame_header(values)) == 1:
        values = values[header[0]]
    if isinstance(values, Mapping | Frame):
        raise TypeError(f'Pass one column of {what}, as in `table["name"]`, not the whole table.')
    if isinstance(values, str | bytes | os.PathLike | Set) or not isinstance(values, Iterable):
        raise TypeError(f"Pass a list of {what}, even for one, but got {values!r:.60}.")
    rows = by_position(values)
    # Conversion to an array turns Pillow images of equal size into pixels, so keep the originals.
    return list(values if getattr(rows, "ndim", 1) > 1 else rows)
