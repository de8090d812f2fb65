import numpy as np
import pytest
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_auc_score

import calibrax_fn as cfn
from tests.decisions.digits import QUERIES, gallery

QUERY, TRUTH = QUERIES
KNOWN = ~np.isin(TRUTH, ["eight", "nine"])


def by_counting(prediction, threshold):
    accepted, right = prediction.scores >= threshold, prediction.best == TRUTH
    accuracy, far = (accepted & right)[KNOWN].mean(), accepted[~KNOWN].mean()
    return {
        "known_accuracy": accuracy,
        "far": far,
        "frr": 1 - accepted[KNOWN].mean(),
        "precision": right[accepted].mean(),
        "balanced_accuracy": (accuracy + 1 - far) / 2,
    }


def test_metrics():
    known = gallery(threshold=0.93)
    prediction = cfn.predict(known, QUERY)
    expected = by_counting(prediction, 0.93) | {
        "closed_set_accuracy": (prediction.best == TRUTH)[KNOWN].mean(),
        "auc": roc_auc_score(KNOWN, prediction.scores),
        "known": KNOWN.sum(),
        "unknown": (~KNOWN).sum(),
    }
    assert cfn.open_set_metrics(known, *QUERIES) == pytest.approx(expected)
    closed = cfn.open_set_metrics(known, QUERY[KNOWN], TRUTH[KNOWN])
    assert np.isnan(closed["far"])
    assert closed["known_accuracy"] == pytest.approx(expected["known_accuracy"])


@pytest.mark.parametrize("options", [{}, {"distance": "euclidean", "method": "centroid"}])
@pytest.mark.parametrize(
    ("objective", "target"),
    [("balanced_accuracy", None), ("far", 0.05), ("far", 0), ("precision", 0.95)],
)
def test_no_other_threshold_does_better(options, objective, target):
    known = gallery(**options)
    threshold = cfn.choose_threshold(known, *QUERIES, objective=objective, target=target)
    prediction = cfn.predict(known, QUERY)
    chosen = by_counting(prediction, threshold)
    others = [by_counting(prediction, score) for score in prediction.scores]
    if target is None:
        assert chosen[objective] == pytest.approx(max(other[objective] for other in others))
    else:
        sign = 1 if objective == "precision" else -1
        allowed = [other for other in others if sign * other[objective] >= sign * target]
        assert chosen == max(
            allowed, key=lambda other: (other["known_accuracy"], other["far"], -other["frr"])
        )


def test_tied_scores_never_break_the_false_accept_rate():
    known, query = cfn.build_gallery(np.ones((1, 2)), ["a"]), np.ones((4, 2))
    threshold = cfn.choose_threshold(known, query, list("aabb"), objective="far", target=0.5)
    assert not cfn.predict(cfn.with_threshold(known, threshold), query).known.any()
    with pytest.raises(ValueError, match=r"the best is 0\.5"):
        cfn.choose_threshold(known, query, list("aabb"), objective="precision", target=0.9)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (KNOWN, {}, "labels that the gallery lacks"),
        (~KNOWN, {}, "No query has a label that the gallery knows"),
        (slice(None), {"objective": "far"}, "`target`"),
        (slice(None), {"objective": "far", "target": 5}, r"\[0, 1\]"),
        (slice(None), {"objective": "f1"}, "'precision'"),
    ],
)
def test_bad_input(rows, options, message):
    with pytest.raises(ValueError, match=message):
        cfn.choose_threshold(gallery(), QUERY[rows], TRUTH[rows], **options)


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_calibration(distance):
    known = gallery(distance=distance)
    plain = cfn.predict(known, QUERY)
    assert plain.probabilities is None
    right, scores = plain.best == TRUTH, plain.scores
    isotonic = cfn.predict(cfn.calibrate(known, *QUERIES, method="isotonic"), QUERY).probabilities
    np.testing.assert_allclose(
        isotonic, IsotonicRegression().fit_transform(scores, right), atol=1e-9
    )
    # At the likelihood's maximum, the residuals sum to zero and are uncorrelated with the score.
    residuals = cfn.predict(cfn.calibrate(known, *QUERIES), QUERY).probabilities - right
    assert np.abs([residuals.mean(), residuals @ scores / scores.std() / len(scores)]).max() < 1e-4
