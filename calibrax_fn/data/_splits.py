"""Train/test splits that keep classes or groups from leaking into the test set.

An example labelled "unknown" (a *stranger*) belongs to no class, and never goes to `train`.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Integer

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key, Scalar, Size
from calibrax_fn._evaluation.identities import (
    Names,
    as_labels,
    as_names,
    classes_in,
    codes_in,
    warn_of_look_alikes,
)

_check_share = options.number("between 0 and 1, both excluded", lambda x: (x > 0) & (x < 1))


class Split(NamedTuple):
    """The row indices of each side, in ascending order. Neither side is empty."""

    train: Integer[np.ndarray, "train"]
    test: Integer[np.ndarray, "test"]


@typechecked
def split_by_class(labels: Names, *, key: Key, test_fraction: Scalar = 0.2) -> Split:
    """Hold out whole classes, to measure generalisation to classes unseen in training.

    Args:
        labels: The label of each row. Rows labelled `"unknown"` go to `test`.
        key: The random key that determines the split.
        test_fraction: The fraction of the classes to hold out. Each side gets at least one.

    >>> train, test = data.split_by_class(list("aabbccddee"), key=jax.random.key(0))
    >>> len(train), len(test)
    (8, 2)
    """
    classes = _shuffled_classes(labels, _generator(key))
    held_out = classes < _held_out_count(
        "test_fraction", test_fraction, classes[classes >= 0], "classes"
    )
    return _split(~held_out, held_out)


@typechecked
def split_by_group(
    groups: Names, *, key: Key, test_fraction: Scalar = 0.2, labels: Names | None = None
) -> Split:
    """Hold out whole groups, such as encounters, whose rows are too alike to be on both sides.

    Args:
        groups: The group id of each row. With `range(rows)`, each row is a group of its own.
        key: The random key that determines the split.
        test_fraction: The fraction of the groups to hold out. Each side gets at least one.
        labels: If given, every class keeps a group in `train`, even if that makes `test` smaller
            than requested. Rows labelled `"unknown"` go to `test`, or to neither side if their
            group is in `train`.

    >>> train, test = data.split_by_group([1, 1, 2, 2], key=jax.random.key(0), labels=list("abab"))
    >>> len(train), len(test)
    (2, 2)
    """
    random = _generator(key)
    group_ids = _shuffled_groups(groups, random)
    if labels is None:
        train = group_ids >= _held_out_count("test_fraction", test_fraction, group_ids, "groups")
    else:
        classes = _shuffled_classes(labels, random, len(group_ids))
        train = _training_rows(classes >= 0, group_ids, classes, test_fraction)
    return _split(train, ~np.isin(group_ids, group_ids[train]))


@typechecked
def split_open_set(
    labels: Names,
    *,
    key: Key,
    unknown_fraction: Scalar = 0.2,
    test_fraction: Scalar = 0.2,
    groups: Names | None = None,
) -> Split:
    """Make an open-set split, as `choose_threshold` needs.

    `test` gets all rows of some classes, as unknown queries, and some rows of the other classes, as
    known queries.

    Args:
        labels: The label of each row. Rows labelled `"unknown"` join the unknown queries.
        key: The random key that determines the split.
        unknown_fraction: The fraction of the classes that are absent from `train`.
        test_fraction: The fraction of the other classes' rows, or groups, that go to `test`. Each
            of those classes keeps at least one in `train`.
        groups: If given, no group is on both sides. A row of an unknown class whose group is in
            `train` goes to neither side.

    >>> labels = np.repeat(np.arange(5), 5)
    >>> train, test = data.split_open_set(labels, key=jax.random.key(0))
    >>> len(set(labels[train])), len(train), len(test)
    (4, 16, 9)
    """
    random = _generator(key)
    classes = _shuffled_classes(labels, random)
    group_ids = _shuffled_groups(groups, random, len(classes))
    known = classes >= _held_out_count(
        "unknown_fraction", unknown_fraction, classes[classes >= 0], "classes"
    )
    train = _training_rows(known, group_ids, classes, test_fraction)
    test = ~np.isin(group_ids, group_ids[train])
    if not test[~known].any():
        raise ValueError("Every row of the unknown classes shares its group with a training row.")
    return _split(train, test)


@typechecked
def split_capped(labels: Names, per_class: Size, *, key: Key, groups: Names | None = None) -> Split:
    """Make a few-shot split: train on at most `per_class` rows per class, and test on the rest.

    Args:
        labels: The label of each row. Rows labelled `"unknown"` never go to `train`.
        per_class: The largest number of training rows for one class.
        key: The random key that determines the split.
        groups: If given, each class takes its training rows from one group after another. A
            leftover row whose group is in `train` goes to neither side.

    >>> train, test = data.split_capped(list("aaaab"), 2, key=jax.random.key(0))
    >>> len(train), len(test)
    (3, 2)
    """
    random = _generator(key)
    classes = _shuffled_classes(labels, random)
    group_ids = _shuffled_groups(groups, random, len(classes))
    order = np.lexsort((random.permutation(len(group_ids)), group_ids, classes))
    rank_in_class = np.arange(len(order)) - classes[order].searchsorted(classes[order])
    train = np.zeros(len(order), bool)
    train[order] = rank_in_class < options.size("per_class", per_class)
    train &= classes >= 0
    return _split(train, ~np.isin(group_ids, group_ids[train]))


def _generator(key: Key) -> np.random.RandomState:
    # NumPy promises never to change what this generator draws, so a key keeps its split.
    return np.random.RandomState(np.asarray(jax.random.key_data(key)))


def _shuffled_classes(
    labels: Names, random: np.random.RandomState, count: int | None = None
) -> Integer[np.ndarray, "rows"]:
    """For each row, its class's place in a random order of the classes, or -1 for a stranger."""
    names = as_labels("labels", labels, count)
    classes = classes_in(names)
    if not classes:
        raise ValueError('No row is left for `train`: none has a label other than "unknown".')
    return np.append(random.permutation(len(classes)), -1)[codes_in(classes, names, "labels")]


