"""Choosing, calibrating and evaluating the open-set threshold on held-out queries.

Everything here uses each query's best score. A threshold chosen on all pairs would be far too low,
because an unknown query has one chance to pass it for every item in the gallery.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from calibrax_fn._contract import options
from calibrax_fn._contract.extras import needs_extra
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Scalar
from calibrax_fn._decisions.gallery import Calibration, Gallery, check_fits
from calibrax_fn._decisions.prediction import predict
from calibrax_fn._decisions.sample_sizes import check_sample_size, meets_rate
from calibrax_fn._evaluation.identities import (
    UNKNOWN,
    Name,
    Names,
    as_labels,
    codes_in,
    strangers_in,
)
from calibrax_fn._evaluation.overlap import refuse_overlap
from calibrax_fn._evaluation.scoring import Queries
from calibrax_fn._geometry.distances import keeps_lengths


class Outcomes(NamedTuple):
    """The result of each query's search, before any threshold is applied."""

    scores: Float[np.ndarray, "queries"]
    acceptable: Bool[np.ndarray, "queries"]  # Its best match is not labelled "unknown".
    correct: Bool[np.ndarray, "queries"]  # Its best-scoring class is its true class.
    enrolled: Bool[np.ndarray, "queries"]  # Its class is in the gallery.


def check_held_out(
    gallery: Gallery, query: Queries, labels: Names
) -> tuple[list[Name], np.ndarray]:
    """The queries' labels, and whether each is enrolled. Raises if they overlap the gallery."""
    check_fits(gallery, "query", query)
    names = as_labels("labels", labels, len(query), known=gallery.class_names)
    items = np.asarray(gallery.labels)
    codes = [
        np.where(strangers_in(names), -2, codes_in(gallery.class_names, names, "labels")),
        np.where(strangers_in(gallery.class_names)[items], -2, items),
    ]
    refuse_overlap(
        (query, gallery.embeddings),
        codes,
        by_direction=not keeps_lengths(gallery.distance),
        remedy="Use queries that are not in the gallery, as `data.split_open_set` sets aside.",
    )
    return names, codes[0] >= 0


def query_outcomes(gallery: Gallery, query: Queries, labels: Names) -> Outcomes:
    """Classify labelled queries, and compare the predictions with their labels."""
    names, enrolled = check_held_out(gallery, query, labels)
    if not enrolled.any():
        raise ValueError(
            f"No query has a label that the gallery knows, such as {gallery.class_names[0]!r}."
        )
    prediction = predict(gallery, query)
    correct = enrolled & (prediction.best == np.array(names, object))
    return Outcomes(prediction.scores, prediction.best != UNKNOWN, correct, enrolled)


def rates_at(
    outcomes: Outcomes, thresholds: Float[np.ndarray, "thresholds"]
) -> dict[str, np.ndarray]:
    """The open-set metrics at each threshold. A rate whose denominator is zero is NaN."""
    correct, known, unknown = _accepted(outcomes, thresholds)
    with np.errstate(invalid="ignore"):
        accuracy, far = correct / outcomes.enrolled.sum(), unknown / (~outcomes.enrolled).sum()
        return {
            "known_accuracy": accuracy,
            "far": far,
            "frr": 1 - known / outcomes.enrolled.sum(),
            "precision": correct / (known + unknown),
            "balanced_accuracy": (accuracy + 1 - far) / 2,
        }


def _accepted(outcomes: Outcomes, thresholds: np.ndarray) -> list[np.ndarray]:
    """How many correct, known and unknown queries each threshold accepts."""
    kinds = outcomes.correct, outcomes.enrolled, ~outcomes.enrolled
    ordered = [np.sort(outcomes.scores[kind & outcomes.acceptable]) for kind in kinds]
    return [len(scores) - scores.searchsorted(thresholds) for scores in ordered]


@typechecked
def choose_threshold(
    gallery: Gallery,
    query: Queries,
    labels: Names,
    *,
    objective: str = "balanced_accuracy",
    target: Scalar | None = None,
) -> float:
    """Choose the open-set threshold that best meets `objective` on validation queries.

    Args:
        gallery: The gallery that the threshold is for.
        query: The validation embeddings. If they overlap the gallery, this raises `ValueError`.
        labels: Their labels. A query is unknown if it is labelled `"unknown"`, or if its class is
            not in the gallery.
        objective: `"balanced_accuracy"` maximises the mean of the accuracy on known queries and the
            rejection rate on unknown ones. `"far"` gives the lowest threshold whose expected false
            accept rate on new unknown queries is at most `target`. `"precision"` gives the lowest
            whose estimated precision on new queries is at least `target`.
        target: Required by `"far"` and `"precision"`. A target that allows one error in 100 needs
            at least 99 unknown queries for `"far"`, or 99 correct predictions for `"precision"`.

    Returns:
        The threshold, for `with_threshold`. It lies midway between the best scores of the queries
            just below and just above it.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"])
    >>> query = jnp.array([[4.0, 0.0, 3.0], [0.0, 4.0, 3.0], [0.0, 0.0, 1.0]])
    >>> round(cfn.choose_threshold(gallery, query, ["cat", "dog", "ant"]), 3)
    0.4
    """
    options.one_of("balanced_accuracy", "far", "precision")("objective", objective)
    if (target is None) != (objective == "balanced_accuracy"):
        raise ValueError('`target` goes with the objectives "far" and "precision", which need one.')
    goal = options.fraction("target", target or 0)
    outcomes = query_outcomes(gallery, query, labels)
    if outcomes.enrolled.all() and objective != "precision":
        raise ValueError(
            f"The objective {objective!r} needs some queries with labels that the gallery lacks."
        )
    scores = np.unique(outcomes.scores)
    candidates = np.append(scores, np.nextafter(scores[-1], math.inf))
    if objective == "balanced_accuracy":
        chosen = int(rates_at(outcomes, candidates)[objective].argmax())
    else:
        chosen = int(_meets_target(outcomes, candidates, objective, goal).argmax())
    below, above = candidates[max(chosen - 1, 0)], candidates[chosen]
    return float(max((below + above) / 2, np.nextafter(below, above)))


