"""The grid and the negative drop, against the direct double sum."""

import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from scipy.special import expit

import calibrax_fn as cfn
from calibrax_fn._losses._kernels.negative_drop import drop_count, exact_rate
from tests.grid import assert_close, normal

SHAPE = (70, 50)
POSITIVE = normal(0, *SHAPE) > 1.5
NOISE = normal(1, *SHAPE) + POSITIVE
SCORES = {
    "cosines": np.tanh(0.3 * NOISE),
    "ties": np.round(2 * NOISE) / 8,
    "signed zeros": np.where(NOISE > 0, 0.0, -0.0),
    "collapsed": 1 - 1e-4 * np.abs(NOISE),
    "outliers": np.where(np.abs(NOISE) > 2.8, np.sign(NOISE) * 3e38, 0.01 * NOISE),
    "dot products": 20 * np.round(NOISE, 1) + 1e-3 * normal(2, *SHAPE),
}


def direct(scores, positive, temperature, rate):
    """The value, and its derivatives by the scores and by the temperature."""
    p, n = scores[positive].astype(float), scores[~positive].astype(float)
    keep = len(n) - math.floor(Fraction(str(rate)) * len(n))
    cut = np.sort(n)[-keep] if keep else np.inf
    weight = (n > cut) + (n == cut) * (keep - (n > cut).sum()) / max((n == cut).sum(), 1)
    gap_p, gap_n = (p - p[:, None]) / temperature, (n - p[:, None]) / temperature
    plus, minus = expit(gap_p).sum(1), expit(gap_n) @ weight
    scale = 1 / (plus + minus) ** 2 / len(p) / temperature
    pull_p = -(scale * minus)[:, None] * expit(gap_p) * expit(-gap_p)
    pull_n = (scale * plus)[:, None] * expit(gap_n) * expit(-gap_n) * weight
    grad = np.zeros(scores.shape)
    grad[positive], grad[~positive] = pull_p.sum(0) - pull_p.sum(1) - pull_n.sum(1), pull_n.sum(0)
    return np.mean(minus / (plus + minus)), (grad, -(pull_p * gap_p).sum() - (pull_n * gap_n).sum())


@jax.jit
def on_the_grid(scores, positive, temperature, rate):
    def loss(scores, temperature):
        return cfn.gsap_from_similarity(
            None, scores, positive, temperature=temperature, negative_drop_rate=rate
        )

    return jax.value_and_grad(loss, (0, 1))(scores, temperature)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("temperature", [2**-16, 0.001, 0.03, 1.0])
@pytest.mark.parametrize("rate", [0.0, 0.9, 1.0])
def test_against_the_direct_sum(kind, temperature, rate):
    scores = SCORES[kind].astype("f4")
    value, (grad, by_temperature) = on_the_grid(scores, POSITIVE, temperature, rate)
    expected, (expected_grad, expected_by_temperature) = direct(scores, POSITIVE, temperature, rate)
    assert_close(value, expected)
    # The floors are a small part of what one unsaturated pair gives.
    assert_close(grad, expected_grad, 1e-4, floor=1e-6 / temperature)
    assert_close(by_temperature, expected_by_temperature, 1e-4, floor=1e-4 / temperature)


def test_a_large_matrix_with_wide_digits():
    positive = normal(3, 300, 400) > 3.0
    scores = np.tanh(0.2 * (normal(4, 300, 400) + 2 * positive)).astype("f4")
    value, grads = on_the_grid(scores, positive, 0.001, 0.9)
    expected, expected_grads = direct(scores, positive, 0.001, 0.9)
    assert_close(value, expected)
    assert_close(grads, expected_grads, 1e-4)


def test_a_tiny_loss_keeps_its_digits():
    scores = np.where(POSITIVE, 0.52, 0.5).astype("f4")
    value = on_the_grid(scores, POSITIVE, 0.001, 0.9)[0]
    assert value < 1e-7
    assert_close(value, direct(scores, POSITIVE, 0.001, 0.9)[0], 1e-4, floor=0)


@pytest.mark.parametrize("rate", ["0", "0.29", "0.7", "0.9", "1/3", "0.123456789", "1"])
def test_the_drop_count_is_exact(rate):
    counts = np.array([0, 3, 10, 100, 3056 * 3052, 16384 * 16380], np.uint32)
    exact = exact_rate("rate", float(Fraction(rate)))
    dropped = jax.vmap(lambda n: drop_count(exact, n))(counts)
    assert dropped.tolist() == [math.floor(Fraction(rate) * int(n)) for n in counts]


def test_a_float32_rate_means_the_decimal():
    assert exact_rate("rate", np.float32(0.9)) == Fraction(9, 10)


def test_a_bad_traced_rate_gives_nan():
    assert np.isnan(on_the_grid(SCORES["ties"].astype("f4"), POSITIVE, 0.001, 1.5)[0])
