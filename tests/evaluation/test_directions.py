import numpy as np

import calibrax_fn as cfn
from calibrax_fn._evaluation.directions import metric_direction
from tests.grid import normal

LABELS = np.arange(200) % 5


def every_metric(noise):
    emb = np.eye(5)[LABELS] + noise * normal(0, 200, 5)
    gallery = cfn.build_gallery(emb[:4], LABELS[:4], threshold=0.7)
    sides = emb[5:], LABELS[5:]
    pooled = ["gap", "auc", "eer", "tar@far=1e-2", "recall@precision=0.9"]
    return [
        *cfn.retrieval_metrics(*sides).items(),
        *cfn.retrieval_metrics(*sides, include=["precision@3", "ndcg", "ndcg@3"]).items(),
        *cfn.global_metrics(*sides, include=pooled).items(),
        *cfn.open_set_metrics(gallery, *sides).items(),
    ]


def test_a_better_model_moves_every_metric_in_its_direction():
    for (name, good), (_, bad) in zip(every_metric(0.05), every_metric(3)):
        expected = None if isinstance(good, int) else "max" if good > bad else "min"
        assert metric_direction(name) == expected, name
    assert metric_direction("error") is metric_direction("val/map") is None
