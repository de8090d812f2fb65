"""From the names of classes to the integers that losses take, and back."""

import warnings

import equinox as eqx
import numpy as np
from jaxtyping import Integer, Shaped

from calibrax_fn._contract.types import AnyArray, typechecked
from calibrax_fn.data.tables import plain
from calibrax_fn.evaluation.identities import Name, Names, as_names, codes_in


class LabelEncoding(eqx.Module):
    """What the integers from `encode_labels` stand for.

    Attributes:
        class_names: The name of each known class, at its integer. `build_gallery` takes these.
        unknown: The label of unknown rows, whose integers follow those of the known classes.
        num_classes: The known classes and the unknown rows together.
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
        unknown: The label, such as `"oos"`, of rows that belong to no class. Each becomes a class
            of one, so that two of them never count as a match.

    >>> (train, test), encoding = data.encode_labels(["bee", "ant"], ["?", "bee", "?"], unknown="?")
    >>> train.tolist(), test.tolist(), encoding.class_names
    ([1, 0], [2, 1, 3], ('ant', 'bee'))
    """
    names = [as_names("labels", split) for split in splits]
    marker = None if unknown is None else as_names("unknown", [unknown])[0]
    samples = [split[0] for split in names if split] + ([] if marker is None else [marker])
    if len(set(map(type, samples))) > 1:
        raise TypeError(
            f"The splits and `unknown` must be all strings or all integers, but hold {samples}."
        )
    known = tuple(dict.fromkeys(name for split in names for name in sorted(set(split) - {marker})))
    _warn_of_twins([name for name in (*known, marker) if isinstance(name, str)])
    codes, count = [codes_in(known, split, "labels") for split in names], len(known)
    for split in codes:
        rows = np.flatnonzero(split < 0)
        split[rows] = count + np.arange(len(rows))
        count += len(rows)
    return codes, LabelEncoding(known, marker, count)


@typechecked
def decode_labels(
    encoding: LabelEncoding, labels: Integer[AnyArray, "*shape"]
) -> Shaped[np.ndarray, "*shape"]:
    """The names that integers from `encode_labels` stand for.

    >>> (labels,), encoding = data.encode_labels(["bee", "?", "ant"], unknown="?")
    >>> data.decode_labels(encoding, labels).tolist()
    ['bee', '?', 'ant']
    """
    codes = np.asarray(labels).astype(np.int64)
    wrong = codes[(codes < 0) | (codes >= encoding.num_classes)]
    if wrong.size:
        raise ValueError(f"Label {wrong[0]} is none of the {encoding.num_classes} encoded classes.")
    names = np.array([*encoding.class_names, encoding.unknown], object)
    return np.asarray(names[np.minimum(codes, len(encoding.class_names))], object)


def _warn_of_twins(names: list[str]) -> None:
    """Point out the first two names that look like one name typed in two ways."""
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(plain(name), name)) != name:
            message = f"The labels {twin!r} and {name!r} look alike, but count as different."
            return warnings.warn(message, stacklevel=3)
