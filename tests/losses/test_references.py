"""Reference sets, and the transforms that stand on them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import calibrax_fn as cfn
from tests import oracles
from tests.grid import (
    CASE,
    DIM,
    GRID,
    LABELS,
    PROXIES,
    assert_close,
    batch,
    float64,
    over,
)

EMB, OTHER = batch(0)[0], batch(1)[0]


def between(case, emb, labels, ref, ref_labels, valid=True, **options):
    scores = 1 - oracles.distances(float64(emb), float64(ref), case.distance)
    same = labels[:, None] == ref_labels
    pairs = same & valid, ~same & valid
    if case.formula:
        terms = case.formula(float64(case.params), scores, *pairs, **options)
    else:
        terms = case.oracle(None, float64(emb), labels, pairs, others=float64(ref))
    return oracles.reduce(terms, "mean", len(emb))


@over(case for case in GRID if case.takes("ref_emb"))
def test_a_masked_reference_set(case):
    ref_labels, kept = LABELS[:9], np.arange(9) != 4
    own = np.where(np.arange(14) < 3, np.arange(14), -1)

    def loss(both):
        reference = {"ref_labels": ref_labels, "ref_where": kept, "ref_self": own}
        ref_emb = jnp.where(kept[:, None], both[14:], jnp.nan)
        return case.loss(case.params, both[:14], LABELS, ref_emb=ref_emb, **reference)

    def expected(both):
        return between(
            case, both[:14], LABELS, both[14:], ref_labels, kept & (own[:, None] != np.arange(9))
        )

    both = np.concatenate([EMB, OTHER[:9]])
    value, grad = jax.jit(jax.value_and_grad(loss))(both)
    assert_close(value, expected(both))
    assert_close(
        grad, oracles.gradient(expected, float64(both)), 3e-4 if case.name == "gsap" else 1e-4
    )


def test_the_same_object_as_reference_keeps_the_diagonal():
    value = cfn.supcon_loss(None, EMB, LABELS, ref_emb=EMB, ref_labels=LABELS)
    assert_close(value, between(CASE["supcon"], EMB, LABELS, EMB, LABELS))


def test_labels_of_two_dtypes_are_compared_by_value():
    ours, theirs = (LABELS + 2**62).astype(np.uint64), LABELS[::-1] + 2**62
    value = cfn.supcon_loss(None, EMB, ours, ref_emb=OTHER, ref_labels=theirs)
    assert_close(value, between(CASE["supcon"], EMB, LABELS, OTHER, LABELS[::-1]))
    with pytest.raises(ValueError, match="needs `ref_emb` and `ref_labels`"):
        cfn.supcon_loss(None, EMB, LABELS, ref_emb=OTHER)
    with pytest.raises(TypeError, match="ref_emb"):
        cfn.supcon_loss(None, EMB, LABELS, ref_emb=OTHER[:, :2], ref_labels=LABELS)


@pytest.mark.parametrize("name", ["mine_hard_negatives", "mine_semihard", "mine_batch_hard"])
def test_mining_from_a_reference_set(name):
    miner, reference = getattr(cfn, name), {"ref_emb": OTHER, "ref_labels": LABELS}
    same = LABELS[:4, None] == LABELS
    triplets = getattr(oracles, name)(oracles.distances(EMB[:4], OTHER, "euclidean"), same, ~same)
    mined = jax.device_get(miner(EMB[:4], LABELS[:4], **reference))
    slots = np.stack([mined.anchors, mined.positives, mined.negatives], 1)[mined.mask]
    assert set(map(tuple, slots)) == triplets
    value = cfn.mined_loss(cfn.triplet_margin_loss, miner)(None, EMB[:4], LABELS[:4], **reference)
    expected = between(
        CASE["triplet_margin"], EMB[:4], LABELS[:4], OTHER, LABELS, triplets=triplets
    )
    assert_close(value, expected)


@pytest.mark.parametrize("transform", ["shard_map", "pmap"])
def test_gathering_negatives_by_hand(transform):
    emb, labels = batch(0, np.arange(16) % 5)

    def on_one_device(emb, labels):
        gather = partial(jax.lax.all_gather, axis_name="d", tiled=True)
        own = jax.lax.axis_index("d") * len(emb) + jnp.arange(len(emb))
        reference = {"ref_emb": gather(emb), "ref_labels": gather(labels), "ref_self": own}
        return jax.lax.pmean(cfn.supcon_loss(None, emb, labels, **reference), "d")

    def loss(emb):
        if transform == "pmap":
            return jax.pmap(on_one_device, "d")(emb.reshape(4, 4, -1), labels.reshape(4, 4)).mean()
        mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
        return jax.shard_map(on_one_device, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())(
            emb, labels
        )

    expected = jax.value_and_grad(cfn.supcon_loss, 1)(None, emb, labels)
    assert_close(jax.jit(jax.value_and_grad(loss))(emb), expected)


@over(CASE[name] for name in ["contrastive", "triplet", "siglip"])
def test_a_memory_bank_warms_up_fills_and_forgets(case):
    loss = jax.jit(partial(cfn.memory_bank_loss(case.loss, warmup=1), has_aux=True))
    bank, remembered = cfn.init_memory_bank(20, DIM, case.params), np.zeros((0, DIM + 1))
    for step in range(5):
        (emb, labels), where = batch(step, np.roll(LABELS, step)), np.arange(14) != step
        value, aux = loss(bank, np.where(where[:, None], emb, np.nan), labels, where=where)
        rows = np.column_stack([emb, labels])[where]
        pool = np.concatenate([rows, remembered])
        valid = ~np.eye(len(rows), len(pool), dtype=bool)
        assert_close(
            value, between(case, rows[:, :-1], rows[:, -1], pool[:, :-1], pool[:, -1], valid)
        )
        bank, remembered = aux["params"], np.concatenate([remembered, rows[: 99 * step]])[-20:]


def test_a_bank_smaller_than_the_batch_keeps_the_last_rows_and_gets_no_gradient():
    loss = cfn.memory_bank_loss(cfn.mined_loss(cfn.triplet_loss, cfn.mine_batch_hard))
    bank = loss(cfn.init_memory_bank(4, DIM), EMB, LABELS, has_aux=True)[1]["params"]
    np.testing.assert_array_equal(np.sort(bank.embeddings, 0), np.sort(EMB[-4:], 0))
    assert not any(jax.tree.leaves(cfn.trainable_mask(bank)))
    assert not np.any(jax.grad(loss, allow_int=True)(bank, OTHER, LABELS).embeddings)


@pytest.mark.parametrize("labels", [None, LABELS], ids=["unlabelled", "labelled"])
def test_two_views_are_one_batch(labels):
    where, ids = np.arange(14) != 2, np.arange(14) if labels is None else labels
    value = cfn.two_view_loss(cfn.ntxent_loss)(None, (EMB, OTHER), labels, where=where)
    pooled = np.concatenate([EMB[where], OTHER[where]])
    assert_close(value, CASE["ntxent"].expected(pooled, np.tile(ids[where], 2)))


@over(CASE[name] for name in ["ntxent", "siglip", "gsap"])
def test_two_towers_go_both_ways(case):
    ids, where, near = np.arange(13), np.arange(14) < 13, EMB + OTHER
    value = jax.jit(cfn.two_tower_loss(case.loss))(case.params, (EMB, near), None, where=where)
    ways = [between(case, a[:13], ids, b[:13], ids) for a, b in ((EMB, near), (near, EMB))]
    assert_close(value, np.mean(ways))


def test_clip_learns_its_scale():
    clip, ids = cfn.two_tower_loss(cfn.learned_temperature(cfn.ntxent_loss)), np.arange(14)

    def expected(log_scale):
        way = partial(between, CASE["ntxent"], temperature=np.exp(-log_scale))
        return (way(EMB, ids, OTHER, ids) + way(OTHER, ids, EMB, ids)) / 2

    value, grad = jax.value_and_grad(clip)(cfn.init_logit_scale(5.0), (EMB, OTHER))
    assert_close(
        (value, grad.log_scale), (expected(np.log(5)), oracles.gradient(expected, np.log(5)))
    )
    assert_close(clip(cfn.init_logit_scale(1e4), (EMB, OTHER)), expected(np.log(100)))


def test_matryoshka_cuts_embeddings_and_proxies():
    loss, cosface = cfn.matryoshka_loss(cfn.cosface_loss, (2, 5), (0.5, 1)), CASE["cosface"]
    value, aux = loss(PROXIES, EMB, LABELS, has_aux=True)
    short = cosface.expected(EMB[:, :2], LABELS, params=cfn.Proxies(PROXIES.weight[..., :2]))
    assert_close((value, aux["dim=2"]), (0.5 * short + cosface.expected(EMB, LABELS), short))
    towers = cfn.two_tower_loss(cfn.matryoshka_loss(cfn.ntxent_loss, (3,)))(None, (EMB, OTHER))
    assert_close(towers, cfn.two_tower_loss(cfn.ntxent_loss)(None, (EMB[:, :3], OTHER[:, :3])))


BANKED, BANK = cfn.memory_bank_loss(cfn.supcon_loss), partial(cfn.init_memory_bank, 4, DIM)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cfn.memory_bank_loss(cfn.arcface_loss), "needs a pair loss"),
        (lambda: cfn.two_tower_loss(BANKED), "needs a pair loss"),
        (lambda: BANKED(BANK(), EMB[:, :2], LABELS), "2 dimensions, but the bank has 5"),
        (lambda: BANKED(BANK(), EMB, LABELS * 2**32), "32 bits"),
        (lambda: cfn.two_view_loss(BANKED)(BANK(), (EMB, OTHER)), "mean the same in every batch"),
        (lambda: cfn.learned_temperature(cfn.triplet_loss), "`temperature`"),
        (lambda: cfn.matryoshka_loss(cfn.supcon_loss, (9,))(None, EMB, LABELS), "goes up to 9"),
        (lambda: cfn.matryoshka_loss(BANKED, (5,))(BANK(), EMB, LABELS), "must go around"),
        (lambda: cfn.matryoshka_loss(cfn.supcon_loss, (2, 4), (1,)), "one weight each"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
