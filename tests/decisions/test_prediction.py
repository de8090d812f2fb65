import jax
import numpy as np
import pytest
from sklearn.metrics import confusion_matrix
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid

import calibrax_fn as cfn
from tests.decisions.digits import EMB, ENROLLED, NAMES, QUERIES, gallery
from tests.evaluation.oracles import score_matrix
from tests.grid import assert_close
from tests.oracles import unit

QUERY, TRUTH = QUERIES


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
@pytest.mark.parametrize(("method", "k"), [("nearest", 1), ("vote", 15)])
def test_neighbours_agree_with_scikit_learn(distance, method, k):
    theirs = KNeighborsClassifier(k, weights="distance", metric=distance)
    expected = theirs.fit(EMB[ENROLLED], NAMES[ENROLLED]).predict(QUERY)
    prediction = cfn.predict(gallery(distance=distance, method=method, k=15), QUERY)
    assert prediction.labels.tolist() == expected.tolist()
    scores = score_matrix(QUERY, EMB[ENROLLED], distance)
    of_winner = np.where(expected[:, None] == NAMES[ENROLLED], scores, -np.inf).max(1)
    assert_close(prediction.scores, of_winner)


def test_centroids():
    theirs = NearestCentroid().fit(EMB[ENROLLED], NAMES[ENROLLED])
    prediction = cfn.predict(gallery(distance="euclidean"), QUERY, method="centroid")
    assert prediction.labels.tolist() == theirs.predict(QUERY).tolist()
    centroids = NearestCentroid().fit(unit(EMB[ENROLLED]), NAMES[ENROLLED]).centroids_
    scores = cfn.predict(gallery(method="centroid"), QUERY).scores
    assert_close(scores, score_matrix(QUERY, centroids).max(1))


def test_unknown_below_the_threshold_until_enrolled():
    before = gallery(threshold=0.999)
    eights = EMB[NAMES == "eight"][:3]
    prediction = cfn.predict(before, eights)
    assert prediction.labels.tolist() == ["unknown"] * 3
    assert not prediction.known.any()
    assert set(prediction.best) <= set(before.class_names)
    after = cfn.enrol(before, np.stack([*eights, QUERY[0]]), ["eight"] * 3 + ["zero"])
    assert cfn.predict(after, eights).labels.tolist() == ["eight"] * 3
    assert after.class_names == (*before.class_names, "eight")
    assert (len(before.labels), len(after.labels)) == (len(ENROLLED), len(ENROLLED) + 4)


def test_class_names_wide_ids_and_a_trip_through_jit():
    named = cfn.build_gallery(np.eye(2), np.array([2, 0]), class_names=["a", "b", "c"], threshold=1)
    assert cfn.predict(jax.jit(lambda g: g)(named), np.eye(2)).labels.tolist() == ["c", "a"]
    ids = [2**63 + 1, 2**63 + 2]
    wide = cfn.build_gallery(np.eye(2), np.array(ids, np.uint64), method="vote", k=9)
    assert cfn.predict(wide, np.eye(2)).labels.tolist() == ids
    assert cfn.predict(wide, np.zeros((0, 2))).labels.tolist() == []


def test_confused_pairs():
    prediction = cfn.predict(gallery(threshold=0.9), QUERY)
    names = sorted(set(TRUTH))
    counts = confusion_matrix(
        TRUTH[prediction.known], prediction.best[prediction.known].astype(str)
    )
    np.fill_diagonal(counts, 0)
    pairs = cfn.confused_pairs(prediction, TRUTH, top=4)
    assert [count for *_, count in pairs] == sorted(counts.ravel())[::-1][:4]
    assert all(counts[names.index(a), names.index(b)] == count for a, b, count in pairs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cfn.predict(gallery(), QUERY[:, :5]), "5 dimensions, but the gallery has 8"),
        (lambda: cfn.predict(gallery(), QUERY * np.nan), "NaN"),
        (lambda: cfn.predict(gallery(threshold=0.9), QUERY, method="centroid"), "pass a `thresh"),
        (lambda: cfn.enrol(gallery(), QUERY[:1], [3]), "both must be strings"),
        (lambda: gallery(threshold=np.nan), "`threshold` must be a number"),
        (lambda: gallery(method="best"), "'centroid'"),
        (lambda: cfn.build_gallery(QUERY[:0], []), "at least one example"),
        (lambda: cfn.build_gallery(QUERY[:1], [-1], class_names=["a"]), "Label -1 is no index"),
        (lambda: cfn.build_gallery(QUERY[:1], [0], class_names=["a", "a"]), "twice"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
