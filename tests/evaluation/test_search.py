import jax
import numpy as np
import pytest

import calibrax_fn as cfn
from tests.evaluation.oracles import score_matrix
from tests.grid import assert_close, normal


@pytest.mark.parametrize("distance", ["cosine", "euclidean", "l2", "l2_squared"])
def test_against_a_sort(distance):
    query, gallery = normal(0, 9, 8) + 3, normal(1, 1500, 8) + 3
    scores, indices = jax.jit(lambda a, b: cfn.top_k(a, b, 4, distance=distance))(query, gallery)
    expected = score_matrix(query, gallery, distance)
    np.testing.assert_array_equal(indices, np.argsort(-expected)[:, :4])
    assert_close(scores, np.take_along_axis(expected, np.asarray(indices), 1), floor=1)


def test_ties_go_to_the_lowest_index_and_a_query_is_left_out_by_index():
    emb = np.random.default_rng(0).integers(4, size=(1500, 4))
    expected = score_matrix(emb, emb, "euclidean") - 99 * np.eye(len(emb))
    indices = cfn.top_k(emb, k=9, distance="euclidean")[1]
    np.testing.assert_array_equal(indices, np.argsort(-expected, stable=True)[:, :9])


def test_a_twin_is_found():
    assert cfn.top_k(np.array([[1.0, 2], [5, 0], [1, 2]]), k=1)[1][::2].tolist() == [[2], [0]]


def test_k_above_the_gallerys_size_gives_all_of_it():
    emb = normal(0, 3, 2)
    assert np.sort(cfn.top_k(emb, emb, k=10)[1]).tolist() == [[0, 1, 2]] * 3
    assert np.sort(cfn.top_k(emb, k=10)[1]).tolist() == [[1, 2], [0, 2], [0, 1]]
    assert cfn.top_k(emb[:1])[1].shape == (1, 0)
    assert cfn.top_k(emb[:0], emb)[1].shape == (0, 3)


def test_nan_raises_or_under_jit_shows():
    good = normal(0, 3, 2)
    bad = np.where([[0], [1], [0]], np.nan, good)
    with pytest.raises(ValueError, match=r"`gallery`.*row 1"):
        cfn.top_k(good, bad)
    assert np.isnan(jax.jit(cfn.top_k)(good, bad)[0]).all()
    assert np.isnan(jax.jit(cfn.top_k)(bad, good)[0]).any(1).tolist() == [False, True, False]


def test_the_whole_matrix_is_never_held():
    emb = jax.ShapeDtypeStruct((50_000, 16), "f4")
    assert jax.jit(cfn.top_k).lower(emb).compile().memory_analysis().temp_size_in_bytes < 2**28
