"""Encoding class names as the integers that losses take, and decoding them again."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Integer, Shaped

from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray
from calibrax_fn._evaluation.identities import (
    Name,
    Names,
    UnknownCode,
    UnknownLabel,
    as_cells,
    as_labels,
    as_names,
    classes_in,
    codes_in,
    is_unknown,
)


class LabelEncoding(eqx.Module):
    """The meaning of the integers from `encode_labels`.

    Attributes:
        class_names: The name of each known class, indexed by its integer. `build_gallery` accepts
            these.
        unknown: The label of the unknown examples, if any. Their integers follow those of the known
            classes.
        num_classes: The number of known classes plus the number of unknown examples.
    """

    class_names: tuple[Name, ...] = eqx.field(static=True)
    unknown: Name | None = eqx.field(static=True)
    num_classes: int = eqx.field(static=True)


@typechecked
def encode_labels(
    *splits: Names, unknown: Name | np.integer | None = None
) -> tuple[list[Integer[np.ndarray, "_"]], LabelEncoding]:
    """Encode the labels of several splits as integers, with one numbering for all of them.

    The first split's classes are numbered from 0 in sorted order, followed by the new classes of
    each further split. So if the training labels come first, a table of proxies needs no unused
    rows. Names that differ only in letter case or spacing stay separate classes, with a warning.

    Args:
        splits: The labels of each split: all strings, or all integers.
        unknown: A label, such as `"oos"`, to treat like `"unknown"`. Each example with either label
            gets an integer of its own, so that no two of them count as a match.

    Returns:
        A list with the integer labels of each split, and the `LabelEncoding`.

    >>> (train, test), encoding = data.encode_labels(["bee", "ant"], ["?", "bee", "?"], unknown="?")
    >>> train.tolist(), test.tolist(), encoding.class_names
    ([1, 0], [2, 1, 3], ('ant', 'bee'))
    """
    marker = None if unknown is None else as_names("unknown", [unknown])[0]
    columns = [_marked(split, marker) for split in splits]
    firsts = (next((x for x in column if not is_unknown(x)), None) for column in columns)
    samples = [x for x in (*firsts, marker) if isinstance(x, Name) and not is_unknown(x)]
    if len({isinstance(sample, str) for sample in samples}) > 1:
        raise TypeError(
            f"The splits and `unknown` must be all strings or all integers, but hold {samples}."
        )
    names, known = [], {}
    spelling = [UnknownLabel(marker)] if isinstance(marker, str) else []
    for column in columns:
        names.append(as_labels("labels", column, known=[*known, *spelling]))
        known |= dict.fromkeys(classes_in(names[-1]))
    if marker is None:
        marker = next((x for column in columns for x in column if is_unknown(x)), None)
    codes, count = [codes_in(tuple(known), split, "labels") for split in names], len(known)
    for split in codes:
        rows = np.flatnonzero(split < 0)
        split[rows] = count + np.arange(len(rows))
        count += len(rows)
    return codes, LabelEncoding(tuple(known), marker, count)


@typechecked
def decode_labels(
    encoding: LabelEncoding, labels: Integer[AnyArray, "*shape"]
) -> Shaped[np.ndarray, "*shape"]:
    """Convert integers from `encode_labels` back to class names.

    The `unknown` marker comes back as a subclass of `str` or `int`, which splits, galleries and
    metrics treat like `"unknown"`.

    >>> (labels,), encoding = data.encode_labels(["bee", "?", "ant"], unknown="?")
    >>> data.decode_labels(encoding, labels).tolist()
    ['bee', '?', 'ant']
    """
    codes = np.asarray(labels).astype(np.int64)
    wrong = codes[(codes < 0) | (codes >= encoding.num_classes)]
    if wrong.size:
        raise ValueError(f"Label {wrong[0]} is none of the {encoding.num_classes} encoded classes.")
    marker = encoding.unknown
    kind = UnknownLabel if isinstance(marker, str) else UnknownCode
    stranger = None if marker is None else kind(marker)
    names = np.array([*encoding.class_names, stranger], object)
    return np.asarray(names[np.minimum(codes, len(encoding.class_names))], object)


def _marked(split: Names, marker: Name | None) -> list[Any]:
    """The labels, with an `UnknownLabel` wherever they are the marker."""
    labels = as_cells("labels", split)
    return [UnknownLabel(x) if isinstance(x, Name) and x == marker else x for x in labels]
