"""Choosing, calibrating and scoring the rule for "unknown", on held-out queries.

All of it goes by each query's best score. A threshold from all pairs would be far too low: an
unknown query has as many chances to pass it as the gallery has items.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from calibrax_fn._contract import options
from calibrax_fn._contract.extras import needs_extra
from calibrax_fn._contract.types import Scalar, typechecked
from calibrax_fn.decisions.gallery import Calibration, Gallery
from calibrax_fn.decisions.prediction import predict
from calibrax_fn.evaluation.identities import Names, as_names, codes_in
from calibrax_fn.evaluation.scoring import Queries


class Outcomes(NamedTuple):
    """How each query fares before any threshold."""

    scores: Float[np.ndarray, "queries"]
    right: Bool[np.ndarray, "queries"]  # Its best class is its own.
    enrolled: Bool[np.ndarray, "queries"]  # Its class is in the gallery.


def outcomes(gallery: Gallery, query: Queries, labels: Names) -> Outcomes:
    """Run labelled queries past the gallery."""
    names = as_names("labels", labels, len(query))
    enrolled = codes_in(gallery.class_names, names, "labels") >= 0
    if not enrolled.any():
        raise ValueError(
            f"No query has a label that the gallery knows, such as {gallery.class_names[0]!r}."
        )
    prediction = predict(gallery, query)
    return Outcomes(prediction.scores, prediction.best == np.array(names, object), enrolled)


def rates(seen: Outcomes, thresholds: Float[np.ndarray, "thresholds"]) -> dict[str, np.ndarray]:
    """The metrics at each threshold. A share of no queries is NaN."""

    def accepted(where: np.ndarray) -> np.ndarray:
        return where.sum() - np.sort(seen.scores[where]).searchsorted(thresholds)

    right, known, unknown = map(accepted, (seen.right, seen.enrolled, ~seen.enrolled))
    with np.errstate(invalid="ignore"):
        accuracy, far = right / seen.enrolled.sum(), unknown / (~seen.enrolled).sum()
        return {
            "known_accuracy": accuracy,
            "far": far,
            "frr": 1 - known / seen.enrolled.sum(),
            "precision": right / (known + unknown),
            "balanced_accuracy": (accuracy + 1 - far) / 2,
        }


@typechecked
def choose_threshold(
    gallery: Gallery,
    query: Queries,
    labels: Names,
    *,
    objective: str = "balanced_accuracy",
    target: Scalar | None = None,
) -> float:
    """The threshold that best meets `objective` on these queries, for `with_threshold`.

    The queries must not be in the gallery. One whose label the gallery lacks counts as unknown.
    The threshold lies midway between the best scores on either side of it.

    Args:
        objective: `"balanced_accuracy"` maximises the mean of the accuracy on known queries and the
            share of unknown ones rejected. `"far"` accepts as much as it can while the share of
            unknown queries accepted is at most `target`; `"precision"`, while the share of accepted
            answers that are right is at least `target`.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"])
    >>> cfn.choose_threshold(gallery, jnp.eye(3), ["cat", "dog", "ant"], objective="far", target=0)
    0.5
    """
    options.one_of("balanced_accuracy", "far", "precision")("objective", objective)
    if (target is None) != (objective == "balanced_accuracy"):
        raise ValueError('`target` goes with the objectives "far" and "precision", which need one.')
    goal = options.fraction("target", target or 0)
    seen = outcomes(gallery, query, labels)
    if seen.enrolled.all() and objective != "precision":
        raise ValueError(
            f"The objective {objective!r} needs some queries with labels that the gallery lacks."
        )
    scores = np.unique(seen.scores)
    candidates = np.append(scores, np.nextafter(scores[-1], math.inf))
    values = rates(seen, candidates)[objective]
    if objective != "balanced_accuracy":
        met = values <= goal if objective == "far" else values >= goal
        if not met.any():
            best = np.nanmax(values)
            raise ValueError(f"No threshold gives a precision of {goal}; the best is {best:.4g}.")
        values = met
    chosen = int(values.argmax())
    below, above = candidates[max(chosen - 1, 0)], candidates[chosen]
    return float(max((below + above) / 2, np.nextafter(below, above)))


@typechecked
def open_set_metrics(gallery: Gallery, query: Queries, labels: Names) -> dict[str, Any]:
    """How well `predict` does at the gallery's threshold. A share of no queries is NaN.

    Returns:
        `known_accuracy`: of the known queries, the share accepted and named rightly.
        `far`: of the unknown queries, the share accepted.
        `frr`: of the known queries, the share rejected.
        `precision`: of the accepted queries, the share named rightly.
        `balanced_accuracy`: the mean of `known_accuracy` and `1 − far`.
        `closed_set_accuracy`: `known_accuracy` with no threshold.
        `auc`: the chance that a known query scores above an unknown one, a tie counting half.
        `known`, `unknown`: how many queries have a label that the gallery has, and lacks.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"], threshold=0.5)
    >>> cfn.open_set_metrics(gallery, jnp.eye(3), ["cat", "cat", "ant"])["balanced_accuracy"]
    0.75
    """
    seen = outcomes(gallery, query, labels)
    known, unknown = seen.scores[seen.enrolled], np.sort(seen.scores[~seen.enrolled])
    beaten = (unknown.searchsorted(known, "left") + unknown.searchsorted(known, "right")).mean() / 2
    at_threshold = rates(seen, np.array([gallery.threshold], float))
    return {name: value.item() for name, value in at_threshold.items()} | {
        "closed_set_accuracy": float(seen.right.sum() / len(known)),
        "auc": float(beaten / len(unknown)) if len(unknown) else math.nan,
        "known": len(known),
        "unknown": len(unknown),
    }


@typechecked
def calibrate(
    gallery: Gallery, query: Queries, labels: Names, *, method: str = "logistic"
) -> Gallery:
    """The gallery, fitted to give the probability that a prediction's best class is right.

    `"logistic"` has two parameters; `"isotonic"` follows any rising curve, and needs a thousand
    queries or so. The probabilities hold where unknown queries are as common as among these.
    Fitting needs the `calibration` extra; using the result does not.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"])
    >>> gallery = cfn.calibrate(gallery, jnp.eye(3), ["cat", "dog", "ant"], method="isotonic")
    >>> cfn.predict(gallery, jnp.eye(3)).probabilities.tolist()
    [1.0, 1.0, 0.0]
    """
    options.one_of("logistic", "isotonic")("method", method)
    with needs_extra("calibration"):
        from sklearn.isotonic import IsotonicRegression
        from sklearn.linear_model import LogisticRegression

    scores, right, _ = outcomes(gallery, query, labels)
    if right.all() or not right.any():
        raise ValueError("Calibration needs both right and wrong answers among the queries.")
    if method == "isotonic":
        curve = IsotonicRegression().fit(scores, right.astype(float))
        parameters = np.stack([curve.X_thresholds_, curve.y_thresholds_])
    else:
        # In tenths of a standard deviation, the default penalty is slight whatever the distance.
        mean, spread = scores.mean(), scores.std() / 10 or 1.0
        line = LogisticRegression(tol=1e-8).fit(((scores - mean) / spread)[:, None], right)
        slope = line.coef_.item() / spread
        parameters = np.array([slope, np.asarray(line.intercept_).item() - slope * mean])
    return dataclasses.replace(gallery, calibration=Calibration(parameters, method))
