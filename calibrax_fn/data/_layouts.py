"""Inferring whether a folder tree is `<class>/<encounter>/` or `<split>/<class>/`.

The shape of the tree determines whether it is ambiguous: a few top-level folders whose subfolders
have the same names, a single top-level folder, or flat folders beside nested ones. Folder names are
used only to resolve such an ambiguity. If they cannot, an error asks the user.
"""

import collections
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

from calibrax_fn.data._split_names import split_in_name, split_named

# The folders on the way from the root to one photo.
Folders: TypeAlias = tuple[str, ...]

_USUAL_SPLITS = 3
_MAX_SPLITS = 10
_MANY_CLASSES = 10
_ENCOUNTER = re.compile(
    r"(day|night|week|month|year|session|visit|enc(ounter)?|sighting|trip|take|cam(era)?|view"
    r"|vid(eo)?|clip|seq(uence)?|track|left|right|front|back|side|top|bottom)([ _-]?\d.*|[ _-].)?"
    r"|(19|20)\d\d([ _.-]?[01]\d([ _.-]?[0-3]\d(\D.*)?)?)?|\d\d[_.-]\d\d[_.-](19|20)\d\d",
    re.IGNORECASE,
)


def find_split_depth(root: Path, photos: Sequence[Folders], depth: int) -> int:
    """The number of folder levels above the classes. Raises if the layout is ambiguous."""
    photos = [folders for folders in photos if folders]
    tops = {folders[0] for folders in photos}
    nested = _nested(photos, 0, depth)
    if not _named_as_splits(tops, nested):
        level, ambiguity = 0, _top_level_ambiguity(tops, nested)
    else:
        level, ambiguity = 1, _wrapper_ambiguity(photos, depth)
    if ambiguity is None:
        return level
    readings = (
        f"`split_depth={start}` if they are {_examples(photos, start, depth)}"
        for start in range(level, max(_deepest_class(photos, depth), level + 1) + 1)
    )
    raise ValueError(
        f"It is ambiguous which folders of {root} are the classes, since {ambiguity}. Pass "
        f"{', or '.join(readings)}."
    )


def _nested(photos: Sequence[Folders], level: int, depth: int) -> dict[Folders, set[Folders]]:
    """The folders at `level` whose photos mostly lie below class depth, with their subfolders."""
    deeper_minus_flat, inside = collections.Counter(), collections.defaultdict(set)
    for folders in photos:
        deeper = len(folders) > level + depth
        deeper_minus_flat[folders[: level + 1]] += 1 if deeper else -1
        if deeper:
            inside[folders[: level + 1]].add(folders[level + 1 : level + 1 + depth])
    return {folder: names for folder, names in inside.items() if deeper_minus_flat[folder] >= 0}


def _named_as_splits(tops: set[str], nested: dict[Folders, set[Folders]]) -> bool:
    # Beside other classes, one folder named `train` may well hold photos of trains.
    def enough(splits: list[str]) -> bool:
        return len(set(splits)) >= min(2, len(tops))

    mentioned = [split for top in tops if (split := split_in_name(top))]
    if not nested:
        return len(tops) > 1 and all(map(split_in_name, tops)) and enough(mentioned)
    if not any(split_in_name(top) for (top,) in nested):
        return False
    if len(tops) <= _MAX_SPLITS and enough([split for top in tops if (split := split_named(top))]):
        return True
    mostly = 2 * len(mentioned) > len(tops) > 1
    return mostly and enough(mentioned) and not _are_encounters(set().union(*nested.values()))


def _top_level_ambiguity(tops: set[str], nested: dict[Folders, set[Folders]]) -> str | None:
    """Why the top folders may not be the classes, if there is a reason."""
    counts = collections.Counter(name for names in nested.values() for name in names)
    if not nested or len(tops) > _MAX_SPLITS or _are_encounters(counts):
        return None
    if len(tops) == 1:
        return "one folder holds all the photos, in folders of its own"
    recurring = [name for name, count in counts.items() if count > 1]
    few = len(nested) <= _USUAL_SPLITS
    numbered = len({re.sub(r"\d+", "", top) for (top,) in nested}) == 1
    could_be_splits = few or numbered or len(recurring) > len(tops)
    if could_be_splits and recurring and 3 * len(recurring) >= len(counts) > 1:
        # In the common layout `<class>/train/`, the top-level folders are the classes.
        inner_splits = all(split_named(name[-1]) for name in recurring)
        return None if inner_splits else "the same folder names recur under its top folders"
    most = max(map(len, nested.values()))
    if few and len(nested) < len(tops) <= most:
        return "some of its top folders hold photos and others hold folders"
    if few and most >= _MANY_CLASSES:
        return "its few top folders hold many folders"
    return None


def _wrapper_ambiguity(photos: Sequence[Folders], depth: int) -> str | None:
    """Why the folders inside the splits may not be the classes, as in `train/images/<class>/`."""
    seconds = {folders[:2] for folders in photos if len(folders) > 1}
    nested = _nested(photos, 1, depth)
    one_each = len(seconds) == len({split for split, _ in seconds})
    if one_each and nested and not _are_encounters(set().union(*nested.values())):
        return "each split has a single folder, which holds more folders"
    return None


def _are_encounters(names: Collection[Folders]) -> bool:
    """Whether most are named for a time or a view, as `day 2`, `2024-05-01` and `left` are."""
    return 2 * sum(bool(_ENCOUNTER.fullmatch(name[-1])) for name in names) > len(names)


def _deepest_class(photos: Sequence[Folders], depth: int) -> int:
    return min(max(map(len, photos)) - depth, 3)


def _examples(photos: Sequence[Folders], start: int, depth: int) -> str:
    names = sorted({"/".join(f[start : start + depth]) for f in photos if len(f) >= start + depth})
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
