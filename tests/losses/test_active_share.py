"""The hinge losses report the share of their terms that are active."""

import functools

import jax
import numpy as np
import pytest

import calibrax_fn as cfn
from tests import oracles
from tests.grid import CASE, LABELS, assert_close, batch, float64

EMB = batch()[0]
POS, NEG = oracles.masks(LABELS)
TRIPLETS = tuple(np.array(list(oracles.all_triplets(POS, NEG))).T)


def gaps(d):
    return d[TRIPLETS[0], TRIPLETS[1]], d[TRIPLETS[0], TRIPLETS[2]]


def positive_terms(name, **options):
    terms = CASE[name].oracle(None, float64(EMB), LABELS, **options)
    return [value > 0 for _, value, _ in terms]


ACTIVE = {
    "contrastive": ({}, lambda d: (POS | (d < 1))[POS | NEG]),
    "triplet_margin": ({}, lambda d: np.subtract(*gaps(d)) > -0.2),
    "triplet": ({}, lambda d: abs(np.subtract(*gaps(d)) + 0.1) < 0.1),
    "margin": ({}, lambda d: [gaps(d)[0] > 0.9, gaps(d)[1] < 1.3]),
    "ranked_list": ({}, lambda d: np.where(POS, d > 0.8, d < 1.2)[POS | NEG]),
    "threshold_consistent_margin": ({}, lambda d: np.where(POS, d >= 0.1, d <= 0.5)[POS | NEG]),
    "lifted_structure": ({"pos_margin": 3.8}, None),
    "generalized_lifted_structure": ({"pos_margin": 4.6}, None),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", ACTIVE)
def test_the_share(name):
    case, (options, active) = CASE[name], ACTIVE[name]
    d = oracles.distances(float64(EMB), float64(EMB), case.distance)
    expected = np.mean(active(d) if active else positive_terms(name, **options))
    assert 0 < expected < 1
    loss = functools.partial(case.loss, has_aux=True, **options)
    (value, aux), _ = jax.value_and_grad(loss, 1, has_aux=True)(case.params, EMB, LABELS)
    assert_close((value, aux["active"]), (case.expected(EMB, LABELS, **options), expected))


def test_a_wrapper_that_expects_a_number_still_gets_one():
    @functools.wraps(cfn.triplet_loss)
    def halved(*arguments, **keywords):
        return 0.5 * cfn.triplet_loss(*arguments, **keywords)

    loss = cfn.combined_loss({"halved": halved, "recomputed": jax.checkpoint(cfn.triplet_loss)})
    value = loss(cfn.init_combined({"halved": None, "recomputed": None}), EMB, LABELS)
    assert_close(value, 1.5 * CASE["triplet"].expected(EMB, LABELS))
