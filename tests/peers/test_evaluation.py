"""Parity of search and metrics on real embeddings."""

import numpy as np
import pytest

import calibrax_fn as cfn
from tests.decisions.digits import EMB, NAMES
from tests.oracles import unit

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("default")]

THEIR_NAMES = {
    "recall@1": "precision_at_1",
    "r_precision": "r_precision",
    "map@r": "mean_average_precision_at_r",
    "map": "mean_average_precision",
    "mrr": "mean_reciprocal_rank",
}


@pytest.mark.parametrize("alone", [True, False], ids=["self", "gallery"])
@pytest.mark.parametrize("size", [150, len(EMB)], ids=["counted", "sorted"])
def test_retrieval_metrics(alone, size):
    from pytorch_metric_learning.evaluation import AccuracyCalculator

    emb, labels = unit(EMB[:size]), np.unique(NAMES[:size], return_inverse=True)[1]
    labels[:3] = 10, 11, 12
    sides = (emb, labels) if alone else (emb[:60], labels[:60], emb[60:], labels[60:])
    theirs = AccuracyCalculator(tuple(THEIR_NAMES.values()), k=None).get_accuracy(*sides)
    expected = {ours: theirs[name] for ours, name in THEIR_NAMES.items()}
    got = cfn.retrieval_metrics(*sides, include=list(expected))
    assert got == pytest.approx(expected, abs=1e-5)


def test_top_k():
    import faiss

    index = faiss.IndexFlatIP(EMB.shape[1])
    index.add(unit(EMB[100:]))
    their_scores, their_indices = index.search(unit(EMB[:100]), 5)
    scores, indices = cfn.top_k(EMB[:100], EMB[100:], 5)
    np.testing.assert_allclose(scores, their_scores, atol=1e-6)
    np.testing.assert_array_equal(indices, their_indices)
