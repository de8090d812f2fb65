"""Scores between queries and a gallery. Higher is closer: the cosine, or minus the distance."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from calibrax_fn._contract.options import CHECKS, is_traced
from calibrax_fn._contract.types import AnyArray
from calibrax_fn._geometry.distances import SIMILARITY, from_products, to_points
from calibrax_fn._geometry.products import inner_products

Queries = Real[AnyArray, "queries dim"]
Items = Real[AnyArray, "items dim"]

_ORTHOGONAL_DISTANCE = {"l2": 2**0.5, "l2_squared": 2.0}


class Points(NamedTuple):
    """The queries and the gallery, prepared for `scores_between`."""

    queries: Float[Array, "queries dim"]
    items: Float[Array, "items dim"]


def check_embeddings(name: str, emb: Real[AnyArray, "rows dim"]) -> None:
    """Raise if embeddings hold NaN or infinity once cast to JAX's dtype. Tracers always pass."""
    if is_traced(emb):
        return
    with np.errstate(over="ignore"):
        converted = np.asarray(emb, jax.dtypes.canonicalize_dtype(emb.dtype))
    bad = np.flatnonzero(~np.isfinite(converted).all(1))
    if bad.size:
        raise ValueError(
            f"`{name}` holds NaN or infinity in {bad.size} of its rows, first in row {bad[0]}."
        )


def check_sides(query: Queries, gallery: Items | None, distance: str) -> None:
    """Raise on an unknown distance, or on embeddings that are not finite."""
    CHECKS["distance"]("distance", distance)
    check_embeddings("query", query)
    if gallery is not None:
        check_embeddings("gallery", gallery)


@functools.partial(jax.jit, static_argnums=2)
def as_points(query: Queries, gallery: Items | None, distance: str) -> Points:
    """Normalise or centre, as `distance` needs. With no gallery, the queries are both sides."""
    points = to_points(distance, *(jnp.asarray(x) for x in (query, gallery) if x is not None))
    return Points(points[0], points[-1])


def scores_between(
    queries: Float[Array, "rows dim"],
    items: Float[Array, "columns dim"],
    valid: Bool[Array, "#rows #columns"],
    distance: str,
) -> Float[Array, "rows columns"]:
    """The scores of some queries against some items, with `-inf` where they are not `valid`."""
    measure = SIMILARITY if distance == "cosine" else distance
    products = inner_products(queries, items, "highest")
    values = from_products(measure, products, queries, items, valid)
    if distance in _ORTHOGONAL_DISTANCE:
        # A zero vector has no direction, so it is treated as orthogonal to every other vector.
        values = jnp.where(products == 0, _ORTHOGONAL_DISTANCE[distance], values)
    return jnp.where(valid, values if measure == SIMILARITY else -values, -jnp.inf)
