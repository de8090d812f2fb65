"""A wrapper never changes a result, and a masked row reaches nothing."""

import functools
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calibrax_fn as cfn
from tests.grid import assert_close, batch

EMB, LABELS = batch()
EMB = EMB * np.arange(1, 15, dtype="f4")[:, None]
WHERE = np.arange(14) % 5 != 2


def wrapped(function, **fixed):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords, **fixed)

    return wrapper


def by_hand(function):
    def loss(params, emb, labels, key=None, *, where=None, mined=None):
        return function(params, emb, labels, key, where=where, mined=mined)

    return loss


WRAPPERS = [jax.jit, eqx.filter_jit, eqx.Partial, wrapped, lambda f: partial(jax.jit(f))]


def mined_by(distance, loss):
    return loss(None, EMB, LABELS, mined=cfn.mine_batch_hard(EMB, LABELS, distance=distance))


@pytest.mark.parametrize("wrap", [*WRAPPERS, jax.checkpoint, by_hand])
def test_the_miner_follows_the_loss_inside(wrap):
    expected = mined_by("cosine", cfn.supcon_loss)
    assert abs(mined_by("euclidean", cfn.supcon_loss) - expected) > 0.1
    loss = cfn.mined_loss(wrap(cfn.supcon_loss), cfn.mine_batch_hard)
    assert_close((loss(None, EMB, LABELS), jax.jit(loss)(None, EMB, LABELS)), (expected,) * 2)


def test_a_wrapper_that_sets_the_distance_is_believed_over_its_signature():
    loss = wrapped(cfn.triplet_loss, distance="euclidean")
    value = cfn.mined_loss(loss, cfn.mine_batch_hard)(None, EMB, LABELS)
    assert_close(value, mined_by("euclidean", loss))


@pytest.mark.parametrize("wrap", [*WRAPPERS, lambda f: lambda *a, **k: f(*a, **k)])
def test_a_wrapped_miner_follows_the_loss(wrap):
    value = cfn.mined_loss(cfn.supcon_loss, wrap(cfn.mine_batch_hard))(None, EMB, LABELS)
    assert_close(value, mined_by("cosine", cfn.supcon_loss))


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_miner_keeps_the_distance_that_it_was_given(wrap):
    given = {"distance": "euclidean"}
    for miner in (partial(cfn.mine_batch_hard, **given), wrapped(cfn.mine_batch_hard, **given)):
        value = cfn.mined_loss(cfn.supcon_loss, wrap(miner))(None, EMB, LABELS)
        assert_close(value, mined_by("euclidean", cfn.supcon_loss))


def test_a_loss_that_cannot_be_traced_is_mined_by_its_own_argument():
    def eager(params, emb, labels, key, *, mined, distance="cosine"):
        return np.asarray(mined.negatives)[np.asarray(mined.mask)].sum()

    expected = eager(*[None] * 4, mined=cfn.mine_batch_hard(EMB, LABELS, distance="cosine"))
    assert cfn.mined_loss(eager, cfn.mine_batch_hard)(None, EMB, LABELS) == expected


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_what_a_transform_cannot_take_shows_through_a_wrapper(wrap):
    inner = cfn.combined_loss({"own": lambda params, emb, labels, key: emb.var()})
    outer = cfn.combined_loss({"inner": wrap(inner)})
    params = cfn.init_combined({"inner": cfn.init_combined({"own": None})})
    assert_close(outer(params, EMB, LABELS, where=WHERE), EMB[WHERE].var())


def pull_together(params, emb, labels, key, *, where=None, pairs=cfn.pairwise_distances):
    positive, _ = cfn.pair_masks(labels, where=where)
    return cfn.reduce_terms(jnp.square(pairs(emb)), "mean", where=positive)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "loss",
    [
        pull_together,
        partial(pull_together, pairs=partial(cfn.pairwise_distances, distance="l2")),
        partial(pull_together, pairs=lambda emb: cfn.cosine_similarity(emb, emb)),
        cfn.matryoshka_loss(partial(pull_together, pairs=lambda emb: jnp.inner(emb, emb)), [5]),
    ],
)
def test_a_masked_row_reaches_no_gradient_of_your_own_loss(loss, bad):
    spoiled = np.where(WHERE[:, None], EMB, bad).astype("f4")
    grad = jax.grad(loss, 1)(None, spoiled, LABELS, None, where=WHERE)
    assert_close(grad[WHERE], jax.grad(loss, 1)(None, EMB[WHERE], LABELS[WHERE], None))
    assert not grad[~WHERE].any()
    assert not np.isfinite(loss(None, spoiled, LABELS, None))
