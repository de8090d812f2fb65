"""Labels and group ids as users have them: strings, or integers of up to 64 bits."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from jaxtyping import Integer

Name: TypeAlias = str | int


@runtime_checkable
class Column(Protocol):
    """An array, or a column of a table."""

    def __array__(self) -> Any: ...


Names: TypeAlias = Sequence[Any] | Column

UNKNOWN = "unknown"


class UnknownLabel(str):
    """A marker of the user's choice, such as `"?"`, that means what `"unknown"` does."""


def as_names(argument: str, values: Names, count: int | None = None) -> list[Any]:
    """`values` as Python strings or Python integers, so that no cast can merge two of them."""
    array = np.asarray(values, object)
    if array.ndim != 1 or count not in (None, len(array)):
        wanted = "one dimension" if count is None else f"one entry for each of {count} rows"
        raise ValueError(f"`{argument}` must have {wanted}, but has shape {array.shape}.")
    names = [x.item() if hasattr(x, "item") else x for x in array.tolist()]
    kinds = {str if isinstance(name, str) else type(name) for name in names}
    if len(kinds) > 1 or not kinds <= {str, int}:
        found = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"`{argument}` must be all strings or all integers, but holds {found}.")
    return names


def codes_in(
    vocabulary: Sequence[Name], names: Sequence[Name], argument: str
) -> Integer[np.ndarray, "rows"]:
    """The position of each name in `vocabulary`, or -1."""
    check_same_kind(vocabulary, names, argument)
    position = {name: code for code, name in enumerate(vocabulary)}
    return np.array([position.get(name, -1) for name in names], np.int32)


def check_same_kind(vocabulary: Sequence[Name], names: Sequence[Name], argument: str) -> None:
    """Refuse strings against integers, where nothing could ever match."""
    if vocabulary and names and type(vocabulary[0]) is not type(names[0]):
        raise TypeError(
            f"`{argument}` are like {names[0]!r}, but the gallery's are like {vocabulary[0]!r}: "
            "both must be strings, or both integers."
        )
