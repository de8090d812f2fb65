"""`mined_loss`, `combined_loss` and `freeze`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calibrax_fn as cfn
from tests import oracles
from tests.grid import (
    CASE,
    GRID,
    LABELS,
    ONE_OF_EACH_KIND,
    PROXIES,
    assert_close,
    batch,
    float64,
    normal,
    over,
)

EMB = batch()[0]
WHERE = np.arange(len(LABELS)) % 5 != 2
MINABLE = [case for case in GRID if case.takes("mined")]


def expected_on_pairs(case, emb, labels, pos, neg):
    if case.takes("sample_rate"):
        rows = (pos | neg).any(0) | (pos | neg).any(1)
        return case.expected(emb[rows], labels[rows])
    if case.name in ("contrastive", "lifted_structure", "histogram"):
        pos, neg = pos | pos.T, neg | neg.T
    options = {"mining": "all"} if case.name == "triplet" else {}
    return case.expected(emb, labels, pairs=(pos, neg), **options)


def expected_mined(case, emb, labels, triplets):
    if case.name in ("triplet", "triplet_margin", "margin", "dynamic_soft_margin"):
        return case.expected(emb, labels, triplets=triplets)
    pos, neg = np.zeros((2, len(emb), len(emb)), bool)
    for a, p, n in triplets:
        pos[a, p] = neg[a, n] = True
    return expected_on_pairs(case, emb, labels, pos, neg)


def assert_mines(case, miner, expected):
    loss = cfn.mined_loss(case.loss, miner)
    if case.name == "gsap":  # At its own temperature so few pairs would all be saturated.
        loss = partial(loss, temperature=0.05)
        case = case._replace(oracle=partial(case.oracle, temperature=0.05))
    value, grad = jax.jit(jax.value_and_grad(loss, 1))(case.params, EMB, LABELS, where=WHERE)
    emb, expected = float64(EMB[WHERE]), partial(expected, case, labels=LABELS[WHERE])
    assert_close(value, expected(emb))
    assert_close(grad[WHERE], oracles.gradient(expected, emb), 1e-4)


@pytest.mark.usefixtures("small_blocks")
@over(MINABLE, f"{ONE_OF_EACH_KIND} margin dynamic_soft_margin n_pairs")
def test_a_mined_loss_sees_only_the_selection(case):
    d = oracles.distances(float64(EMB[WHERE]), float64(EMB[WHERE]), case.distance)
    triplets = oracles.mine_semihard(d, *oracles.masks(LABELS[WHERE]), margin=0.1)
    assert triplets
    miner = partial(cfn.mine_semihard, margin=0.1)
    assert_mines(case, miner, partial(expected_mined, triplets=triplets))


@pytest.mark.usefixtures("small_blocks")
@over(MINABLE, "contrastive triplet multi_similarity cosface")
def test_a_mined_loss_sees_only_the_selected_pairs(case):
    chosen = (normal(0, 14, 14) > -0.2) & np.outer(*[np.arange(14) != 3] * 2)
    pos, neg = (side & chosen & np.outer(WHERE, WHERE) for side in oracles.masks(LABELS))
    kept = np.ix_(WHERE, WHERE)
    expected = partial(expected_on_pairs, pos=pos[kept], neg=neg[kept])
    assert_mines(case, lambda emb, labels, key, *, where: cfn.MinedPairs(pos, neg), expected)


def test_pairs_of_another_batch_are_refused():
    with pytest.raises(ValueError, match=r"\(9, 9\), but the pairs are \(14, 14\)"):
        cfn.circle_loss(None, EMB, LABELS, mined=cfn.mine_pair_margin(EMB[:9], LABELS[:9]))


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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("triplet_margin", {}),
        ("triplet", {"soft": True}),
        ("margin", {}),
        ("dynamic_soft_margin", {}),
    ],
)
def test_a_users_miner_with_many_slots_in_any_order(name, options):
    valid = oracles.all_triplets(*oracles.masks(LABELS))
    picks = np.random.default_rng(0).integers(len(valid), size=9000)
    slots, mask = np.array(valid)[picks], np.arange(9000) % 7 > 0

    def miner(emb, labels, key):
        return cfn.MinedIndices(*slots.T, mask, np.array(False))

    case = CASE[name]
    expected = case.expected(EMB, LABELS, triplets=slots[mask], **options)
    assert_close(cfn.mined_loss(case.loss, miner)(case.params, EMB, LABELS, **options), expected)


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
    params = cfn.init_combined({"a": None, "b": None})
    with pytest.raises(ValueError, match="different distances"):
        cfn.mined_loss(mixed, cfn.mine_batch_hard)(params, EMB, LABELS)


def test_mining_a_combination_mines_each_part():
    parts = {"a": cfn.contrastive_loss, "b": cfn.triplet_margin_loss}
    params = cfn.init_combined(dict.fromkeys(parts))
    loss = cfn.mined_loss(cfn.combined_loss(parts), cfn.mine_batch_hard)
    _, aux = loss(params, EMB, LABELS, has_aux=True)
    alone = {k: cfn.mined_loss(v, cfn.mine_batch_hard)(None, EMB, LABELS) for k, v in parts.items()}
    assert_close({name: aux[name] for name in parts}, alone)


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
