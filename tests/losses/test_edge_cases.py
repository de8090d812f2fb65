"""Batches that are degenerate, extreme or masked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calibrax_fn as cfn
from tests import oracles
from tests.grid import (
    CASE,
    DIM,
    LABELS,
    PROXIES,
    assert_close,
    batch,
    every_class_loss,
    every_loss,
    every_pair_loss,
    float64,
    normal,
    table_of,
    value_and_grads,
)


def degenerate_batches():
    emb = batch()[0]
    yield np.where(np.arange(len(emb))[:, None] == 3, 0, emb)
    yield np.zeros_like(emb)
    yield np.repeat(emb[:7], 2, 0)
    yield np.broadcast_to(emb[0], emb.shape)
    yield emb[0] + 1e-4 * emb
    yield np.repeat(emb[:7], 2, 0) * (np.arange(DIM) > 0) + 1e-20 * emb


def assert_bounded(tree, bound):
    assert all((np.abs(leaf) < bound).all() for leaf in jax.tree.leaves(tree))


@every_loss
class TestEveryLoss:
    def test_zero_equal_and_nearly_equal_rows(self, case):
        for emb in degenerate_batches():
            value, (by_params, by_emb, by_options) = value_and_grads(case, emb, LABELS)
            assert_bounded((value, by_params, by_emb), 300)
            assert_bounded(by_options, np.inf)
            # Rounding decides which side of the hinge's boundary such distances fall on.
            if case.name == "triplet":
                continue
            # Near 1, a float32 cosine gives its angle only to the root of its own rounding.
            by_angle = 64 * np.sin(0.1) * np.sqrt(2 * np.finfo("f4").eps) / max(value, 1)
            tolerance = by_angle if case.name == "tuplet_margin" else 1e-4
            assert_close(value, case.expected(emb, LABELS), tolerance, floor=1)

    @pytest.mark.parametrize(
        "labels",
        [[0, 1, 1, 3], [0, 1, 0, 1], [0, 0, 0, 1, 1], list(range(14)), [3] * 14, [2], []],
        ids=str,
    )
    def test_any_layout(self, case, labels):
        where = np.arange(len(LABELS)) < len(labels)
        emb, padded = batch(2, np.resize(np.array(labels, int), len(LABELS)))
        value, grads = value_and_grads(case, emb, padded, where)
        assert_close(value, case.expected(emb[where], padded[where]), floor=1)
        assert_bounded(grads, np.inf)
        if not case.oracle(float64(case.params), float64(emb[where]), padded[where]):
            assert value == 0
            assert not any(np.any(leaf) for leaf in jax.tree.leaves(grads))

    @pytest.mark.parametrize("rows", [0, 1])
    def test_no_row_or_one(self, case, rows):
        emb, labels = batch(0, LABELS[:rows])
        value, (_, grad, _) = value_and_grads(case, emb, labels)
        assert_close(value, case.expected(emb, labels))
        assert grad.shape == emb.shape

    def test_order_does_not_matter(self, case):
        (emb, labels), order = batch(), np.random.default_rng(0).permutation(len(LABELS))
        if case.name == "n_pairs":  # It takes the first two rows of a class, so those stay first.
            order = np.argsort(-labels, stable=True)
        value, (_, grad, _) = value_and_grads(case, emb, labels)
        again, (_, shuffled, _) = value_and_grads(case, emb[order], labels[order])
        assert_close((again, shuffled), (value, grad[order]), 1e-4)

    def test_masked_rows_may_hold_anything(self, case):
        (emb, labels), where = batch(), np.arange(len(LABELS)) % 4 != 1
        clean = value_and_grads(case, emb, labels, where)
        junk = np.resize(np.array([np.nan, np.inf, 1e30], "f4"), emb.shape)
        spoiled = value_and_grads(
            case, np.where(where[:, None], emb, junk), np.where(where, labels, -99), where
        )
        assert_close(spoiled, clean, 0)
        assert not np.any(spoiled[1][1][~where])

    @pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
    def test_a_bad_kept_row_stays_visible(self, case, bad):
        for labels in (LABELS, np.arange(len(LABELS))):
            emb = batch()[0]
            emb[4, 1] = bad
            assert np.isnan(value_and_grads(case, emb, labels)[0])

    def test_extreme_hyperparameters(self, case):
        extremes = {"temperature": 1e-4, "scale": 256.0}
        options = {k: v for k, v in extremes.items() if k in case.hyperparameters}
        emb, labels = batch()
        value, grads = value_and_grads(case, emb, labels, **options)
        assert_close(value, case.expected(emb, labels, **options))
        assert_bounded(grads, np.inf)

    def test_half_precision_is_computed_in_float32(self, case):
        emb, labels = batch()
        half = emb.astype(jnp.bfloat16 if case.formula else np.float16)
        params = jax.tree.map(lambda x: x.astype(half.dtype), case.params)
        value = case.loss(params, half, labels)
        assert value.dtype == np.float32
        assert_close(value, case.expected(half, labels, params=params))

    def test_products_ask_for_full_precision(self, case):
        def program(**options):
            function = jax.grad(lambda x: case.loss(case.params, x, LABELS, **options))
            lines = jax.jit(function).lower(batch()[0]).as_text().splitlines()
            return ["HIGHEST" in line for line in lines if "dot_general" in line]

        # The centre loss has no product.
        assert set(program()) == ({True} if case.takes("precision") else set())
        assert not (case.takes("precision") and all(program(precision="default")))

    def test_memory_is_quadratic_at_worst(self, case):
        size = 1200
        shapes = jax.ShapeDtypeStruct((size, DIM), "f4"), jax.ShapeDtypeStruct((size,), "i4")
        compiled = jax.jit(jax.grad(case.loss, 1)).lower(case.params, *shapes).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * size**2


@every_class_loss
@pytest.mark.parametrize("sign", [1, -1])
def test_an_embedding_on_or_opposite_its_proxy(case, sign):
    weight = table_of(case.params).weight
    emb = sign * weight.reshape(len(weight), -1, DIM)[LABELS, 0]
    value, (by_params, by_emb, by_options) = value_and_grads(case, emb, LABELS)
    assert_bounded((value, by_params, by_emb), 300)
    # The slope by a temperature is rightly as large as 2 / temperature².
    assert_bounded(by_options, np.inf)


@every_pair_loss
def test_labels_beyond_32_bits_stay_apart(case):
    emb, labels = batch()
    assert_close(case.loss(case.params, emb, labels * 2**32), case.expected(emb, labels))


@pytest.mark.parametrize("name", ["contrastive", "triplet_margin"])
@pytest.mark.parametrize("clusters", [[1000], [1000, -1000]], ids=["one", "two"])
def test_far_from_the_origin(name, clusters):
    case, (emb, labels) = CASE[name], batch()
    emb = emb + np.array(clusters, "f4")[labels % len(clusters), None]
    value, (_, grad, _) = value_and_grads(case, emb, labels)
    assert_close(value, case.expected(emb, labels))
    expected = oracles.gradient(lambda x: case.expected(x, labels), float64(emb), 1e-5)
    # Between two far clusters no shift brings the points near the origin, and the gradient, still
    # a matrix product, keeps the 1e-4 of a step that float32 resolves at 1000.
    assert_close(grad, expected, 1e-4 if len(clusters) == 1 else 1e-3)


def test_arcface_never_falls_as_the_angle_grows():
    angles = np.linspace(0, np.pi, 500)
    emb = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    proxies = cfn.Proxies(np.array([[[1.0, 0, 0]], [[0, 0, 1.0]]]))
    values = cfn.arcface_loss(proxies, emb, np.zeros(500, int), reduction="none", scale=8)
    assert (np.diff(values) > 0).all()


def test_no_active_triplet():
    emb, labels = np.repeat(np.eye(7, DIM + 2, dtype="f4"), 2, 0), np.arange(14) // 2
    value, grad = jax.value_and_grad(cfn.triplet_loss, 1)(None, emb, labels, mining="all")
    assert value == 0
    assert not np.any(grad)


@pytest.mark.slow
@pytest.mark.optimised
def test_more_triplets_than_int32_counts():
    size = 2100
    assert size * (size // 2 - 1) * (size // 2) > 2**31
    value = cfn.triplet_loss(None, np.ones((size, 1)), np.arange(size) % 2, mining="all")
    assert_close(value, 0.2)


@pytest.mark.parametrize("name", ["smooth_ap", "gsap"])
@pytest.mark.parametrize("chunk_size", [1, 5])
def test_chunk_size_changes_nothing(name, chunk_size):
    case, (emb, labels) = CASE[name], batch()
    result = jax.value_and_grad(case.loss, 1)(None, emb, labels, chunk_size=chunk_size)
    value, (_, grad, _) = value_and_grads(case, emb, labels)
    assert_close(result, (value, grad))


def test_one_class_in_the_table():
    one, emb = cfn.Proxies(PROXIES.weight[:1]), normal(0, 3, DIM)
    for loss in (cfn.arcface_loss, cfn.proxy_nca_loss):
        value, grad = jax.value_and_grad(loss, 1)(one, emb, np.zeros(3, int))
        assert value == 0
        assert not np.any(grad)
