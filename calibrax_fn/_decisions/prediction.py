"""Classifying new embeddings against a gallery."""

import collections
import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Shaped

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Scalar, Size
from calibrax_fn._decisions.gallery import (
    Calibration,
    Gallery,
    check_fits,
    check_method,
    with_threshold,
)
from calibrax_fn._evaluation.identities import UNKNOWN, Name, Names, as_labels, strangers_in
from calibrax_fn._evaluation.scoring import Queries
from calibrax_fn._evaluation.search import top_k
from calibrax_fn._geometry.distances import keeps_lengths
from calibrax_fn._geometry.vectors import normalize


class Prediction(NamedTuple):
    """The result of `predict`, with one entry per query.

    Attributes:
        labels: The name of the best class, or `"unknown"` if the query is rejected.
        scores: The score of the best class: that of its centroid, or else of its nearest item.
        known: Whether the query is accepted: its score reaches the threshold, and its best match is
            not a gallery item labelled `"unknown"`.
        best: The name of the best class, ignoring the threshold. It is `"unknown"` if the best
            match has that label.
        probabilities: The probability that `best` is correct, or `None` if the gallery is not
            calibrated. It is 0 where `best` is `"unknown"`.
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
    """Predict the class of each query, or reject it as unknown.

    `method`, `k` and `threshold` override the gallery's own for this call. A threshold and a
    calibration are valid only for the method that they were chosen with. So if the gallery has a
    threshold, another method needs its own `threshold`, and it never gives probabilities.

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

    # Each stranger is a class of its own, numbered after the known classes.
    labels, count = np.asarray(gallery.labels), len(gallery.class_names)
    is_stranger = strangers_in(gallery.class_names)[labels]
    scores, classes = _best_class(
        gallery, np.where(is_stranger, count + is_stranger.cumsum(), labels), query
    )
    scores, acceptable = scores.astype(np.float64), classes < count
    best = np.array([*gallery.class_names, UNKNOWN], object)[np.minimum(classes, count)]
    known = acceptable & (scores >= float(gallery.threshold))
    probabilities = gallery.calibration and acceptable * _probabilities(gallery.calibration, scores)
    return Prediction(np.where(known, best, UNKNOWN), scores, known, best, probabilities)


@typechecked
def confused_pairs(
    prediction: Prediction, labels: Names, *, top: Size = 10
) -> list[tuple[Name, Name, int]]:
    """List the most frequent confusions among the predictions that were accepted but wrong.

    Returns:
        Up to `top` tuples of `(true class, predicted class, count)`, most frequent first.

    >>> gallery = cfn.build_gallery(jnp.eye(2), ["cat", "dog"])
    >>> cfn.confused_pairs(cfn.predict(gallery, jnp.eye(2)), ["cat", "cat"])
    [('cat', 'dog', 1)]
    """
    answered = dict.fromkeys(prediction.best.tolist())
    names = as_labels("labels", labels, len(prediction.best), known=answered)
    answers = zip(names, prediction.best, prediction.known, strict=True)
    wrong = [(a, b) for a, b, known in answers if known and a != b]
    counts = collections.Counter(sorted(wrong, key=lambda pair: (pair[0] == UNKNOWN, pair)))
    return [(*pair, count) for pair, count in counts.most_common(options.size("top", top))]


def _best_class(
    gallery: Gallery, labels: np.ndarray, query: Queries
) -> tuple[np.ndarray, np.ndarray]:
    items, voters = gallery.embeddings, gallery.k if gallery.method == "vote" else 1
    if gallery.method == "centroid":
        items, labels = _centroids(gallery, labels)
    scores, found = jax.device_get(top_k(query, items, voters, distance=gallery.distance))
    classes = labels[found]
    distances = (gallery.distance == "cosine") - scores.astype(np.float64)
    weights = 1 / np.maximum(distances, np.finfo(np.float32).tiny)
    votes = [weights.sum(1, where=classes == column[:, None]) for column in classes.T]
    # Items of one class have equal totals, so `argmax` picks the winning class's nearest item.
    winner = np.arange(len(query)), np.argmax(votes, 0)
    return scores[winner], classes[winner]


def _centroids(gallery: Gallery, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean embedding of each class, and the class of each mean."""
    unnormalised = keeps_lengths(gallery.distance)
    points = np.asarray(gallery.embeddings if unnormalised else normalize(gallery.embeddings))
    order, (classes, sizes) = np.argsort(labels, stable=True), np.unique(labels, return_counts=True)
    sums = np.add.reduceat(points[order], np.cumsum(sizes) - sizes, dtype=np.float64)
    return (sums / sizes[:, None]).astype(points.dtype), classes


def _probabilities(calibration: Calibration, scores: np.ndarray) -> np.ndarray:
    a, b = np.asarray(calibration.parameters, np.float64)
    if calibration.method == "isotonic":
        return np.interp(scores, a, b)
    return np.exp(-np.logaddexp(0, -(a * scores + b)))
