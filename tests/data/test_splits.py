from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest

from calibrax_fn import data
from calibrax_fn._evaluation.identities import UnknownLabel

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
# Twenty classes of 1 to 20 rows, in groups that span classes.
LABELS = RANDOM.permutation(np.repeat(np.arange(20), np.arange(1, 21))).astype(str)
GROUPS = RANDOM.permutation(np.arange(len(LABELS)) % 100)
EVERY_ROW = list(range(len(LABELS)))
SPLITS = {
    "class": partial(data.split_by_class, LABELS),
    "group": partial(data.split_by_group, GROUPS),
    "closed": partial(data.split_by_group, GROUPS, labels=LABELS),
    "open": partial(data.split_open_set, LABELS),
    "capped": partial(data.split_capped, LABELS, 3),
}


@pytest.fixture(params=range(5))
def key(request):
    return jax.random.key(request.param)


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_the_key_decides_a_partition(split):
    train, test = split(key=KEY)
    assert sorted([*train, *test]) == EVERY_ROW
    assert split(key=jax.random.PRNGKey(0)).test.tolist() == test.tolist()
    assert split(key=jax.random.key(1)).test.tolist() != test.tolist()


def test_by_class_whatever_the_order_of_rows(key):
    train, test = data.split_by_class(LABELS, key=key, test_fraction=0.25)
    assert (len(set(LABELS[train])), len(set(LABELS[test]))) == (15, 5)
    again = data.split_by_class(LABELS[::-1], key=key, test_fraction=0.25)
    assert set(LABELS[::-1][again.test]) == set(LABELS[test])


def test_by_group_can_keep_every_class(key):
    train, test = data.split_by_group(GROUPS, key=key, test_fraction=0.7, labels=LABELS)
    assert (len(set(GROUPS[train])), len(set(GROUPS[test]))) == (30, 70)
    assert set(LABELS[train]) == set(LABELS)


def test_open_set_with_groups(key):
    train, test = data.split_open_set(LABELS, key=key, unknown_fraction=0.3, groups=GROUPS)
    known = set(LABELS[train])
    assert len(known) == 14
    assert set(LABELS[test]) & known
    assert set(LABELS[test]) - known
    assert not set(GROUPS[train]) & set(GROUPS[test])
    dropped = np.setdiff1d(EVERY_ROW, [*train, *test])
    assert not set(LABELS[dropped]) & known
    assert set(GROUPS[dropped]) <= set(GROUPS[train])


def test_capped_with_groups(key):
    train, test = data.split_capped(LABELS, 3, key=key, groups=GROUPS)
    assert Counter(LABELS[train]) == {name: min(n, 3) for name, n in Counter(LABELS).items()}
    assert test.tolist() == [row for row in EVERY_ROW if GROUPS[row] not in GROUPS[train]]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (partial(data.split_by_class, ["a", "a"]), "at least two classes"),
        (partial(data.split_by_class, LABELS, test_fraction=20), "`test_fraction` must be"),
        (partial(data.split_by_group, [1, 2], labels=["a", "b"]), "only one of some class"),
        (partial(data.split_open_set, LABELS, groups=[1]), "each of 210 rows"),
        (partial(data.split_capped, LABELS, 20), "No row is left"),
    ],
)
def test_an_impossible_split_says_why(split, message):
    with pytest.raises(ValueError, match=message):
        split(key=KEY)


@pytest.mark.parametrize(
    "split",
    [
        data.split_by_class,
        data.split_open_set,
        partial(data.split_capped, per_class=3),
        lambda labels, key: data.split_by_group(range(len(labels)), key=key, labels=labels),
    ],
)
def test_strangers_go_to_test_and_change_no_count(split, key):
    labels = np.array([*LABELS, *["unknown", "Unknown", UnknownLabel("?")] * 20], object)
    (train, test), without = split(labels, key=key), split(LABELS, key=key)
    assert test[-60:].tolist() == list(range(210, 270))
    assert sorted([*train, *test]) == list(range(270))
    assert (len(train), set(labels[train])) == (len(without.train), set(LABELS[without.train]))


def test_a_stranger_in_a_training_group_is_on_neither_side(key):
    labels = np.where(np.arange(210) % 5, LABELS, "unknown")
    train, test = data.split_by_group(GROUPS, key=key, labels=labels)
    assert set(labels[train]) == set(labels) - {"unknown"}
    assert test.tolist() == [row for row in EVERY_ROW if GROUPS[row] not in GROUPS[train]]
