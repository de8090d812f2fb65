"""One column of texts or photos, from whatever a user holds them in."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

from calibrax_fn._contract.positional import by_position
from calibrax_fn.data._tables import Frame, frame_header


def as_list(values: Any, what: str) -> list[Any]:
    """The rows in their order. Iterating over a table would give the names of its columns."""
    if isinstance(values, Frame) and len(header := frame_header(values)) == 1:
        values = values[header[0]]
    if isinstance(values, Mapping | Frame):
        raise TypeError(f'Pass one column of {what}, as in `table["name"]`, not the whole table.')
    if isinstance(values, str | bytes | os.PathLike | Set) or not isinstance(values, Iterable):
        raise TypeError(f"Pass a list of {what}, even for one, but got {values!r:.60}.")
    rows = by_position(values)
    # A column of Pillow images of one size would come back as their pixels.
    return list(values if getattr(rows, "ndim", 1) > 1 else rows)
