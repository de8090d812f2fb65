"""The keyed miners, tested on the distribution of what they draw."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats

import calibrax_fn as cfn
from tests import oracles
from tests.grid import DIM, LABELS, assert_same_bits, batch, float64
from tests.miners.test_triplets import selected

DRAWS, KEY = 4000, jax.random.key(0)
every_miner = pytest.mark.parametrize(
    "miner", [cfn.mine_random_triplets, cfn.mine_distance_weighted]
)


def by_distance(emb, max_distance=1.4):
    d = np.maximum(oracles.distances(float64(emb), float64(emb), "l2"), 0.5)
    return (d < max_distance) / (d ** (DIM - 2) * (1 - d**2 / 4) ** ((DIM - 3) / 2))


@pytest.mark.parametrize(
    ("miner", "weigh"),
    [
        (cfn.mine_random_triplets, lambda emb: 1.0),
        (cfn.mine_distance_weighted, by_distance),
        (partial(cfn.mine_distance_weighted, max_distance=2), partial(by_distance, max_distance=2)),
    ],
    ids=["random", "distance", "paper"],
)
def test_every_pair_draws_its_negative_with_the_right_chances(miner, weigh):
    (emb, labels), where = batch(), np.arange(14) != 5
    pos, neg = (side & np.outer(where, where) for side in oracles.masks(labels))
    weights, spoiled = neg * weigh(emb), np.where(where[:, None], emb, np.nan)
    draw = jax.vmap(partial(miner, spoiled, labels, where=where, max_positives=3))
    mined = jax.device_get(draw(jax.random.split(KEY, DRAWS)))
    assert (mined.mask == mined.mask[0]).all()
    anchors, positives, negatives = (
        x[:, mined.mask[0]].T for x in (mined.anchors, mined.positives, mined.negatives)
    )
    pairs = sorted(zip(anchors[:, 0], positives[:, 0]))
    assert pairs == list(map(tuple, np.argwhere(pos & weights.any(1)[:, None])))
    for a, drawn in zip(anchors[:, 0], negatives):
        counts, possible = np.bincount(drawn, minlength=14), weights[a] > 0
        assert not counts[~possible].any()
        expected = DRAWS * weights[a, possible] / weights[a].sum()
        assert possible.sum() == 1 or stats.chisquare(counts[possible], expected).pvalue > 1e-4
    correlations = np.corrcoef(negatives[negatives.std(1) > 0])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 4.5 / DRAWS**0.5


@every_miner
def test_the_draw_depends_on_the_key_and_not_on_the_blocks(miner):
    whole = miner(*batch(), KEY)
    assert selected(whole) != selected(miner(*batch(), jax.random.PRNGKey(1)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("calibrax_fn._blocked.blocks._BLOCK_SCORES", 1)
        patch.setattr("calibrax_fn._blocked.blocks._LEAST_ROWS", 4)
        jax.clear_caches()
        assert_same_bits(miner(*batch(), KEY), whole)


@every_miner
def test_no_key_no_negative_and_no_row(miner):
    with pytest.raises(ValueError, match="needs a `key`"):
        miner(*batch())
    for labels in (0 * LABELS, LABELS[:1], LABELS[:0]):
        assert selected(miner(*batch(0, labels), KEY)) == []


def test_many_dimensions_do_not_overflow_the_weights():
    emb = np.random.default_rng(0).normal(size=(14, 2048)) + 1
    assert (
        len(selected(cfn.mine_distance_weighted(emb, LABELS, KEY)))
        == oracles.masks(LABELS)[0].sum()
    )


@every_miner
def test_a_mesh_draws_the_same(miner):
    loss, (emb, labels) = cfn.mined_loss(cfn.margin_loss, miner), batch(0, np.arange(16) % 5)
    alone = loss(cfn.init_boundary(), emb, labels, KEY)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))):
        np.testing.assert_allclose(
            jax.jit(loss)(cfn.init_boundary(), emb, labels, KEY), alone, 1e-5
        )
