"""Validating and encoding users' labels and group ids: strings, or integers of up to 64 bits.

A *stranger* is an example labelled "unknown". It is treated as a class of its own, so it matches
nothing, not even another stranger. `as_labels` reads labels, and gives every stranger the label
`UNKNOWN`. `as_names` reads group ids, where "unknown" is an ordinary id, because rows whose group
is unknown may well come from the same encounter.
"""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from jaxtyping import Bool, Integer

Name: TypeAlias = str | int


@runtime_checkable
class Column(Protocol):
    """An array, or a column of a table."""

    def __array__(self) -> Any: ...


Names: TypeAlias = Sequence[Any] | Column

UNKNOWN = "unknown"

_SEPARATORS = re.compile(r"[\s_-]+")


class UnknownLabel(str):
    """A label of the user's choice, such as `"?"`, that is treated like `"unknown"`."""


class UnknownCode(int):
    """The same for an integer marker, such as -1."""


def canonical_name(name: str) -> str:
    """Normalise case, separators and final punctuation: `Class Name:` becomes `class_name`."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".:")
    return folded if folded.isalnum() else _SEPARATORS.sub("_", folded)


def is_unknown(name: Any) -> bool:
    """Whether a label marks a stranger."""
    if isinstance(name, UnknownLabel | UnknownCode):
        return True
    return isinstance(name, str) and name.strip().lower() == UNKNOWN


def strangers_in(labels: Sequence[Name]) -> Bool[np.ndarray, "rows"]:
    """A mask of the labels that mark a stranger."""
    return np.fromiter(map(is_unknown, labels), bool, len(labels))


def as_names(argument: str, values: Names, count: int | None = None) -> list[Any]:
    """Convert to Python strings or integers, so that no dtype cast can merge two values."""
    names = as_cells(argument, values, count)
    _check_one_kind(argument, names, names)
    return names


def as_labels(
    argument: str, values: Names, count: int | None = None, *, known: Iterable[Name] = ()
) -> list[Any]:
    """Like `as_names`, but every stranger's label becomes `UNKNOWN`, even among integers.

    Warns if a label is not among the `known` classes, but looks like another spelling of one of
    them, or of another label.
    """
    labels = as_cells(argument, values, count)
    named = [label for label in labels if not is_unknown(label)]
    _check_one_kind(argument, named, labels)
    distinct = dict.fromkeys(named)
    for label in distinct:
        if isinstance(label, str) and not label.strip():
            raise _missing(argument, labels, labels.index(label))
    known = list(known)
    check_same_kind(known, named, argument)
    if len(named) == len(labels):
        warn_of_look_alikes("labels", distinct, known)
        return labels
    # A plain string that equals an `UnknownLabel` in the same column also marks a stranger.
    markers = {label for label in labels if is_unknown(label)}
    warn_of_look_alikes("labels", distinct, [*known, *sorted(markers, key=str)])
    return [UNKNOWN if label in markers else label for label in labels]


def classes_in(labels: Iterable[Name]) -> list[Any]:
    """The distinct labels from `as_labels`, sorted, without strangers."""
    return sorted(set(labels) - {UNKNOWN})


def warn_of_look_alikes(kind: str, names: Iterable[Name], known: Sequence[Name] = ()) -> None:
    """Warn about the first name not in `known` that looks like a respelling of another."""
    old = set(known)
    new = [name for name in dict.fromkeys(names) if isinstance(name, str) and name not in old]
    seen = {canonical_name(name): name for name in known if isinstance(name, str)} if new else {}
    for name in new:
        if (look_alike := seen.setdefault(canonical_name(name), name)) != name:
            return warnings.warn(
                f"The {kind} {look_alike!r} and {name!r} look alike, but count as different. "
                "If they are the same, spell them the same.",
                stacklevel=3,
            )


def codes_in(
    vocabulary: Sequence[Name], names: Sequence[Name], argument: str
) -> Integer[np.ndarray, "rows"]:
    """The index of each name in `vocabulary`, or -1 if it is not there."""
    check_same_kind(vocabulary, names, argument)
    position = {name: code for code, name in enumerate(vocabulary)}
    return np.array([position.get(name, -1) for name in names], np.int32)


def check_same_kind(vocabulary: Sequence[Name], names: Sequence[Name], argument: str) -> None:
    """Raise if one side has strings and the other integers, since nothing could ever match."""
    theirs, ours = (next((x for x in xs if not is_unknown(x)), None) for xs in (vocabulary, names))
    if None not in (theirs, ours) and isinstance(theirs, str) != isinstance(ours, str):
        raise TypeError(
            f"`{argument}` are like {ours!r}, but the gallery's are like {theirs!r}: "
            "both must be strings, or both integers."
        )


def as_cells(argument: str, values: Names, count: int | None = None) -> list[Any]:
    """A column as a list of Python values, in row order. Their types are not checked."""
    array = np.asarray(values, object)
    if array.ndim != 1 or count not in (None, len(array)):
        wanted = "one dimension" if count is None else f"one entry for each of {count} rows"
        raise ValueError(f"`{argument}` must have {wanted}, but has shape {array.shape}.")
    return [x.item() if hasattr(x, "item") else x for x in array.tolist()]


def _check_one_kind(argument: str, names: list[Any], column: list[Any]) -> None:
    """Raise unless `names` are all strings or all integers. A missing value's row is named."""
    kinds = {str if issubclass(kind, str) else kind for kind in set(map(type, names))}
    if len(kinds) <= 1 and kinds <= {str, int}:
        return
    for row, name in enumerate(column):
        # Compared as text, because comparing with pandas' NA does not give a truth value.
        if not isinstance(name, str) and str(name) in ("None", "nan", "<NA>", "NaT"):
            raise _missing(argument, column, row)
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(f"`{argument}` must be all strings or all integers, but holds {found}.")


def _missing(argument: str, column: list[Any], row: int) -> ValueError:
    return ValueError(
        f"`{argument}` is missing in row {row}, which holds {column[row]!r}. Drop such rows, or "
        f'fill them in, with "{UNKNOWN}" where nobody knows.'
    )
