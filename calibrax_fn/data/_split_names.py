"""Recognising the names of splits in their common spellings."""

import re

_SPELLINGS = {
    "train": "train training",
    "val": "val valid validation validate",
    "dev": "dev",
    "test": "test testing",
    "eval": "eval evaluation",
    "query": "query queries",
    "gallery": "gallery",
}
_SPLITS = {word: split for split, words in _SPELLINGS.items() for word in words.split()}


def split_named(name: str) -> str | None:
    """The split that the whole name stands for: `"train"` for `Training`."""
    return _SPLITS.get(name.strip(" .:").lower())


def split_in_name(name: str) -> str | None:
    """The one split among the name's words: `"train"` for `seg_train` or `TrainSet2`."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    found = {_SPLITS.get(re.sub("(set|data)$", "", word)) for word in words} - {None}
    return found.pop() if len(found) == 1 else None
