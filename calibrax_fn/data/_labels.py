"""From the names of classes to the integers that losses take, and back."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Integer, Shaped

from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray
from calibrax_fn._evaluation.identities import (
    Name,
    Names,
    UnknownLabel,
    as_cells,
    as_labels,
    as_names,
    classes_in,
    codes_in,
    is_unknown,
)


class LabelEncoding(eqx.Module):
    """What the integers from `encode_labels` stand for.

    Attributes:
        class_names: The name of each known class, at its integer. `build_gallery` takes these.
        unknown: The label of strangers, if any, whose integers follow those of the known classes.
        num_classes: The known classes and the strangers together.
    """

    class_names: tuple[Name, ...] = eqx.field(static=True)
    unknown: Name | None = eqx.field(static=True)
    num_classes: int = eqx.field(static=True)


@typechecked
def encode_labels(
    *splits: Names, unknown: Name | np.integer | None = None
) -> tuple[list[Integer[np.ndarray, "_"]], LabelEncoding]:
    """The labels of each split as integers, which mean the same in all of them, and their meaning.

    The first split's classes are numbered from 0 in sorted order, then those that each further
    split adds. So with the training labels first, a table of proxies needs no spare rows.
    Names that differ only in letter case or spacing stay apart, with a warning.

    Args:
        splits: The labels of each: all strings, or all integers.
        unknown: A label, such as `"oos"`, that marks strangers as `"unknown"` always does. Each of
            them becomes a class of one, so that two of them never count as a match.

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
    """The names that integers from `encode_labels` stand for.

    A marker such as `"?"` comes back as a string that splits, galleries and metrics still know for
    a stranger's.

    >>> (labels,), encoding = data.encode_labels(["bee", "?", "ant"], unknown="?")
    >>> data.decode_labels(encoding, labels).tolist()
    ['bee', '?', 'ant']
    """
    codes = np.asarray(labels).astype(np.int64)
    wrong = codes[(codes < 0) | (codes >= encoding.num_classes)]
    if wrong.size:
        raise ValueError(f"Label {wrong[0]} is none of the {encoding.num_classes} encoded classes.")
    marker = encoding.unknown
    stranger = UnknownLabel(marker) if isinstance(marker, str) else marker
    names = np.array([*encoding.class_names, stranger], object)
    return np.asarray(names[np.minimum(codes, len(encoding.class_names))], object)


def _marked(split: Names, marker: Name | None) -> list[Any]:
    """The labels, with an `UnknownLabel` wherever they are the marker."""
    labels = as_cells("labels", split)
    return [UnknownLabel(x) if isinstance(x, Name) and x == marker else x for x in labels]
