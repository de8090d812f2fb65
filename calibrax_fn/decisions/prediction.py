"""Deciding on new embeddings."""

import collections
import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Shaped

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Scalar, Size, typechecked
from calibrax_fn.decisions.gallery import (
    Calibration,
    Gallery,
    check_fits,
    check_method,
    with_threshold,
)
from calibrax_fn.evaluation.identities import Name, Names, as_names, check_same_kind
from calibrax_fn.evaluation.scoring import Queries
from calibrax_fn.evaluation.search import top_k
from calibrax_fn.geometry.distances import keeps_lengths
from calibrax_fn.geometry.vectors import normalize

UNKNOWN = "unknown"


class Prediction(NamedTuple):
    """One entry per query.

    Attributes:
        labels: The best class's name, or `"unknown"` if its score is below the threshold.
        scores: The best class's score: that of its centroid, or else of its nearest item.
        known: Whether the score reaches the threshold.
        best: The best class's name, whatever its score.
        probabilities: That the best class is right, if the gallery is calibrated.
    """

    labels: Shaped[np.ndarray, "queries"]
    scores: Float[np.ndarray, "queries"]
    known: Bool[np.ndarray, "queries"]
    best: Shaped[np.ndarray, "queries"]
    probabilities: Float[np.ndarray, "queries"] | None


@typechecked
def predict(
    gallery: Gallery,
    query: Queries,
    *,
    method: str | None = None,
    k: Size | None = None,
    threshold: Scalar | None = None,
) -> Prediction:
    """Name the class of each query, or say that it is unknown.

    `method`, `k` and `threshold` replace the gallery's own for this call. A threshold and a
    calibration hold only for the method they were chosen with, so another method needs its own
    `threshold`, and gives no probabilities.

    >>> gallery = cfn.build_gallery(jnp.eye(3)[:2], ["cat", "dog"], threshold=0.5)
    >>> cfn.predict(gallery, jnp.eye(3)).labels.tolist()
    ['cat', 'dog', 'unknown']
    """
    check_fits(gallery, "query", query)
    rule = check_method("method", method or gallery.method), options.size("k", k) or gallery.k
    if rule[0] != gallery.method or (rule[0] == "vote" and rule[1] != gallery.k):
        if threshold is None and gallery.threshold > -math.inf:
            raise ValueError(
                f"The gallery's threshold is for method={gallery.method!r}, k={gallery.k}: pass a "
                "`threshold` along with another `method` or `k`."
            )
        gallery = dataclasses.replace(gallery, method=rule[0], k=rule[1], calibration=None)
    gallery = gallery if threshold is None else with_threshold(gallery, threshold)

    scores, classes = _best_class(gallery, query)
    scores = scores.astype(np.float64)
    best = np.array(gallery.class_names, object)[classes]
    known = scores >= float(gallery.threshold)
    probabilities = gallery.calibration and _probabilities(gallery.calibration, scores)
    return Prediction(np.where(known, best, UNKNOWN), scores, known, best, probabilities)


@typechecked
def confused_pairs(
    prediction: Prediction, labels: Names, *, top: Size = 10
) -> list[tuple[Name, Name, int]]:
    """The commonest `(true class, predicted class, count)` among the accepted, wrong answers.

    >>> gallery = cfn.build_gallery(jnp.eye(2), ["cat", "dog"])
    >>> cfn.confused_pairs(cfn.predict(gallery, jnp.eye(2)), ["cat", "cat"])
    [('cat', 'dog', 1)]
    """
    names = as_names("labels", labels, len(prediction.best))
    check_same_kind(prediction.best[:1].tolist(), names, "labels")
    answers = zip(names, prediction.best, prediction.known, strict=True)
    counts = collections.Counter(sorted((a, b) for a, b, known in answers if known and a != b))
    return [(*pair, count) for pair, count in counts.most_common(options.size("top", top))]


def _best_class(gallery: Gallery, query: Queries) -> tuple[np.ndarray, np.ndarray]:
    labels = np.asarray(gallery.labels)
    items, voters = gallery.embeddings, gallery.k if gallery.method == "vote" else 1
    if gallery.method == "centroid":
        items, labels = _centroids(gallery), np.arange(len(gallery.class_names))
    scores, found = jax.device_get(top_k(query, items, voters, distance=gallery.distance))
    classes = labels[found]
    distances = (gallery.distance == "cosine") - scores.astype(np.float64)
    weights = 1 / np.maximum(distances, np.finfo(np.float32).tiny)
    votes = [weights.sum(1, where=classes == column[:, None]) for column in classes.T]
    # The first of equal votes is the winning class's nearest item.
    winner = np.arange(len(query)), np.argmax(votes, 0)
    return scores[winner], classes[winner]


def _centroids(gallery: Gallery) -> Float[np.ndarray, "classes dim"]:
    raw = keeps_lengths(gallery.distance)
    points = np.asarray(gallery.embeddings if raw else normalize(gallery.embeddings))
    order, sizes = np.argsort(gallery.labels, stable=True), np.bincount(gallery.labels)
    sums = np.add.reduceat(points[np.asarray(order)], np.cumsum(sizes) - sizes, dtype=np.float64)
    return (sums / sizes[:, None]).astype(points.dtype)


def _probabilities(calibration: Calibration, scores: np.ndarray) -> np.ndarray:
    a, b = np.asarray(calibration.parameters, np.float64)
    if calibration.method == "isotonic":
        return np.interp(scores, a, b)
    return np.exp(-np.logaddexp(0, -(a * scores + b)))
