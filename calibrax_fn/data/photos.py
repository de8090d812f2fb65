"""A list of labelled photos, and reading it as a stream."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Integer

from calibrax_fn._contract.types import AnyArray, Size, typechecked
from calibrax_fn.data.decoding import Transform, check_sizing, load_photo
from calibrax_fn.data.tables import Texts, plain
from calibrax_fn.training.streams import Stream, stream


class Photos(eqx.Module):
    """Where photos are and what is known of them, in arrays with one row each. It holds no pixels.

    Attributes:
        paths: The files, as strings.
        labels: The names of their classes.
        splits: Names such as `"train"`, if the source has them.
        groups: What a split must keep together, such as an encounter, if the source has it.
        boxes: `(left, top, right, bottom)` in pixels, or NaNs for a whole photo.
    """

    paths: Texts
    labels: Texts
    splits: Texts | None = None
    groups: Texts | None = None
    boxes: Float[np.ndarray, "rows 4"] | None = None


@typechecked
def select(
    photos: Photos, rows: str | slice | Sequence[int] | Integer[AnyArray, "_"] | Bool[AnyArray, "_"]
) -> Photos:
    """Some of the photos: by the name of a split, in any letter case, or by indices or a mask.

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
        chosen = np.array([plain(name) == plain(rows) for name in photos.splits], bool)
        if not chosen.any():
            names = sorted(set(photos.splits.tolist()))
            raise ValueError(f"There is no split {rows!r}, only {names!r:.200}.")
        rows = chosen
    index = list(rows) if isinstance(rows, Sequence) else rows
    return jax.tree.map(lambda column: column[index], photos)


@typechecked
def photo_stream(
    photos: Photos,
    *,
    size: Size | None = None,
    transform: Transform | None = None,
    num_workers: Size = 2,
) -> Stream:
    """The photos as inputs for `fit` and `embed`, decoded as they are needed.

    Args:
        photos: From `photo_folder` or `photo_table`.
        size: Each photo's shorter side is scaled to this, and its centre is cut out: uint8 of shape
            `(size, size, 3)`.
        transform: In place of `size`, a function from what `open_photo` returns to an array that
            always has one shape. Randomness belongs in `augment`, where it is keyed.
        num_workers: Threads that decode.

    >>> Image.new("RGB", (40, 30)).save("ant.jpg")
    >>> data.photo_stream(data.Photos(np.array(["ant.jpg"]), np.array(["ant"])), size=8).size
    1
    """
    load = functools.partial(_load_row, photos, check_sizing(size, transform), transform)
    return stream(range(len(photos.paths)), num_workers=num_workers, transform=load)


def _load_row(photos: Photos, size: int | None, transform: Transform | None, row: int) -> Any:
    box = None if photos.boxes is None else photos.boxes[row]
    return load_photo(photos.paths[row], size=size, transform=transform, box=box)
