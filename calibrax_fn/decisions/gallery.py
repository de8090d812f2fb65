"""The known examples, with everything needed to decide on a new one."""

import dataclasses
import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from calibrax_fn._contract import options
from calibrax_fn._contract.types import AnyArray, Scalar, Size, typechecked
from calibrax_fn.evaluation.identities import Name, Names, as_names, check_same_kind, codes_in
from calibrax_fn.evaluation.scoring import Items, check_embeddings
from calibrax_fn.geometry.vectors import working_dtype

check_method = options.one_of("nearest", "vote", "centroid")
check_threshold = options.number("a number", lambda x: x == x)


class Calibration(eqx.Module):
    """A map from a score to the probability that the best class is right.

    `parameters` is `(slope, intercept)` for `"logistic"`, and the rows `(scores, probabilities)`
    of a piecewise linear curve for `"isotonic"`.
    """

    parameters: Float[AnyArray, "2 ..."]
    method: str = eqx.field(static=True)


class Gallery(eqx.Module):
    """Labelled embeddings, and the rule that `predict` applies to them.

    Attributes:
        embeddings: As they were given.
        labels: For each, its place in `class_names`.
        threshold: A best score below it means unknown. `-inf` accepts every query.
        calibration: Set by `calibrate`.
        class_names: Strings or integers, in the order of their enrolment.
        distance, method, k: As given to `build_gallery`.
    """

    embeddings: Float[Array, "items dim"]
    labels: Integer[Array, "items"]
    threshold: float
    calibration: Calibration | None
    class_names: tuple[Name, ...] = eqx.field(static=True)
    distance: str = eqx.field(static=True)
    method: str = eqx.field(static=True)
    k: int = eqx.field(static=True)


@typechecked
def build_gallery(
    emb: Items,
    labels: Names,
    *,
    class_names: Names | None = None,
    threshold: Scalar = -math.inf,
    distance: str = "cosine",
    method: str = "nearest",
    k: Size = 5,
) -> Gallery:
    """A gallery of known examples.

    Args:
        emb: Their embeddings.
        labels: Strings or integers.
        class_names: If given, `labels` are indices into it, and the gallery answers in these names.
        threshold: See `choose_threshold`. By default no query is unknown.
        distance: Scores are the cosine similarity or, for the other distances, minus the distance.
        method: A query gets the class of its `"nearest"` item, of a `"vote"` among its `k` nearest
            weighted by inverse distance, or of the nearest class `"centroid"`.
        k: The number of voters.

    >>> cfn.build_gallery(jnp.eye(3), ["cat", "dog", "cat"]).class_names
    ('cat', 'dog')
    """
    if len(emb) == 0:
        raise ValueError("A gallery needs at least one example, but `emb` has no rows.")
    if class_names is not None:
        labels = _named(as_names("labels", labels, len(emb)), as_names("class_names", class_names))
    empty = Gallery(
        embeddings=jnp.zeros((0, emb.shape[1]), working_dtype(emb)),
        labels=jnp.zeros(0, jnp.int32),
        threshold=check_threshold("threshold", threshold),
        calibration=None,
        class_names=(),
        distance=options.CHECKS["distance"]("distance", distance),
        method=check_method("method", method),
        k=options.size("k", k),
    )
    return enrol(empty, emb, labels)


@typechecked
def enrol(gallery: Gallery, emb: Items, labels: Names) -> Gallery:
    """The gallery with more examples, of classes old or new.

    The threshold and calibration stay. A much larger gallery gives unknown queries higher best
    scores, so choose them again after adding many classes.

    >>> gallery = cfn.build_gallery(jnp.eye(2), ["cat", "dog"])
    >>> cfn.enrol(gallery, jnp.ones((1, 2)), ["ant"]).class_names
    ('cat', 'dog', 'ant')
    """
    check_fits(gallery, "emb", emb)
    names = as_names("labels", labels, len(emb))
    check_same_kind(gallery.class_names, names, "labels")
    class_names = (*gallery.class_names, *sorted(set(names).difference(gallery.class_names)))
    held = gallery.embeddings
    return dataclasses.replace(
        gallery,
        embeddings=jnp.concatenate([held, np.asarray(emb, held.dtype)]),
        labels=jnp.concatenate([gallery.labels, codes_in(class_names, names, "labels")]),
        class_names=class_names,
    )


@typechecked
def with_threshold(gallery: Gallery, threshold: Scalar) -> Gallery:
    """The gallery with another threshold.

    >>> cfn.with_threshold(cfn.build_gallery(jnp.eye(2), [0, 1]), 0.5).threshold
    0.5
    """
    return dataclasses.replace(gallery, threshold=check_threshold("threshold", threshold))


def check_fits(gallery: Gallery, argument: str, emb: AnyArray) -> None:
    """Refuse embeddings that are not finite, or come from a model of another width."""
    width = gallery.embeddings.shape[1]
    if emb.shape[1] != width:
        raise ValueError(
            f"`{argument}` has {emb.shape[1]} dimensions, but the gallery has {width}."
        )
    check_embeddings(argument, emb)


def _named(indices: list[Name], class_names: list[Name]) -> list[Name]:
    if len(set(class_names)) < len(class_names):
        raise ValueError("`class_names` holds a name twice, which would merge two classes.")
    by_index: dict[Name, Name] = dict(enumerate(class_names))
    for index in indices:
        if index not in by_index:
            raise ValueError(f"Label {index!r} is no index into {len(class_names)} `class_names`.")
    return [by_index[index] for index in indices]
