import jax
import numpy as np
import pytest

import calibrax_fn as cfn
from tests import oracles
from tests.grid import assert_close, float64, normal


@pytest.mark.parametrize("distance", ["euclidean", "l2", "l2_squared", "cosine"])
def test_distances(distance):
    a, b = normal(0, 6, 4), normal(1, 9, 4)
    assert_close(cfn.pairwise_distances(a, b, distance=distance), oracles.distances(a, b, distance))
    assert_close(cfn.pairwise_distances(a, distance=distance), oracles.distances(a, a, distance))


def test_close_points_keep_their_digits_anywhere():
    a = np.repeat(1000 * normal(0, 3, 4), 2, 0) + 0.01 * normal(1, 6, 4)
    expected = oracles.distances(float64(a), float64(a), "euclidean")
    np.testing.assert_allclose(cfn.pairwise_distances(a), expected, rtol=1e-5)


@pytest.mark.parametrize("length", [1e-30, 1, 1e30])
def test_normalize_at_any_length(length):
    x = normal(0, 3, 4)
    assert_close(cfn.normalize(x * np.float32(length)), oracles.unit(x))
    assert_close(cfn.cosine_similarity(x * np.float32(length)), oracles.unit(x) @ oracles.unit(x).T)


def test_pair_masks():
    labels, where = np.array([0, 2**32, 0, 2**32, 0]), np.arange(5) < 4
    for mask, expected in zip(cfn.pair_masks(labels, where=where), oracles.masks(labels)):
        np.testing.assert_array_equal(mask, expected & np.outer(where, where))


def test_reduce_terms():
    terms, where = np.array([[1, np.nan], [2, 6]]), np.array([[True, False], [True, True]])
    results = [cfn.reduce_terms(terms, r, where=where).tolist() for r in ("mean", "sum", "none")]
    assert results == [3, 9, [1, 8]]
    value, grad = jax.value_and_grad(cfn.reduce_terms)(terms, where=np.zeros((2, 2), bool))
    assert value == 0
    assert not np.any(grad)
    assert np.isnan(cfn.reduce_terms(terms))
    assert cfn.reduce_terms(np.zeros(0)) == 0
