from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import calibrax_fn as cfn
from tests import oracles
from tests.grid import LABELS, batch, float64

pytestmark = pytest.mark.usefixtures("small_blocks")
every_miner = pytest.mark.parametrize(
    "name", ["mine_hard_negatives", "mine_semihard", "mine_batch_hard", "mine_easy_positive"]
)


def euclidean(name):
    return partial(getattr(cfn, name), distance="euclidean")


def selected(mined, batch_size=len(LABELS)):
    slots = np.stack([mined.anchors, mined.positives, mined.negatives], -1)
    assert ((slots >= 0) & (slots < batch_size)).all()
    assert not mined.overflow
    return sorted(map(tuple, slots[np.asarray(mined.mask)].tolist()))


def expected(name, emb, labels, where=None, distance="euclidean"):
    valid = True if where is None else np.outer(where, where)
    pos, neg = (mask & valid for mask in oracles.masks(labels))
    d = oracles.distances(float64(emb), float64(emb), distance)
    return sorted(getattr(oracles, name)(d, pos, neg))


@every_miner
@pytest.mark.parametrize(
    "distance", ["euclidean", "l2", "l2_squared", "cosine", "euclidean_squared"]
)
def test_against_loops(name, distance):
    emb, labels = batch()
    mined = getattr(cfn, name)(emb, labels, distance=distance)
    assert selected(mined) == expected(name, emb, labels, distance=distance) != []


@every_miner
@given(st.integers(0, 10**6), st.integers(1, 14))
def test_ties_masks_and_any_labels(name, seed, classes):
    random = np.random.default_rng(seed)
    emb = random.integers(997, 1000, (14, 2)).astype("f4")
    labels, where = random.integers(classes, size=14), random.random(14) < 0.8
    mined = euclidean(name)(np.where(where[:, None], emb, np.nan), labels, where=where)
    assert selected(mined) == expected(name, emb, labels, where)


@every_miner
def test_coincident_positives_and_opposite_negatives(name):
    labels = np.arange(14) % 2
    emb = np.outer(2 * labels - 1, np.full(5, 0.125)).astype("f4")
    assert selected(euclidean(name)(emb, labels)) == expected(name, emb, labels) != []


@every_miner
@pytest.mark.parametrize("transform", ["vmap", "pmap", "shard_map"])
def test_mapped_over_four_devices(name, transform):
    miner = euclidean(name)
    emb, labels = map(np.stack, zip(*(batch(i, LABELS % (5 - i)) for i in range(4))))
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    mapped = {
        "vmap": jax.vmap,
        "pmap": jax.pmap,
        "shard_map": lambda f: jax.shard_map(
            jax.vmap(f), mesh=mesh, in_specs=P("d"), out_specs=P("d")
        ),
    }[transform](miner)
    mined = jax.device_get(mapped(emb, labels))
    for i in range(4):
        assert selected(jax.tree.map(lambda x, i=i: x[i], mined)) == expected(
            name, emb[i], labels[i]
        )


@pytest.mark.parametrize("name", ["mine_hard_negatives", "mine_semihard"])
def test_max_positives(name):
    emb, labels = batch()
    miner = partial(getattr(cfn, name), emb, labels)
    assert miner(max_positives=4).mask.size == 4 * len(emb)
    assert selected(miner(max_positives=4)) == expected(name, emb, labels)
    assert miner(max_positives=3).overflow


@every_miner
@pytest.mark.parametrize("rows", [0, 1])
def test_no_row_or_one(name, rows):
    assert selected(getattr(cfn, name)(*batch(0, LABELS[:rows])), rows) == []


@every_miner
def test_a_nan_row_leaves_indices_in_range(name):
    emb, labels = batch()
    emb[3] = np.nan
    triplets = selected(euclidean(name)(emb, labels))
    assert [t for t in triplets if t[1] != 3] == expected(name, emb, labels, np.arange(14) != 3)


def test_easy_positives_with_the_hardest_negative_or_all():
    emb, labels = batch()
    d, (pos, neg) = oracles.distances(emb, emb, "l2"), oracles.masks(labels)
    triplets = sorted(oracles.mine_easy_positive(d, pos, neg, "hard"))
    assert selected(cfn.mine_easy_positive(emb, labels, negatives="hard")) == triplets
    pairs = cfn.mine_easy_positive(emb, labels, negatives="all")
    assert np.argwhere(pairs.positive).tolist() == [[a, p] for a, p, _ in triplets]
    np.testing.assert_array_equal(pairs.negative, neg)
