import contextlib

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
    [("balanced_accuracy", None), ("far", 0.05), ("far", 0.01), ("precision", 0.95)],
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
        # One more query is counted, as an error.
        def holds(score):
            accepted = prediction.scores >= score
            if objective == "far":
                return np.append(accepted[~KNOWN], True).mean() <= target
            return np.append((prediction.best == TRUTH)[accepted], False).mean() >= target

        allowed = [other for other, score in zip(others, prediction.scores) if holds(score)]
        assert chosen == max(
            allowed, key=lambda other: (other["known_accuracy"], other["far"], -other["frr"])
        )


def test_tied_scores_never_break_the_false_accept_rate():
    known, query = cfn.build_gallery(np.ones((1, 2)), ["a"]), np.ones((4, 2))
    threshold = cfn.choose_threshold(known, query, list("aabb"), objective="far", target=0.5)
    assert not cfn.predict(cfn.with_threshold(known, threshold), query).known.any()
    with pytest.raises(ValueError, match=r"the best that these support is 0\.4"):
        cfn.choose_threshold(known, query, list("aabb"), objective="precision", target=0.6)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (KNOWN, {}, "labels that the gallery lacks"),
        (~KNOWN, {}, "No query has a label that the gallery knows"),
        (slice(None), {"objective": "far"}, "`target`"),
        (slice(None), {"objective": "far", "target": 5}, r"\[0, 1\]"),
        (slice(None), {"objective": "far", "target": 0.001}, "999 unknown queries.* are 119"),
        (slice(None), {"objective": "far", "target": 0}, "No number of unknown queries"),
        (slice(None), {"objective": "precision", "target": 0.999}, "999 rightly named"),
        (slice(None), {"objective": "precision", "target": 1}, "No number of rightly named"),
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


def at_scores(scores):
    """Queries with these scores against the one item of `ORIGIN`."""
    return (1 - scores[:, None]).astype("f4")


ORIGIN = cfn.build_gallery(np.zeros((1, 1)), ["a"], distance="euclidean")


@pytest.mark.parametrize(("strangers", "target"), [(9, 0.1), (19, 0.2)])
def test_the_false_accept_rate_holds_on_average_for_new_strangers(strangers, target):
    # Scores are uniform, so a threshold's true rate is its distance from the top.
    random, labels = np.random.default_rng(0), ["a"] * 200 + ["b"] * strangers
    rates = [
        -cfn.choose_threshold(
            ORIGIN, at_scores(random.random(len(labels))), labels, objective="far", target=target
        )
        for _ in range(300)
    ]
    assert np.mean(rates) == pytest.approx(target, abs=0.015)


def test_the_precision_holds_on_average_for_new_queries():
    # A query at distance d is wrong with probability d / 2: a share t / 4 of those within t.
    random, precisions = np.random.default_rng(0), []
    for _ in range(300):
        scores = random.random(100)
        labels = np.where(random.random(100) < (1 - scores) / 2, "b", "a")
        with contextlib.suppress(ValueError):
            options = {"objective": "precision", "target": 0.85}
            threshold = cfn.choose_threshold(ORIGIN, at_scores(scores), labels, **options)
            precisions.append(1 + threshold / 4)
    assert len(precisions) > 280
    assert 0.85 <= np.mean(precisions) < 0.87