def _meets_target(
    outcomes: Outcomes, thresholds: np.ndarray, objective: str, target: float
) -> np.ndarray:
    """A mask of the thresholds expected to meet the target on new queries. Raises if none does."""
    correct, known, unknown = _accepted(outcomes, thresholds)
    if objective == "far":
        strangers = int((~outcomes.enrolled).sum())
        check_sample_size(
            f"a false-accept rate of {target:g}", target, strangers, "unknown queries"
        )
        return meets_rate(unknown, strangers, target)
    wanted, accepted = f"a precision of {target:g}", known + unknown
    check_sample_size(wanted, 1 - target, int(outcomes.correct.sum()), "rightly named queries")
    met = meets_rate(accepted - correct, accepted, 1 - target)
    if not met.any():
        raise ValueError(
            f"No threshold gives {wanted} on new queries; the best that these support is "
            f"{(correct / (accepted + 1)).max():.4g}. Lower `target`, or add queries."
        )
    return met


@typechecked
def open_set_metrics(gallery: Gallery, query: Queries, labels: Names) -> dict[str, Any]:
    """Evaluate `predict` on labelled queries, at the gallery's threshold.

    A query is known if its class is in the gallery, and unknown otherwise. A rate whose denominator
    is zero is NaN.

    Returns:
        `known_accuracy`: the fraction of known queries that are accepted and classified correctly.
        `far`: the false accept rate, or fraction of unknown queries that are accepted.
        `frr`: the false reject rate, or fraction of known queries that are rejected.
        `precision`: the fraction of accepted queries that are classified correctly.
        `balanced_accuracy`: the mean of `known_accuracy` and `1 − far`.
        `closed_set_accuracy`: `known_accuracy` with no threshold.
        `auc`: the probability that a known query scores above an unknown one, with a tie counting
            as half. A query whose best match is labelled `"unknown"` ranks lowest, since no
            threshold accepts it.
        `known`, `unknown`: the numbers of known and unknown queries.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"], threshold=0.5)
    >>> query = jnp.array([[4.0, 0.0, 3.0], [0.0, 4.0, 3.0], [0.0, 0.0, 1.0]])
    >>> cfn.open_set_metrics(gallery, query, ["cat", "cat", "ant"])["balanced_accuracy"]
    0.75
    """
    outcomes = query_outcomes(gallery, query, labels)
    scores = np.where(outcomes.acceptable, outcomes.scores, -math.inf)
    known, unknown = scores[outcomes.enrolled], np.sort(scores[~outcomes.enrolled])
    beaten = (unknown.searchsorted(known, "left") + unknown.searchsorted(known, "right")).mean() / 2
    at_threshold = rates_at(outcomes, np.array([gallery.threshold], float))
    return {name: value.item() for name, value in at_threshold.items()} | {
        "closed_set_accuracy": float(outcomes.correct.sum() / len(known)),
        "auc": float(beaten / len(unknown)) if len(unknown) else math.nan,
        "known": len(known),
        "unknown": len(unknown),
    }


@typechecked
def calibrate(
    gallery: Gallery, query: Queries, labels: Names, *, method: str = "logistic"
) -> Gallery:
    """Fit a map from a query's best score to the probability that its best class is correct.

    The probabilities are valid only where unknown queries are as frequent as they are in `query`.
    Fitting needs the `calibration` extra; predicting with the result does not.

    Args:
        gallery: The gallery to calibrate.
        query, labels: The validation set, as for `choose_threshold`.
        method: `"logistic"` fits two parameters. `"isotonic"` fits any increasing curve, and needs
            about a thousand queries.

    Returns:
        A copy of the gallery for which `predict` also returns probabilities.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"])
    >>> query = jnp.array([[4.0, 0.0, 3.0], [0.0, 4.0, 3.0], [0.0, 0.0, 1.0]])
    >>> gallery = cfn.calibrate(gallery, query, ["cat", "dog", "ant"], method="isotonic")
    >>> cfn.predict(gallery, jnp.eye(3)).probabilities.tolist()
    [1.0, 1.0, 0.0]
    """
    options.one_of("logistic", "isotonic")("method", method)
    with needs_extra("calibration"):
        from sklearn.isotonic import IsotonicRegression
        from sklearn.linear_model import LogisticRegression

    outcomes = query_outcomes(gallery, query, labels)
    scores, correct = outcomes.scores[outcomes.acceptable], outcomes.correct[outcomes.acceptable]
    if correct.all() or not correct.any():
        raise ValueError("Calibration needs both right and wrong answers among the queries.")
    if method == "isotonic":
        curve = IsotonicRegression().fit(scores, correct.astype(float))
        parameters = np.stack([curve.X_thresholds_, curve.y_thresholds_])
    else:
        # Scaled to a standard deviation of 10, so the default L2 penalty is weak for any distance.
        mean, spread = scores.mean(), scores.std() / 10 or 1.0
        line = LogisticRegression(tol=1e-8).fit(((scores - mean) / spread)[:, None], correct)
        slope = line.coef_.item() / spread
        parameters = np.array([slope, np.asarray(line.intercept_).item() - slope * mean])
    return dataclasses.replace(
        gallery, calibration=Calibration(parameters, method), enrolled_since=0
    )
