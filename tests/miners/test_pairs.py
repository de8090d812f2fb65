import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrax_fn as cfn
from tests import oracles
from tests.grid import LABELS, batch, float64

pytestmark = pytest.mark.usefixtures("small_blocks")


def multi_similarity(emb, pos, neg):
    s, kept = 1 - oracles.distances(emb, emb, "cosine"), np.zeros((2, *pos.shape), bool)
    for a, p, n in oracles.all_triplets(pos, neg):
        if s[a, n] + 0.1 > s[a, p]:
            kept[0, a, p] = kept[1, a, n] = True
    return kept


def pair_margin(emb, pos, neg):
    d = oracles.distances(emb, emb, "l2")
    return pos & (d > 0.2), neg & (d < 0.8)


every_miner = pytest.mark.parametrize("oracle", [multi_similarity, pair_margin])


@every_miner
@given(st.integers(0, 10**6), st.integers(1, 14))
def test_any_labels_and_mask(oracle, seed, classes):
    random = np.random.default_rng(seed)
    (emb, labels), where = batch(seed, random.integers(classes, size=14)), random.random(14) < 0.8
    spoiled = np.where(where[:, None], emb, np.nan)
    mined = getattr(cfn, f"mine_{oracle.__name__}")(spoiled, labels, where=where)
    expected = oracle(float64(emb), *(m & np.outer(where, where) for m in oracles.masks(labels)))
    np.testing.assert_array_equal([mined.positive, mined.negative], expected)


@every_miner
def test_mapped_and_on_tiny_batches(oracle):
    miner = getattr(cfn, f"mine_{oracle.__name__}")
    emb, labels = map(np.stack, zip(*(batch(i, LABELS % (5 - i)) for i in range(4))))
    for mined in (jax.vmap(miner)(emb, labels), jax.pmap(miner)(emb, labels)):
        expected = [oracle(x, *oracles.masks(y)) for x, y in zip(emb, labels)]
        np.testing.assert_array_equal(np.stack([mined.positive, mined.negative], 1), expected)
    for rows in (0, 1):
        assert miner(emb[0, :rows], labels[0, :rows]).positive.tolist() == [[False]] * rows
