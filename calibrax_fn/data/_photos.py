"""A list of labelled photos, and reading it as a stream."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Integer

from calibrax_fn._contract.positional import by_position
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray, Size
from calibrax_fn._evaluation.identities import Column, canonical_name
from calibrax_fn._training.inputs.streams import Stream, stream
from calibrax_fn.data._decoding import Transform, Warn, as_array, check_sizing, decode, warn_once
from calibrax_fn.data._levels import PixelRange, check_pixel_range
from calibrax_fn.data._split_names import split_in_name, split_named
from calibrax_fn.data._tables import Texts


def _column(values: Any) -> Any:
    values = by_position(values)
    return np.array(values, object) if isinstance(values, list | tuple) else values


def _boxes(values: Any) -> Any:
    return None if values is None else np.asarray(by_position(values), float)


class Photos(eqx.Module):
    """The paths and annotations of a set of photos, as arrays with one row per photo.

    It holds no pixels. Lists and data frame columns are converted to arrays, in row order.

    Attributes:
        paths: The file paths, as strings.
        labels: The class names.
        splits: Split names such as `"train"`, or `None`.
        groups: Ids of photos that a split must keep together, such as an encounter, or `None`.
        boxes: `(left, top, right, bottom)` in pixels, with NaNs for a whole photo, or `None`.
    """

    paths: Texts = eqx.field(converter=_column)
    labels: Texts = eqx.field(converter=_column)
    splits: Texts | None = eqx.field(converter=_column, default=None)
    groups: Texts | None = eqx.field(converter=_column, default=None)
    boxes: Float[np.ndarray, "rows 4"] | None = eqx.field(converter=_boxes, default=None)

    def __check_init__(self) -> None:
        lengths = {name: len(column) for name, column in vars(self).items() if column is not None}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"Each column needs one row for each photo, but they have {lengths}.")


@typechecked
def select(
    photos: Photos,
    rows: str | slice | Sequence[int] | Integer[AnyArray, "_"] | Bool[AnyArray, "_"] | Column,
) -> Photos:
    """Select a subset of the photos.

    Args:
        photos: The photos to select from.
        rows: Indices, a boolean mask, a slice or the name of a split. `"train"` also matches a
            split named `Training`, or `train_set` if it is the only candidate.

    >>> photos = data.Photos(np.array(["a.jpg", "b.jpg"]), np.array(["ant", "bee"]))
    >>> data.select(photos, photos.labels == "bee").paths.tolist()
    ['b.jpg']
    """
    if isinstance(rows, str):
        if photos.splits is None:
            raise ValueError(
                "These photos have no splits. Name a table's column with `split=`, or make a "
                "split with `split_by_class` or `split_by_group`."
            )
        rows = _in_split(photos.splits, rows)
    index = list(rows) if isinstance(rows, Sequence) else by_position(rows)
    if np.ndim(index) > 1:
        raise ValueError(f"`rows` must have one dimension, but has shape {np.shape(index)}.")
    return jax.tree.map(lambda column: column[index], photos)


def _in_split(splits: Texts, wanted: str) -> Bool[np.ndarray, "rows"]:
    def spelling(name: str) -> str:
        return split_named(name) or canonical_name(name)

    cells = list(map(str, splits))
    names = sorted(set(cells))
    chosen = {name for name in names if spelling(name) == spelling(wanted)}
    near = {name for name in names if split_in_name(name) == spelling(wanted)}
    if not chosen and len(near) != 1:
        raise ValueError(f"There is no split {wanted!r}, only {names!r:.200}.")
    return np.array([cell in (chosen or near) for cell in cells], bool)


@typechecked
def photo_stream(
    photos: Photos,
    *,
    size: Size | None = None,
    transform: Transform | None = None,
    pixel_range: PixelRange | None = None,
    num_workers: Size = 2,
) -> Stream:
    """Make a stream for `fit` and `embed` that decodes the photos as they are needed.

    Args:
        photos: From `photo_folder` or `photo_table`.
        size: Each photo's shorter side is resized to this and its centre is cropped, which gives
            uint8 of shape `(size, size, 3)`.
        transform: Instead of `size`, a function from the image that `open_photo` returns to an
            array of fixed shape. Put random transforms in `augment`, which receives a key.
        pixel_range: As for `open_photo`.
        num_workers: The number of decoding threads.

    >>> Image.new("RGB", (40, 30)).save("ant.jpg")
    >>> data.photo_stream(data.Photos(np.array(["ant.jpg"]), np.array(["ant"])), size=8).size
    1
    """
    side, checked_range, warn = (
        check_sizing(size, transform),
        check_pixel_range(pixel_range),
        warn_once(),
    )
    load = functools.partial(_load_row, photos, side, transform, checked_range, warn)
    return stream(range(len(photos.paths)), num_workers=num_workers, transform=load)


def _load_row(
    photos: Photos,
    side: int | None,
    transform: Transform | None,
    pixel_range: PixelRange | None,
    warn: Warn,
    row: int,
) -> Any:
    box = None if photos.boxes is None else photos.boxes[row]
    return as_array(decode(photos.paths[row], box, side, pixel_range, warn), transform)
