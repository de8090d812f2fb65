"""The ranks of each query's best matches, computed without storing the whole score matrix.

The rank of the `i`-th best match is `i` plus the number of negatives that score at least as high,
so negatives rank first among ties. If only a few matches per query are needed, those negatives are
counted on the device. Otherwise each row of scores is sorted by NumPy, whose sort is far faster
than XLA's on a CPU.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from calibrax_fn._backend.threads import in_threads
from calibrax_fn._evaluation.comparison import Comparison, Side
from calibrax_fn._evaluation.scoring import scores_between
from calibrax_fn._evaluation.search import tiled_top_k
from calibrax_fn._evaluation.tiles import TILE_MULTIPLE, Tiles, cut_into_tiles, tile_scores

Ranks: TypeAlias = Float[np.ndarray, "rows depth"]
PerRow: TypeAlias = Integer[np.ndarray, "rows"]

# For up to this many matches per query, counting is faster than sorting.
_MOST_COUNTED = TILE_MULTIPLE
_SCORES_PER_CALL = 2**22
_SLABS = 8


def map_ranks(
    summarise: Callable[[Ranks, PerRow], Any], comparison: Comparison, depth: int
) -> Iterator[tuple[PerRow, Any]]:
    """Yield `(query indices, summarise(ranks, matches))` for each batch of queries.

    `ranks` holds the ranks of each query's `depth` best matches, padded with infinity if it has
    fewer. `matches` is its number of matches. Queries with no match are skipped.
    """

    def finish(
        rows: PerRow, negatives_ahead: Integer[np.ndarray, "rows depth"]
    ) -> tuple[PerRow, Any]:
        matches, place = comparison.matches[rows], np.arange(1, negatives_ahead.shape[1] + 1)
        ranks = np.where(place <= matches[:, None], place + negatives_ahead, np.inf)
        return comparison.order[rows], summarise(ranks, matches)

    return (_by_counting if depth <= _MOST_COUNTED else _by_sorting)(finish, comparison, depth)


def _by_counting(finish: Callable[..., Any], comparison: Comparison, depth: int) -> Iterator[Any]:
    queries, items, has_positives = cut_into_tiles(comparison)
    sides, (count, size) = (queries, items, comparison.distance), queries.not_padding.shape
    first = has_positives.argmax(1)
    best = _best_matches(*sides, depth, first, first + has_positives.sum(1))

    def count_row(i: int) -> np.ndarray:
        return np.asarray(_count_row(*sides, comparison.pairing.symmetric, best, i))

    negatives_ahead = np.zeros(best.shape, np.int32)
    for i, counts in enumerate(in_threads(count_row, range(count))):
        # If symmetric, earlier rows have already added the counts from left of the diagonal.
        negatives_ahead[slice(None) if comparison.pairing.symmetric else i] += counts
        rows = np.flatnonzero(comparison.matches[i * size : (i + 1) * size])
        if rows.size:
            yield finish(i * size + rows, negatives_ahead[i].T[rows])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _best_matches(
    queries: Tiles, items: Tiles, distance: str, depth: int, first: Array, end: Array
) -> Float[Array, "tiles depth rows"]:
    """Each query's `depth` highest positive scores, from the tiles `first[i]` up to `end[i]`."""

    def of_row(i: Array) -> Array:
        def merge(j: Array, best: Array) -> Array:
            new = tiled_top_k(tile_scores(queries, items, i, j, distance, positive=True), depth)[0]
            return jax.lax.top_k(jnp.concatenate([best, new], 1), depth)[0]

        initial = jnp.full(
            (queries.not_padding.shape[1], depth), -jnp.inf, queries.side.points.dtype
        )
        return jax.lax.fori_loop(first[i], end[i], merge, initial).T

    return jax.lax.map(of_row, jnp.arange(len(first)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _count_row(
    queries: Tiles, items: Tiles, distance: str, symmetric: bool, best: Array, i: Array
) -> Integer[Array, "*tiles depth rows"]:
    """For row `i` of the tiles, count the negatives that score at least each `best` score.

    If `symmetric`, only the tiles from the diagonal onwards are computed, and each one also adds to
    the counts of the queries in its columns.
    """

    def count(scores: Array, bounds: Array, axis: int) -> Array:
        # Adding slabs is elementwise, so it fuses with the comparison, which a reduction does not.
        bounds = jnp.expand_dims(bounds, axis + 1)
        slabs = (
            (slab[None] >= bounds).astype("float32") for slab in jnp.split(scores, _SLABS, axis)
        )
        return functools.reduce(jnp.add, slabs).sum(axis + 1).astype(jnp.int32)

    def add(j: Array, negatives_ahead: Array) -> Array:
        scores = tile_scores(queries, items, i, j, distance, positive=False)
        own = count(scores, best[i], 1)
        if not symmetric:
            return negatives_ahead + own
        return (
            negatives_ahead.at[i].add(own).at[j].add(jnp.where(j > i, count(scores, best[j], 0), 0))
        )

    zeros = jnp.zeros(best.shape if symmetric else best.shape[1:], jnp.int32)
    return jax.lax.fori_loop(i if symmetric else 0, len(items.not_padding), add, zeros)


def _by_sorting(finish: Callable[..., Any], comparison: Comparison, depth: int) -> Iterator[Any]:
    scored = np.flatnonzero(comparison.matches)
    height = min(len(scored), max(64, _SCORES_PER_CALL // len(comparison.items.labels)))
    queries, items = jax.device_get(comparison.queries), jax.device_put(comparison.items)

    def rank(rows: PerRow) -> Any:
        batch = Side(*(x[np.resize(rows, height)] for x in queries))
        scores = np.asarray(_row_scores(batch, items, comparison.distance))[: len(rows)]
        negatives_ahead = np.zeros((len(rows), min(depth, comparison.matches[rows].max())), int)
        for row, row_scores, out in zip(rows, scores, negatives_ahead, strict=True):
            first = comparison.first_column[row]
            end = first + comparison.class_size[row]
            best = np.sort(row_scores[first:end])[-len(out) :]
            negatives = np.concatenate([row_scores[:first], row_scores[end:]])
            negatives.sort()
            out[: len(best)] = len(negatives) - negatives.searchsorted(best)[::-1]
        return finish(rows, negatives_ahead)

    return in_threads(rank, np.split(scored, range(height, len(scored), height)))


@functools.partial(jax.jit, static_argnums=2)
def _row_scores(queries: Side, items: Side, distance: str) -> Float[Array, "rows items"]:
    left_out = queries.labels[:, None] == items.labels[None, :]
    left_out &= queries.groups[:, None] == items.groups[None, :]
    return scores_between(queries.points, items.points, ~left_out, distance)
