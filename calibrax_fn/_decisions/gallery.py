"""The gallery: embeddings of the known classes, and the rule that classifies a new embedding."""

import dataclasses
import math
import warnings

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray, Distance, Scalar, Size
from calibrax_fn._evaluation.identities import (
    UNKNOWN,
    Name,
    Names,
    as_labels,
    as_names,
    classes_in,
    codes_in,
    is_unknown,
)
from calibrax_fn._evaluation.scoring import Items, check_embeddings
from calibrax_fn._geometry.vectors import working_dtype

check_method = options.one_of("nearest", "vote", "centroid")


class Calibration(eqx.Module):
    """A map from a score to the probability that the best class is right.

    `parameters` is `(slope, intercept)` for `"logistic"`, and the rows `(scores, probabilities)`
    of a piecewise linear curve for `"isotonic"`.
    """

    parameters: Float[AnyArray, "2 ..."]
    method: str = eqx.field(static=True)


class Gallery(eqx.Module):
    """Labelled embeddings, and the decision rule that `predict` applies to them.

    Attributes:
        embeddings: The enrolled embeddings, as they were given.
        labels: For each embedding, the index of its class in `class_names`.
        threshold: A query whose best score is below this is unknown. `-inf` accepts every score.
        calibration: The map from scores to probabilities that `calibrate` fitted, or `None`.
        class_names: Strings or integers, in the order of enrolment. Each embedding under the name
            `"unknown"` is treated as a class of its own.
        distance, method, k: As given to `build_gallery`.
        enrolled_since: How many items were added after the threshold or calibration was set.
    """

    embeddings: Float[Array, "items dim"]
    labels: Integer[Array, "items"]
    threshold: float
    calibration: Calibration | None
    class_names: tuple[Name, ...] = eqx.field(static=True)
    distance: Distance = eqx.field(static=True)
    method: str = eqx.field(static=True)
    k: int = eqx.field(static=True)
    enrolled_since: int = eqx.field(static=True, default=0)


@typechecked
def build_gallery(
    emb: Items,
    labels: Names,
    *,
    class_names: Names | None = None,
    threshold: Scalar = -math.inf,
    distance: Distance = "cosine",
    method: str = "nearest",
    k: Size = 5,
) -> Gallery:
    """Build a gallery from the embeddings of labelled examples.

    Args:
        emb: The embeddings.
        labels: Strings or integers. An example labelled `"unknown"` stays in the gallery, and a
            query that matches it best is predicted to be unknown too.
        class_names: If given, `labels` are indices into this list, and predictions use these names.
        threshold: The lowest score that is accepted; see `choose_threshold`. By default every score
            is accepted.
        distance: Scores are the cosine similarity or, for the other distances, minus the distance.
        method: How a query is classified: by its `"nearest"` item, by a `"vote"` of its `k` nearest
            items weighted by inverse distance, or by the nearest class `"centroid"`.
        k: The number of neighbours that vote.

    >>> cfn.build_gallery(jnp.eye(3), ["cat", "dog", "cat"]).class_names
    ('cat', 'dog')
    """
    if len(emb) == 0:
        raise ValueError("A gallery needs at least one example, but `emb` has no rows.")
    if class_names is not None:
        labels = _names_at(
            as_names("labels", labels, len(emb)), as_names("class_names", class_names)
        )
    empty = Gallery(
        embeddings=jnp.zeros((0, emb.shape[1]), working_dtype(emb)),
        labels=jnp.zeros(0, jnp.int32),
        threshold=-math.inf,
        calibration=None,
        class_names=(),
        distance=options.CHECKS["distance"]("distance", distance),
        method=check_method("method", method),
        k=options.size("k", k),
    )
    return with_threshold(enrol(empty, emb, labels), threshold)


@typechecked
def enrol(gallery: Gallery, emb: Items, labels: Names) -> Gallery:
    """Return a copy of the gallery with more examples, of existing or new classes.

    The threshold and calibration are kept. Unknown queries get higher best scores from a larger
    gallery, so this warns once the gallery has more than doubled since either was set.

    >>> gallery = cfn.build_gallery(jnp.eye(2), ["cat", "dog"])
    >>> cfn.enrol(gallery, jnp.ones((1, 2)), ["ant"]).class_names
    ('cat', 'dog', 'ant')
    """
    check_fits(gallery, "emb", emb)
    names = as_labels("labels", labels, len(emb), known=gallery.class_names)
    old = set(gallery.class_names)
    new = [name for name in classes_in(names) + [UNKNOWN] * (UNKNOWN in names) if name not in old]
    class_names = (*gallery.class_names, *new)
    if UNKNOWN in class_names and not all(isinstance(name, str) for name in class_names):
        raise TypeError(
            f'A gallery with "{UNKNOWN}" rows needs strings as labels, but the others are '
            "integers. Convert them with `str`, or leave the strangers out."
        )
    existing = gallery.embeddings
    return dataclasses.replace(
        gallery,
        embeddings=jnp.concatenate([existing, np.asarray(emb, existing.dtype)]),
        labels=jnp.concatenate([gallery.labels, codes_in(class_names, names, "labels")]),
        class_names=class_names,
        enrolled_since=_enrolled_since(gallery, len(emb)),
    )


@typechecked
def with_threshold(gallery: Gallery, threshold: Scalar) -> Gallery:
    """Return a copy of the gallery with a new threshold.

    >>> cfn.with_threshold(cfn.build_gallery(jnp.eye(2), [0, 1]), 0.5).threshold
    0.5
    """
    value = options.number("a number", lambda x: x == x)("threshold", threshold)
    return dataclasses.replace(gallery, threshold=value, enrolled_since=0)


def check_fits(gallery: Gallery, argument: str, emb: AnyArray) -> None:
    """Raise if embeddings are not finite, or their dimension is not the gallery's."""
    width = gallery.embeddings.shape[1]
    if emb.shape[1] != width:
        raise ValueError(
            f"`{argument}` has {emb.shape[1]} dimensions, but the gallery has {width}."
        )
    check_embeddings(argument, emb)


def _enrolled_since(gallery: Gallery, added: int) -> int:
    """The new `enrolled_since`. Warns if the gallery has outgrown its threshold or calibration."""
    if gallery.calibration is None and math.isinf(gallery.threshold):
        return 0
    before = len(gallery.labels) - gallery.enrolled_since
    if gallery.enrolled_since + added > before:
        warnings.warn(
            f"The gallery has more than doubled since its threshold or calibration was set, at "
            f"{before} items, so more strangers will now pass. Set them again on held-out queries, "
            "with `choose_threshold` and `with_threshold`, and `calibrate`.",
            stacklevel=2,
        )
    return gallery.enrolled_since + added


def _names_at(indices: list[Name], class_names: list[Name]) -> list[Name]:
    named = [name for name in class_names if not is_unknown(name)]
    if len(set(named)) < len(named):
        raise ValueError("`class_names` holds a name twice, which would merge two classes.")
    by_index: dict[Name, Name] = dict(enumerate(class_names))
    for index in indices:
        if index not in by_index:
            raise ValueError(
                f"Label {index!r} is no index into {len(class_names)} `class_names`. If it is a "
                "stranger's from `encode_labels`, pass the names from `decode_labels` instead."
            )
    return [by_index[index] for index in indices]
