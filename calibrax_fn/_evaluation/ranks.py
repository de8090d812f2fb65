"""The ranks of each query's best matches, without the whole score matrix.

The `i`-th best match has rank `i` plus the number of negatives that score at least as high, which
puts negatives first among ties. For a few matches per query those negatives are counted on the
device. For many, each row goes to NumPy, whose sort is far faster than XLA's on a CPU.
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
from calibrax_fn._evaluation.search import highest
from calibrax_fn._evaluation.tiles import GRAIN, Tiles, cut_into_tiles, tile_scores

Ranks: TypeAlias = Float[np.ndarray, "rows depth"]
PerRow: TypeAlias = Integer[np.ndarray, "rows"]

# Up to this many counts cost less than a sort.
_MOST_COUNTED = GRAIN
_SCORES_PER_CALL = 2**22
_SLABS = 8


def map_ranks(
    summarise: Callable[[Ranks, PerRow], Any], comparison: Comparison, depth: int
) -> Iterator[tuple[PerRow, Any]]:
    """For one batch of queries after another, their indices and `summarise(ranks, matches)`.

    `ranks` holds the ranks of a query's `depth` best matches, and is infinite where it has no more.
    Queries with no match are passed over.
    """

    def finish(rows: PerRow, ahead: Integer[np.ndarray, "rows depth"]) -> tuple[PerRow, Any]:
        matches, place = comparison.matches[rows], np.arange(1, ahead.shape[1] + 1)
        ranks = np.where(place <= matches[:, None], place + ahead, np.inf)
        return comparison.order[rows], summarise(ranks, matches)

    return (_by_counting if depth <= _MOST_COUNTED else _by_sorting)(finish, comparison, depth)


def _by_counting(finish: Callable[..., Any], comparison: Comparison, depth: int) -> Iterator[Any]:
    queries, items, mixed = cut_into_tiles(comparison)
    sides, (count, size) = (queries, items, comparison.distance), queries.real.shape
    first = mixed.argmax(1)
    best = _best_matches(*sides, depth, first, first + mixed.sum(1))

    def count_row(i: int) -> np.ndarray:
        return np.asarray(_count_row(*sides, comparison.pairing.symmetric, best, i))

    ahead = np.zeros(best.shape, np.int32)
    for i, counts in enumerate(in_threads(count_row, range(count))):
        # Earlier rows of tiles have added their mirror images, so this row is then complete.
        ahead[slice(None) if comparison.pairing.symmetric else i] += counts
        rows = np.flatnonzero(comparison.matches[i * size : (i + 1) * size])
        if rows.size:
            yield finish(i * size + rows, ahead[i].T[rows])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _best_matches(
    queries: Tiles, items: Tiles, distance: str, depth: int, first: Array, end: Array
) -> Float[Array, "tiles depth rows"]:
    """Each query's `depth` highest positive scores, from the tiles `first[i]` up to `end[i]`."""

    def of_row(i: Array) -> Array:
        def merge(j: Array, best: Array) -> Array:
            new = highest(tile_scores(queries, items, i, j, distance, positive=True), depth)[0]
            return jax.lax.top_k(jnp.concatenate([best, new], 1), depth)[0]

        none = jnp.full((queries.real.shape[1], depth), -jnp.inf, queries.side.points.dtype)
        return jax.lax.fori_loop(first[i], end[i], merge, none).T

    return jax.lax.map(of_row, jnp.arange(len(first)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _count_row(
    queries: Tiles, items: Tiles, distance: str, symmetric: bool, best: Array, i: Array
) -> Integer[Array, "*tiles depth rows"]:
    """How many negatives in row `i` of the tiles reach each of the `best` scores.

    If `symmetric`, the row starts at the diagonal, and counts for the queries of its columns too.
    """

    def count(scores: Array, bounds: Array, axis: int) -> Array:
        # Adding slabs is elementwise, so it fuses with the comparison, which a reduction does not.
        bounds = jnp.expand_dims(bounds, axis + 1)
        slabs = (
            (slab[None] >= bounds).astype("float32") for slab in jnp.split(scores, _SLABS, axis)
        )
        return functools.reduce(jnp.add, slabs).sum(axis + 1).astype(jnp.int32)

    def add(j: Array, ahead: Array) -> Array:
        scores = tile_scores(queries, items, i, j, distance, positive=False)
        own = count(scores, best[i], 1)
        if not symmetric:
            return ahead + own
        return ahead.at[i].add(own).at[j].add(jnp.where(j > i, count(scores, best[j], 0), 0))

    zeros = jnp.zeros(best.shape if symmetric else best.shape[1:], jnp.int32)
    return jax.lax.fori_loop(i if symmetric else 0, len(items.real), add, zeros)


def _by_sorting(finish: Callable[..., Any], comparison: Comparison, depth: int) -> Iterator[Any]:
    scored = np.flatnonzero(comparison.matches)
    height = min(len(scored), max(64, _SCORES_PER_CALL // len(comparison.items.labels)))
    queries, items = jax.device_get(comparison.queries), jax.device_put(comparison.items)

    def rank(rows: PerRow) -> Any:
        some = Side(*(x[np.resize(rows, height)] for x in queries))
        scores = np.asarray(_row_scores(some, items, comparison.distance))[: len(rows)]
        ahead = np.zeros((len(rows), min(depth, comparison.matches[rows].max())), int)
        for row, line, out in zip(rows, scores, ahead, strict=True):
            first = comparison.first_column[row]
            end = first + comparison.class_size[row]
            best = np.sort(line[first:end])[-len(out) :]
            negatives = np.concatenate([line[:first], line[end:]])
            negatives.sort()
            out[: len(best)] = len(negatives) - negatives.searchsorted(best)[::-1]
        return finish(rows, ahead)

    return in_threads(rank, np.split(scored, range(height, len(scored), height)))


@functools.partial(jax.jit, static_argnums=2)
def _row_scores(queries: Side, items: Side, distance: str) -> Float[Array, "rows items"]:
    left_out = queries.labels[:, None] == items.labels[None, :]
    left_out &= queries.groups[:, None] == items.groups[None, :]
    return scores_between(queries.points, items.points, ~left_out, distance)
