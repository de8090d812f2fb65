"""Values and gradients against the float64 loops."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrax_fn as cfn
from tests import oracles
from tests.grid import (
    CASE,
    CLASSES,
    GRID,
    LABELS,
    assert_close,
    batch,
    every_loss,
    every_pair_loss,
    float64,
    normal,
    over,
    value_and_grads,
)


def expected_grads(case, emb, labels, **options):
    """Finite differences by every parameter, embedding and hyperparameter."""
    start = float64((case.params, emb, case.hyperparameters))
    leaves, structure = jax.tree.flatten(start)

    def with_leaf(index, leaf):
        params, emb, numbers = structure.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]])
        return case.expected(emb, labels, params=params, **numbers, **options)

    return [oracles.gradient(functools.partial(with_leaf, i), x) for i, x in enumerate(leaves)]


def test_the_grid_has_every_loss_and_twin():
    losses = {name for name in cfn.__all__ if name.endswith("_loss")}
    transforms = "mined combined memory_bank two_view two_tower matryoshka scheduled".split()
    assert losses == {f"{name}_loss" for name in [*CASE, *transforms]}
    twins = {name for name in cfn.__all__ if name.endswith("_from_similarity")}
    assert twins == {f"{case.name}_from_similarity" for case in GRID if case.formula}


@pytest.mark.optimised
@every_loss
def test_value_and_gradients(case):
    emb, labels = batch()
    value, grads = value_and_grads(case, emb, labels)
    assert abs(value) > 0.01
    assert_close(value, case.expected(emb, labels))
    # At gSAP's temperature, the rounding of a float32 cosine alone is 1e-4 of a sigmoid's width.
    assert_close(grads, expected_grads(case, emb, labels), 3e-4 if case.name == "gsap" else 1e-4)


@every_loss
def test_float64_stays_float64(case):
    emb, labels = batch(1)
    with jax.enable_x64():
        value = case.loss(case.params, float64(emb), labels)
    assert value.dtype == np.float64
    assert_close(value, case.expected(emb, labels), 1e-6 if case.name == "gsap" else 1e-12)


@every_loss
@given(
    labels=st.lists(st.integers(0, 4), min_size=len(LABELS), max_size=len(LABELS)),
    kept=st.lists(st.integers(0, 4), min_size=len(LABELS), max_size=len(LABELS)),
    seed=st.integers(0, 100),
)
def test_any_labels_and_mask(case, labels, kept, seed):
    emb, labels = batch(seed, np.array(labels))
    where = np.array(kept) != 4
    value, _ = value_and_grads(case, emb, labels, where)
    assert_close(value, case.expected(emb[where], labels[where]), floor=1)


@over(case for case in GRID if case.has_rows)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions(case, reduction):
    emb, labels = batch()
    value = case.loss(case.params, emb, labels, reduction=reduction)
    assert_close(value, case.expected(emb, labels, reduction))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("triplet", {"mining": "all", "distance": "l2"}),
        ("triplet", {"mining": "hard", "distance": "cosine"}),
        ("triplet", {"mining": "semihard", "distance": "euclidean"}),
        ("triplet", {"soft": True}),
        ("triplet", {"soft": True, "mining": "all"}),
        ("triplet_margin", {"soft": True, "margin": 0}),
        ("ntxent", {"negatives_only": True}),
        ("nca", {"log": False, "distance": "euclidean_squared"}),
        ("n_pairs", {"normalize": False, "norm_weight": 0.3}),
        ("lifted_structure", {"distance": "euclidean", "pos_margin": 3.0}),
        ("margin", {"nu": 0.1}),
        ("margin", {"per_pair": True, "nu": 0.1}),
        ("ranked_list", {"boundary": 1.4, "pos_scale": -3, "neg_weight": 0.2}),
        ("histogram", {"all_pairs": True, "num_bins": 7}),
        ("fast_ap", {"num_bins": 1}),
        ("pnp", {"variant": "Ds", "include_self": False}),
        ("pnp", {"variant": "Dq", "alpha": 4}),
        ("pnp", {"variant": "Iu"}),
        ("pnp", {"variant": "Ib", "b": 4}),
        ("sphereface", {"margin": 1.35, "annealing": 5}),
        ("soft_triple", {"center_weight": 0.2}),
        ("proxy_nca", {"include_positive": True, "distance": "l2_squared"}),
        ("proxy_nca", {"distance": "euclidean"}),
        ("arcface", {"margin": np.linspace(0.1, 2.0, CLASSES)}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_options(name, options):
    case, (emb, labels) = CASE[name], batch()
    value, grad = jax.value_and_grad(case.loss, 1)(case.params, emb, labels, **options)
    expected = functools.partial(case.expected, labels=labels, **options)
    assert_close(value, expected(emb))
    assert_close(grad, oracles.gradient(expected, float64(emb)), 1e-4)


@over(case for case in GRID if case.takes("label_smoothing"))
def test_label_smoothing_and_class_weights(case):
    (emb, labels), where = batch(), np.arange(len(LABELS)) != 3
    options = {"label_smoothing": 0.1, "class_weights": np.linspace(0, 3, CLASSES, dtype="f4")}
    value, (_, grad, _) = value_and_grads(case, emb, labels, where, **options)
    expected = functools.partial(case.expected, labels=labels[where], **options)
    assert_close(value, expected(emb[where]))
    assert_close(grad[where], oracles.gradient(expected, float64(emb[where])), 1e-4)


def test_a_boundary_for_each_class():
    case, (emb, labels), beta = CASE["margin"], batch(), np.linspace(0.8, 1.5, 8, dtype="f4")

    def expected(beta):
        return case.expected(emb, labels, params=cfn.Boundary(beta[labels]), nu=0.1)

    value, grad = jax.value_and_grad(case.loss)(cfn.Boundary(beta), emb, labels, nu=0.1)
    assert_close((value, grad), (expected(beta), oracles.gradient(expected, float64(beta))), 1e-4)
    with pytest.raises(ValueError, match="Label 7 is outside"):
        case.loss(cfn.init_boundary(num_classes=7), emb, labels)
    assert np.isnan(jax.jit(case.loss)(cfn.init_boundary(num_classes=7), emb, labels))
    assert jax.grad(case.loss)(cfn.init_boundary(learnable=False), emb, labels).beta == 0


def test_the_running_histogram_starts_from_one_batch_and_outlives_bad_ones():
    params, mass = cfn.init_running_histogram(7), np.zeros(7)
    for emb, labels in batch(0), batch(1), batch(2, np.arange(14)), (np.nan * batch()[0], LABELS):
        _, aux = cfn.dynamic_soft_margin_loss(params, emb, labels, momentum=0.3, has_aux=True)
        d, params = oracles.distances(float64(emb), float64(emb), "l2"), aux["params"]
        gaps = [d[a, p] - d[a, n] for a, p, n in oracles.all_triplets(*oracles.masks(labels))]
        if gaps and np.isfinite(gaps).all():
            mass = oracles.running_histogram(mass, np.array(gaps), 0.3)
        assert_close(params.mass, mass)


def test_vicreg_with_more_dimensions_than_rows():
    def expected(both):
        return oracles.vicreg(None, both)[0][1]

    both = normal(0, 2, 4, 9)
    value, grad = jax.value_and_grad(lambda x: cfn.vicreg_loss(None, (x[0], x[1])))(both)
    assert_close((value, grad), (expected(both), oracles.gradient(expected, float64(both))), 1e-4)


def test_mislabelled_rows_are_those_far_from_the_dominant_centre():
    proxies, (emb, labels) = CASE["subcenter_arcface"].params, batch(0, np.arange(60) % 7)
    each = np.einsum("bd,bkd->bk", oracles.unit(emb), oracles.unit(proxies.weight)[labels])
    dominant = [np.bincount(each.argmax(1)[labels == c], minlength=1).argmax() for c in range(16)]
    far = np.arccos(each[np.arange(60), np.array(dominant)[labels]]) > np.radians(75)
    assert 0 < far.sum() < 60
    assert cfn.find_mislabelled(proxies, emb, labels).tolist() == far.tolist()
    centres = cfn.dominant_centers(cfn.freeze(proxies), emb, labels).weight
    np.testing.assert_array_equal(centres[:, 0], proxies.weight[np.arange(16), dominant])
    with pytest.raises(ValueError, match="radians"):
        cfn.find_mislabelled(proxies, emb, labels, max_angle=75)
    with pytest.raises(ValueError, match="Label 16"):
        cfn.find_mislabelled(proxies, emb, labels + 10)


@pytest.mark.parametrize("name", ["cosface", "proxy_nca", "proxy_anchor"])
def test_a_class_scores_its_best_centre(name):
    case, params, (emb, labels) = CASE[name], CASE["subcenter_arcface"].params, batch()
    assert_close(case.loss(params, emb, labels), case.expected(emb, labels, params=params))


@every_pair_loss
def test_twin_on_a_rectangle_ignores_invalid_entries(case):
    of_cosines = case.name in ("histogram", "fast_ap", "tuplet_margin")
    scores = 0.02 * normal(5, 6, 9) + (0.3 if of_cosines else 3)
    positive, valid = normal(6, 6, 9) > 0.5, normal(7, 6, 9) > -0.8
    valid[4], positive[2] = False, False

    def expected(s):
        terms = case.formula(float64(case.params), s, positive & valid, ~positive & valid)
        return oracles.reduce(terms, "mean", 6)

    spoiled = np.where(valid, scores, np.float32("nan"))
    value, grad = jax.value_and_grad(case.twin, 1)(case.params, spoiled, positive, valid)
    assert_close(value, expected(float64(scores)))
    assert_close(grad, oracles.gradient(expected, float64(scores)), 1e-4)
    assert not np.asarray(grad)[~valid].any()
    assert np.isnan(case.twin(case.params, spoiled, positive))


@every_pair_loss
def test_twin_keeps_the_diagonal(case):
    scores, matches = 0.1 * normal(8, 6, 9), np.eye(6, 9, dtype=bool)
    terms = case.formula(float64(case.params), float64(scores), matches, ~matches)
    assert terms
    assert_close(case.twin(case.params, scores, matches), oracles.reduce(terms, "mean", 6))


def test_class_logits():
    emb, proxies, head = batch()[0], CASE["subcenter_arcface"].params, CASE["softmax"].params
    assert_close(cfn.class_logits(proxies, emb), oracles.cosines(proxies, emb))
    assert_close(cfn.class_logits(cfn.freeze(head), emb), emb @ head.weight.T + head.bias)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_siglip_on_a_batch_large_enough_to_fold_in_half(reduction):
    case, (emb, labels) = CASE["siglip"], batch(0, np.arange(515) % CLASSES)
    where = np.arange(515) % 7 > 0
    value = case.loss(case.params, emb, labels, where=where, reduction=reduction)
    assert_close(value, case.expected(emb[where], labels[where], reduction))
