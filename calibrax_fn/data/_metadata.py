"""Listing photos from a metadata table."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calibrax_fn._contract import options
from calibrax_fn._contract.paths import local_path
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._evaluation.identities import UnknownLabel
from calibrax_fn.data._folders import first_few
from calibrax_fn.data._photos import Photos
from calibrax_fn.data._tables import FilePath, Frame, Texts, read_table, source_name

# A comma before exactly three digits could as well mark thousands.
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")
_NO_VALUE = {"", "na", "n/a", "nan", "none", "null", "[]"}


@typechecked
def photo_table(
    file: FilePath | Frame,
    *,
    path: str = "path",
    label: str = "label",
    split: str | None = None,
    group: str | None = None,
    box: str | Sequence[str] | None = None,
    box_format: str | None = None,
    root: FilePath | None = None,
    unknown: str | None = None,
    encoding: str | None = None,
    quoted: bool | None = None,
    sheet: str | None = None,
) -> Photos:
    """List the photos in a metadata table, in row order. Missing files raise an error.

    Args:
        file: A file or a data frame, in any format that `read_table` accepts.
        path: The column of paths, with `/` or `\\` as the separator.
        label: The column of class names.
        split: The column of split names, if any.
        group: The column of group ids, if any.
        box: The bounding boxes, in pixels: four columns, or one with cells like `[10, 20, 64, 48]`.
            A row whose box is empty or `NA` uses its whole photo.
        box_format: Required with `box`: `"xywh"` (left, top, width, height) or `"xyxy"` (left, top,
            right, bottom).
        root: The folder that relative paths start from. By default, the table's folder or, for a
            data frame, the working directory.
        unknown: The label of photos that belong to no known class. Rows with this label, in any
            letter case, and rows with no label are treated like `"unknown"` by splits, galleries
            and metrics. By default a row with no label is an error.
        encoding, quoted, sheet: As for `read_table`.

    >>> Image.new("RGB", (40, 30)).save("1.jpg")
    >>> _ = Path("photos.csv").write_text("path,animal,split\\n1.jpg,Z-07,train\\n")
    >>> photos = data.photo_table("photos.csv", label="animal", split="split")
    >>> data.select(photos, "train").labels.tolist()
    ['Z-07']
    """
    box_columns = [box] if isinstance(box, str) else list(box or ())
    if box_columns:
        options.one_of("xywh", "xyxy")("box_format", box_format)
    columns = [name for name in (path, label, split, group, *box_columns) if name is not None]
    optional = box_columns if unknown is None else [label, *box_columns]
    table = read_table(
        file, *columns, allow_empty=optional, encoding=encoding, quoted=quoted, sheet=sheet
    )
    default_root = Path() if isinstance(file, Frame) else local_path(file).parent
    root = Path(default_root if root is None else root).absolute()
    paths = [str(root / cell.replace("\\", "/")) for cell in table[path]]
    if missing := [photo for photo in paths if not Path(photo).is_file()]:
        raise FileNotFoundError(
            f"{len(missing)} of the {len(paths)} photos in {source_name(file)} do not exist: "
            f"{first_few(missing)}. Relative paths start at `root`, which is {root}."
        )
    rows = zip(paths, *(table[side] for side in box_columns), strict=True)
    boxes = np.array([_box(p, cells, box_format) for p, *cells in rows]) if box_columns else None
    return Photos(
        paths=np.array(paths, object),
        labels=table[label] if unknown is None else _marked(table[label], unknown),
        splits=None if split is None else table[split],
        groups=None if group is None else table[group],
        boxes=boxes,
    )


def _marked(labels: Texts, unknown: str) -> Texts:
    """Replace `unknown` and empty labels with an `UnknownLabel`, for other functions to see."""
    marker, spellings = UnknownLabel(unknown), ("", unknown.strip().casefold())
    return np.array([marker if name.casefold() in spellings else name for name in labels], object)


def _box(photo: str, cells: list[str], box_format: str | None) -> list[float]:
    """`(left, top, right, bottom)` from the cells of one row."""
    if _NO_VALUE.issuperset(map(str.lower, cells)):
        return [math.nan] * 4
    numbers = re.split(r"[,;\s]+", cells[0].strip("[]() ")) if len(cells) == 1 else cells
    try:
        left, top, right, bottom = (float(_DECIMAL_COMMA.sub(".", number)) for number in numbers)
    except ValueError as error:
        raise ValueError(
            f"The box of {photo} must be four numbers, written like 1234.5, but is {cells}."
        ) from error
    if box_format == "xywh":
        right, bottom = left + right, top + bottom
    if not (1 < right - left < math.inf and 1 < bottom - top < math.inf):
        raise ValueError(
            f"The box of {photo}, {cells} as {box_format}, is not more than a pixel wide and high. "
            "Boxes are in pixels, not in fractions of the photo."
        )
    return [left, top, right, bottom]
