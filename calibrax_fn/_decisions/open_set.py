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
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Scalar
from calibrax_fn._decisions.gallery import Calibration, Gallery, check_fits
from calibrax_fn._decisions.prediction import predict
from calibrax_fn._decisions.sample_sizes import check_supports, keeps_rate
from calibrax_fn._evaluation.identities import (
    UNKNOWN,
    Name,
    Names,
    as_labels,
    codes_in,
    strangers_in,
)
from calibrax_fn._evaluation.own_rows import refuse_own_rows
from calibrax_fn._evaluation.scoring import Queries
from calibrax_fn._geometry.distances import keeps_lengths


class Outcomes(NamedTuple):
    """How each query fares before any threshold."""

    scores: Float[np.ndarray, "queries"]
    named: Bool[np.ndarray, "queries"]  # Its best match is no stranger, so it can be accepted.
    right: Bool[np.ndarray, "queries"]  # Its best class is its own.
    enrolled: Bool[np.ndarray, "queries"]  # Its class is in the gallery.


def held_out(gallery: Gallery, query: Queries, labels: Names) -> tuple[list[Name], np.ndarray]:
    """The queries' labels, and whether each is enrolled. The gallery's own rows are refused."""
    check_fits(gallery, "query", query)
    names = as_labels("labels", labels, len(query), known=gallery.class_names)
    items = np.asarray(gallery.labels)
    codes = [
        np.where(strangers_in(names), -2, codes_in(gallery.class_names, names, "labels")),
        np.where(strangers_in(gallery.class_names)[items], -2, items),
    ]
    refuse_own_rows(
        (query, gallery.embeddings),
        codes,
        by_direction=not keeps_lengths(gallery.distance),
        remedy="Use queries that are not in the gallery, as `data.split_open_set` sets aside.",
    )
    return names, codes[0] >= 0


def outcomes(gallery: Gallery, query: Queries, labels: Names) -> Outcomes:
    """Run labelled queries past the gallery."""
    names, enrolled = held_out(gallery, query, labels)
    if not enrolled.any():
        raise ValueError(
            f"No query has a label that the gallery knows, such as {gallery.class_names[0]!r}."
        )
    prediction = predict(gallery, query)
    right = enrolled & (prediction.best == np.array(names, object))
    return Outcomes(prediction.scores, prediction.best != UNKNOWN, right, enrolled)


def rates(seen: Outcomes, thresholds: Float[np.ndarray, "thresholds"]) -> dict[str, np.ndarray]:
    """The metrics at each threshold. A share of no queries is NaN."""
    right, known, unknown = _accepted(seen, thresholds)
    with np.errstate(invalid="ignore"):
        accuracy, far = right / seen.enrolled.sum(), unknown / (~seen.enrolled).sum()
        return {
            "known_accuracy": accuracy,
            "far": far,
            "frr": 1 - known / seen.enrolled.sum(),
            "precision": right / (known + unknown),
            "balanced_accuracy": (accuracy + 1 - far) / 2,
        }


def _accepted(seen: Outcomes, thresholds: np.ndarray) -> list[np.ndarray]:
    """How many right, known and unknown queries each threshold accepts."""
    kinds = seen.right, seen.enrolled, ~seen.enrolled
    ordered = [np.sort(seen.scores[kind & seen.named]) for kind in kinds]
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
    """The threshold that best meets `objective` on these queries, for `with_threshold`.

    A query labelled `"unknown"`, or with a label that the gallery lacks, counts as unknown. The
    gallery's own rows are refused. The threshold lies midway between the best scores on either side
    of it.

    Args:
        objective: `"balanced_accuracy"` maximises the mean of the accuracy on known queries and the
            share of unknown ones rejected. `"far"` accepts as much as it can while the share of
            new unknown queries accepted is at most `target` on average; `"precision"`, while the
            share of new accepted answers that are right is at least `target`.
        target: One that allows an error in 100 needs at least 99 unknown queries for `"far"`, and
            99 right answers for `"precision"`.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"])
    >>> query = jnp.array([[4.0, 0.0, 3.0], [0.0, 4.0, 3.0], [0.0, 0.0, 1.0]])
    >>> round(cfn.choose_threshold(gallery, query, ["cat", "dog", "ant"]), 3)
    0.4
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
    if objective == "balanced_accuracy":
        chosen = int(rates(seen, candidates)[objective].argmax())
    else:
        chosen = int(_meets(seen, candidates, objective, goal).argmax())
    below, above = candidates[max(chosen - 1, 0)], candidates[chosen]
    return float(max((below + above) / 2, np.nextafter(below, above)))


def _meets(seen: Outcomes, thresholds: np.ndarray, objective: str, target: float) -> np.ndarray:
    """Which thresholds keep the target for new queries. At least one does."""
    right, known, unknown = _accepted(seen, thresholds)
    if objective == "far":
        strangers = int((~seen.enrolled).sum())
        check_supports(f"a false-accept rate of {target:g}", target, strangers, "unknown queries")
        return keeps_rate(unknown, strangers, target)
    wanted, accepted = f"a precision of {target:g}", known + unknown
    check_supports(wanted, 1 - target, int(seen.right.sum()), "rightly named queries")
    met = keeps_rate(accepted - right, accepted, 1 - target)
    if not met.any():
        raise ValueError(
            f"No threshold gives {wanted} on new queries; the best that these support is "
            f"{(right / (accepted + 1)).max():.4g}. Lower `target`, or add queries."
        )
    return met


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
            One whose best match is a stranger scores lowest, as no threshold accepts it.
        `known`, `unknown`: how many queries have a label that the gallery has, and lacks.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"], threshold=0.5)
    >>> query = jnp.array([[4.0, 0.0, 3.0], [0.0, 4.0, 3.0], [0.0, 0.0, 1.0]])
    >>> cfn.open_set_metrics(gallery, query, ["cat", "cat", "ant"])["balanced_accuracy"]
    0.75
    """
    seen = outcomes(gallery, query, labels)
    scores = np.where(seen.named, seen.scores, -math.inf)
    known, unknown = scores[seen.enrolled], np.sort(scores[~seen.enrolled])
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
    >>> query = jnp.array([[4.0, 0.0, 3.0], [0.0, 4.0, 3.0], [0.0, 0.0, 1.0]])
    >>> gallery = cfn.calibrate(gallery, query, ["cat", "dog", "ant"], method="isotonic")
    >>> cfn.predict(gallery, jnp.eye(3)).probabilities.tolist()
    [1.0, 1.0, 0.0]
    """
    options.one_of("logistic", "isotonic")("method", method)
    with needs_extra("calibration"):
        from sklearn.isotonic import IsotonicRegression
        from sklearn.linear_model import LogisticRegression

    seen = outcomes(gallery, query, labels)
    scores, right = seen.scores[seen.named], seen.right[seen.named]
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
    return dataclasses.replace(
        gallery, calibration=Calibration(parameters, method), enrolled_since=0
    )
