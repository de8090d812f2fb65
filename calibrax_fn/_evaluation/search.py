"""Exact nearest neighbours, a block of queries at a time."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PyTree

from calibrax_fn._blocked.blocks import ScoreMatrix, map_blocks
from calibrax_fn._contract import options
from calibrax_fn._contract.placement import on_any_mesh
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Distance, Size
from calibrax_fn._evaluation.scoring import (
    Items,
    Queries,
    as_points,
    check_sides,
    scores_between,
)

Neighbours = tuple[Float[Array, "queries k"], Integer[Array, "queries k"]]

# The gallery is padded to a multiple of this, so that every tile size of `tiled_top_k` divides it.
_WIDEST_TILE = 128


@typechecked
def top_k(
    query: Queries, gallery: Items | None = None, k: Size = 10, *, distance: Distance = "cosine"
) -> Neighbours:
    """Find each query's `k` nearest neighbours in the gallery, exactly.

    Ties go to the lowest index. NaN or infinity in an embedding raises `ValueError`. Under `jit`,
    where nothing can raise, every score that it could affect is NaN instead.

    Args:
        query: The query embeddings.
        gallery: The embeddings to search. If omitted, each query is searched against all the other
            queries.
        k: The number of neighbours. If there are fewer candidates, all of them are returned.
        distance: Any distance that `pairwise_distances` accepts.

    Returns:
        The pair `(scores, indices)`, each of shape `(queries, k)`, nearest first. A score is the
            cosine similarity or, for the other distances, minus the distance.

    >>> emb = jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 0.1]])
    >>> cfn.top_k(emb, k=1)[1].tolist()
    [[2], [2], [0]]
    """
    check_sides(query, gallery, distance)
    candidates = max(len(query) - 1, 0) if gallery is None else len(gallery)
    return _top_k(query, gallery, min(options.size("k", k), candidates), distance)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _top_k(query: Queries, gallery: Items | None, k: int, distance: str) -> Neighbours:
    def read(rows: PyTree, items: Array) -> Array:
        queries, index = rows
        columns = jnp.arange(len(items))[None, :]
        valid = columns < len(query if gallery is None else gallery)
        if gallery is None:
            valid &= columns != index[:, None]
        return scores_between(queries, items, valid, distance)

    def search(sides: PyTree) -> Neighbours:
        queries, items = as_points(*sides, distance)
        if k == 0 or len(queries) == 0:
            return jnp.zeros((len(queries), k), queries.dtype), jnp.zeros(
                (len(queries), k), "int32"
            )
        rows, shape = (queries, jnp.arange(len(queries))), (len(queries), len(items))
        matrix = ScoreMatrix(
            read, shape, rows, jnp.pad(items, ((0, -len(items) % _WIDEST_TILE), (0, 0)))
        )
        scores, indices = map_blocks(lambda block, _: tiled_top_k(block, k), matrix, None)
        finite = jnp.isfinite(queries).all(1, keepdims=True) & jnp.isfinite(items).all()
        return scores * options.nan_unless(finite, scores.dtype), jnp.minimum(
            indices, len(items) - 1
        )

    return on_any_mesh(search, (query, gallery))


def tiled_top_k(scores: Float[Array, "rows columns"], k: int) -> Neighbours:
    """`lax.top_k` in two levels: the top `k` lie in the `k` tiles with the highest maxima."""
    height, width = scores.shape
    tile = math.gcd(width, _WIDEST_TILE, 1 << math.isqrt(width // k).bit_length())
    if tile < 8:
        return jax.lax.top_k(scores, k)
    tiles = scores.reshape(height, -1, tile)
    # Sorted back into the gallery's order, so that ties still go to the lowest index.
    chosen = jnp.sort(jax.lax.top_k(tiles.max(2), k)[1], 1)
    candidates = jax.vmap(lambda row, which: row[which])(tiles, chosen)
    best, at = jax.lax.top_k(candidates.reshape(height, -1), k)
    return best, jnp.take_along_axis(chosen, at // tile, 1) * tile + at % tile
