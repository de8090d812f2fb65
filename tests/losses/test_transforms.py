"""`mined_loss`, `combined_loss` and `freeze`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calibrax_fn as cfn
from tests import oracles
from tests.grid import CASE, LABELS, PROXIES, assert_close, batch, every_loss, float64

EMB = batch()[0]
WHERE = np.arange(len(LABELS)) % 5 != 2
DISTANCES = {"contrastive": "euclidean", "triplet_margin": "euclidean", "softmax": "euclidean"}
DISTANCES |= {"triplet": "l2_squared", "proxy_nca": "l2"}


def expected_mined(case, emb, labels, triplets):
    if case.name.startswith("triplet"):
        return case.expected(emb, labels, triplets=triplets)
    if not case.formula:
        rows = sorted({row for triplet in triplets for row in triplet})
        return case.expected(emb[rows], labels[rows])
    pos, neg = np.zeros((2, len(emb), len(emb)), bool)
    for a, p, n in triplets:
        pos[a, p] = neg[a, n] = True
    pairs = (pos | pos.T, neg | neg.T) if case.name == "contrastive" else (pos, neg)
    return case.expected(emb, labels, pairs=pairs)


@pytest.mark.usefixtures("small_blocks")
@every_loss
def test_a_mined_loss_sees_only_the_selection(case):
    loss = cfn.mined_loss(case.loss, partial(cfn.mine_semihard, margin=0.1))
    if case.name == "gsap":  # At its own temperature so few pairs would all be saturated.
        loss = partial(loss, temperature=0.05)
        case = case._replace(oracle=partial(case.oracle, temperature=0.05))
    value, grad = jax.jit(jax.value_and_grad(loss, 1))(case.params, EMB, LABELS, where=WHERE)
    emb, labels = float64(EMB[WHERE]), LABELS[WHERE]
    d = oracles.distances(emb, emb, DISTANCES.get(case.name, "cosine"))
    triplets = oracles.mine_semihard(d, *oracles.masks(labels), margin=0.1)
    assert triplets
    expected = partial(expected_mined, case, labels=labels, triplets=triplets)
    assert_close(value, expected(emb))
    assert_close(grad[WHERE], oracles.gradient(expected, emb), 1e-4)


@pytest.mark.parametrize(
    ("loss", "miner", "distance"),
    [
        (
            partial(cfn.triplet_loss, distance="euclidean"),
            jax.jit(cfn.mine_batch_hard),
            "euclidean",
        ),
        (
            partial(cfn.triplet_loss, distance="euclidean"),
            partial(cfn.mine_batch_hard, distance="cosine"),
            "cosine",
        ),
    ],
)
def test_whose_distance_the_miner_uses(loss, miner, distance):
    d = oracles.distances(EMB, EMB, distance)
    triplets = oracles.mine_batch_hard(d, *oracles.masks(LABELS))
    expected = CASE["triplet"].expected(EMB, LABELS, distance="euclidean", triplets=triplets)
    assert_close(cfn.mined_loss(loss, miner)(None, EMB, LABELS), expected)


def test_a_users_miner_with_many_slots_in_any_order():
    valid = oracles.all_triplets(*oracles.masks(LABELS))
    picks = np.random.default_rng(0).integers(len(valid), size=9000)
    slots, mask = np.array(valid)[picks], np.arange(9000) % 7 > 0

    def miner(emb, labels, key):
        return cfn.MinedIndices(*slots.T, mask, np.array(False))

    expected = CASE["triplet_margin"].expected(EMB, LABELS, triplets=slots[mask])
    assert_close(cfn.mined_loss(cfn.triplet_margin_loss, miner)(None, EMB, LABELS), expected)


def test_overflow_is_bad_input():
    loss = cfn.mined_loss(cfn.supcon_loss, partial(cfn.mine_hard_negatives, max_positives=3))
    with pytest.raises(ValueError, match="max_positives"):
        loss(None, EMB, LABELS)
    value, grad = jax.jit(jax.value_and_grad(loss, 1))(None, EMB, LABELS)
    assert np.isnan(value)
    assert np.isnan(grad).all()


def spread(params, emb, labels, key):
    return jnp.var(emb)


def test_what_cannot_be_mined_is_refused():
    mined = cfn.mined_loss(cfn.triplet_loss, cfn.mine_batch_hard)
    for loss in (spread, mined, cfn.gsap_from_similarity, cfn.combined_loss({"own": spread})):
        with pytest.raises(ValueError, match="keyword `mined`"):
            cfn.mined_loss(loss, cfn.mine_batch_hard)
    mixed = cfn.combined_loss({"a": cfn.supcon_loss, "b": cfn.contrastive_loss})
    with pytest.raises(ValueError, match="different distances"):
        cfn.mined_loss(mixed, cfn.mine_batch_hard)


def test_mining_a_combination_mines_each_part():
    parts = {"a": cfn.contrastive_loss, "b": cfn.triplet_margin_loss}
    params = cfn.init_combined(dict.fromkeys(parts))
    loss = cfn.mined_loss(cfn.combined_loss(parts), cfn.mine_batch_hard)
    _, aux = loss(params, EMB, LABELS, has_aux=True)
    alone = {k: cfn.mined_loss(v, cfn.mine_batch_hard)(None, EMB, LABELS) for k, v in parts.items()}
    assert_close(aux, alone)


def test_a_combination_is_the_weighted_sum_and_hides_masked_rows():
    loss = cfn.combined_loss({"cos": cfn.cosface_loss, "own": spread})
    params = cfn.init_combined({"cos": PROXIES, "own": None}, {"cos": 0.5, "own": 3})
    spoiled = np.where(WHERE[:, None], EMB, np.nan)
    value, aux = loss(params, spoiled, LABELS, where=WHERE, has_aux=True)
    parts = {"cos": CASE["cosface"].expected(EMB[WHERE], LABELS[WHERE]), "own": EMB[WHERE].var()}
    assert_close((value, aux), (0.5 * parts["cos"] + 3 * parts["own"], parts))
    with pytest.raises(ValueError, match="no keyword `where`"):
        jax.jit(loss)(params, EMB, LABELS, where=WHERE)
    with pytest.raises(ValueError, match="'own' does not take `reduction`"):
        loss(params, EMB, LABELS, reduction="sum")


def test_each_part_gets_its_own_key():
    def noise(params, emb, labels, key):
        return jax.random.uniform(key)

    loss, params = cfn.combined_loss({"a": noise, "b": noise}), cfn.init_combined({"a": 0, "b": 0})
    _, aux = loss(params, EMB, LABELS, jax.random.key(0), has_aux=True)
    assert aux["a"] != aux["b"]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1}, "must name the parts"),
        ({"a": 1, "b": 1, "c": 1}, "must name the parts"),
        ({"a": 1, "b": -1}, "non-negative"),
        ({"a": 1, "b": np.inf}, "finite"),
        ({"a": 0, "b": 0.0}, "all zero"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        cfn.init_combined({"a": None, "b": None}, weights)


def test_what_is_not_trained_has_no_gradient():
    loss = cfn.combined_loss({"cos": cfn.cosface_loss, "sig": cfn.siglip_loss})
    scale = cfn.init_logit_scale(learnable=False)
    params = cfn.init_combined({"cos": cfn.freeze(PROXIES), "sig": scale})
    grads = jax.grad(loss)(params, EMB, LABELS)
    assert len(jax.tree.leaves(grads)) == 5
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(grads))
    assert not any(jax.tree.leaves(cfn.trainable_mask(params)))
    assert cfn.trainable_mask(cfn.unfreeze(params)).parts["cos"].weight