def _shuffled_groups(
    groups: Names | None, random: np.random.RandomState, count: int | None = None
) -> Integer[np.ndarray, "rows"]:
    """For each row, its group's place in a random order. With no groups, each row is its own."""
    if groups is None:
        return random.permutation(count or 0)
    names = as_names("groups", groups, count)
    warn_of_look_alikes("groups", names)
    distinct = sorted(set(names))
    return random.permutation(len(distinct))[codes_in(distinct, names, "groups")]


def _held_out_count(
    option: str, fraction: Scalar, ids: Integer[np.ndarray, "rows"], kind: str
) -> int:
    """How many of the distinct classes or groups to hold out: at least one, and never all."""
    share, count = _check_share(option, fraction), len(np.unique(ids))
    if count < 2:
        raise ValueError(f"A split needs at least two {kind}, but got {count}.")
    return min(max(round(share * count), 1), count - 1)


def _training_rows(
    eligible: Bool[np.ndarray, "rows"],
    groups: Integer[np.ndarray, "rows"],
    classes: Integer[np.ndarray, "rows"],
    fraction: Scalar,
) -> Bool[np.ndarray, "rows"]:
    """The `eligible` rows that remain for training once `fraction` of their groups is held out."""
    train = eligible.copy()
    train[eligible] = ~_held_out_rows(groups[eligible], classes[eligible], fraction)
    return train


def _held_out_rows(
    groups: Integer[np.ndarray, "rows"], classes: Integer[np.ndarray, "rows"], fraction: Scalar
) -> Bool[np.ndarray, "rows"]:
    """The rows of the first `fraction` of the groups, skipping any that is a class's last one."""
    quota, held_out = _held_out_count("test_fraction", fraction, groups, "groups"), []
    pair_groups, pair_classes = np.unique([groups, classes], axis=1)
    remaining = np.bincount(pair_classes)
    ids, starts = np.unique(pair_groups, return_index=True)
    for group, members in zip(ids, np.split(pair_classes, starts[1:]), strict=True):
        if len(held_out) < quota and remaining[members].min() > 1:
            remaining[members] -= 1
            held_out.append(group)
    if not held_out:
        raise ValueError("No row or group can be held out: each is the only one of some class.")
    return np.isin(groups, held_out)


def _split(train: Bool[np.ndarray, "rows"], test: Bool[np.ndarray, "rows"]) -> Split:
    if not test.any():
        raise ValueError("No row is left for `test`: all are in `train`, or share a group with it.")
    return Split(np.flatnonzero(train), np.flatnonzero(test))
