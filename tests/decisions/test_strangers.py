"""A stranger behaves like a class of one that is never answered."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import calibrax_fn as cfn
from calibrax_fn._evaluation.identities import UnknownLabel
from tests.decisions.digits import EMB, NAMES, QUERIES

ITEMS, ITEM_NAMES = EMB[:300], NAMES[:300].astype(object)
STRANGE = np.isin(ITEM_NAMES, ["eight", "nine"])
MARKERS = np.resize(np.array(["unknown", " Unknown", UnknownLabel("?")], object), 300)
MARKED = np.where(STRANGE, MARKERS, ITEM_NAMES)
QUERY, TRUTH = QUERIES[0], np.where(QUERIES[1] == "nine", "UNKNOWN", QUERIES[1])
KNOWN = ~np.isin(QUERIES[1], ["eight", "nine"])
METHODS = pytest.mark.parametrize("method", ["nearest", "vote", "centroid"])


@METHODS
def test_each_stands_alone_and_is_answered_unknown(method):
    gallery = cfn.build_gallery(ITEMS, MARKED, method=method)
    stored = np.array(gallery.class_names)[gallery.labels]
    assert stored.tolist() == np.where(STRANGE, "unknown", ITEM_NAMES).tolist()
    apart = np.where(STRANGE, [f"#{row}" for row in range(300)], ITEM_NAMES)
    expected = cfn.predict(cfn.build_gallery(ITEMS, apart, method=method), QUERY)
    named = np.array([name[0] != "#" for name in expected.best])
    got = cfn.predict(gallery, QUERY)
    assert not named.all()
    assert got.known.tolist() == named.tolist()
    assert got.labels.tolist() == np.where(named, expected.best, "unknown").tolist()
    assert got.scores == pytest.approx(expected.scores, abs=1e-6)


@METHODS
def test_metrics_thresholds_and_calibration_agree_with_predict(method):
    gallery = cfn.build_gallery(ITEMS, MARKED, method=method)
    threshold = cfn.choose_threshold(gallery, QUERY, TRUTH, objective="far", target=0.05)
    gallery = cfn.calibrate(cfn.with_threshold(gallery, threshold), QUERY, TRUTH, method="isotonic")
    got, metrics = cfn.predict(gallery, QUERY), cfn.open_set_metrics(gallery, QUERY, TRUTH)
    right = KNOWN & (got.best == TRUTH)
    expected = {
        "known_accuracy": (right & got.known)[KNOWN].mean(),
        "far": got.known[~KNOWN].mean(),
        "frr": 1 - got.known[KNOWN].mean(),
        "precision": right[got.known].mean(),
        "auc": roc_auc_score(KNOWN, np.where(got.best == "unknown", -9, got.scores)),
        "unknown": (~KNOWN).sum(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert got.known[~KNOWN].sum() == 5
    assert not got.probabilities[got.best == "unknown"].any()
    assert got.probabilities.mean() == pytest.approx(right.mean())


def test_a_file_with_a_class_of_strangers_in_any_spelling(tmp_path):
    cfn.save_gallery(tmp_path / "g.npz", cfn.build_gallery(np.eye(3), ["cat", "x", "x"]))
    with np.load(tmp_path / "g.npz") as file:
        np.savez(tmp_path / "old.npz", **dict(file) | {"class_names": ["cat", "Unknown"]})
    gallery = cfn.load_gallery(tmp_path / "old.npz")
    assert gallery.class_names == ("cat", "Unknown")
    got = cfn.predict(gallery, np.array([[1, 0, 0], [0.9, 1, 0]]), method="centroid")
    assert (got.labels.tolist(), got.known.tolist()) == (["cat", "unknown"], [True, False])


def test_among_integers_they_can_be_queries_but_not_items():
    gallery, labels = cfn.build_gallery(np.eye(2), [4, 9]), [4, "unknown", 4]
    query = np.array([[2, 1], [1, 2], [1, 3]])
    assert cfn.open_set_metrics(gallery, query, labels)["unknown"] == 1
    assert cfn.confused_pairs(cfn.predict(gallery, query), labels) == [(4, 9, 1), ("unknown", 9, 1)]
    with pytest.raises(TypeError, match="needs strings"):
        cfn.enrol(gallery, query, labels)
