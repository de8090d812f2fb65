"""The rank of every match of every query, without the whole score matrix.

The `i`-th best match has rank `i` plus the number of negatives that score at least as high, which
puts negatives first among ties. If only the first few ranks matter, the device keeps just that many
negatives. Otherwise each row goes to NumPy, whose sort is some twenty times faster than XLA's on
a CPU.
"""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PyTree

from calibrax_fn.evaluation.comparison import Comparison, Side
from calibrax_fn.evaluation.scoring import scores_between
from calibrax_fn.evaluation.search import WIDEST_TILE, highest, padded
from calibrax_fn.geometry.blocks import ScoreMatrix, map_blocks

Result = TypeVar("Result")

_MOST_KEPT = 256  # Past this depth, sorting whole rows is quicker than selecting.
_SCORES_PER_CALL = 2**22
_SELECTED_PER_CALL = 2**27


def map_ranks(
    summarise: Callable[[Float[np.ndarray, "rows width"], Integer[np.ndarray, "rows"]], Result],
    comparison: Comparison,
    depth: int,
) -> Iterator[tuple[Integer[np.ndarray, "rows"], Result]]:
    """For one batch of queries after another, their indices and `summarise(ranks, matches)`.

    `ranks` rises along each row, and is infinite past the query's matches. A rank
    beyond `depth` may only be known to be beyond it. Queries with no match are passed over.
    """
    width = len(comparison.items.labels)
    kept = depth if depth <= min(_MOST_KEPT, width - 1) else None
    scored = np.flatnonzero(comparison.matches)
    height = min(len(scored), max(64, (_SELECTED_PER_CALL if kept else _SCORES_PER_CALL) // width))
    items = jax.tree.map(lambda x: padded(jnp.asarray(x), WIDEST_TILE), comparison.items)
    queries = jax.device_get(comparison.queries)
    longest = int(comparison.class_size.max())

    def launch(rows: np.ndarray) -> tuple[Array, Array]:
        rows = np.resize(rows, height)
        side = Side(*(x[rows] for x in queries)), comparison.first_column[rows]
        return _split_scores(side, items, width, longest, kept, comparison.distance)

    def finish(rows: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> PyTree:
        matches = comparison.matches[rows]
        return comparison.order[rows], summarise(_ranks(positives, negatives, matches), matches)

    batches = np.split(scored, range(height, len(scored), height))
    workers = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool:
        for rows in batches:
            arrays = rows, *(np.asarray(x)[: len(rows)] for x in launch(rows))
            parts = 1 if kept else min(workers, len(rows))
            yield from pool.map(finish, *(np.array_split(x, parts) for x in arrays))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _split_scores(
    queries: tuple[Side, Array],
    items: Side,
    width: int,
    longest: int,
    kept: int | None,
    distance: str,
) -> tuple[Float[Array, "rows _"], Float[Array, "rows _"]]:
    """Each query's scores for its matches and for its negatives, both filled up with `-inf`."""

    def read(rows: tuple[Side, Array], items: Side) -> tuple[Array, Array]:
        side, first = rows
        real = jnp.arange(len(items.labels))[None, :] < width
        same = side.labels[:, None] == items.labels[None, :]
        left_out = same & (side.groups[:, None] == items.groups[None, :])
        scores = scores_between(side.points, items.points, real & ~left_out, distance)
        # A window that would run off the end is moved back, so it still covers the class.
        window = jax.vmap(lambda row, at: jax.lax.dynamic_slice_in_dim(row, at, longest))
        in_class = (
            window(jnp.broadcast_to(items.labels, scores.shape), first) == side.labels[:, None]
        )
        return jnp.where(in_class, window(scores, first), -jnp.inf), jnp.where(
            same, -jnp.inf, scores
        )

    def keep(block: tuple[Array, Array], _: None) -> PyTree:
        return tuple(highest(x, kept)[0] if kept and x.shape[1] > kept else x for x in block)

    if kept is None:
        return read(queries, items)
    return map_blocks(keep, ScoreMatrix(read, (len(queries[1]), width), queries, items), None)


def _ranks(
    positives: Float[np.ndarray, "rows _"],
    negatives: Float[np.ndarray, "rows _"],
    matches: Integer[np.ndarray, "rows"],
) -> Float[np.ndarray, "rows width"]:
    rising = np.sort(positives, 1)[:, -matches.max() :]
    if negatives.shape[1] * rising.shape[1] <= 1024:
        ahead = (negatives[:, None, :] >= rising[:, :, None]).sum(2)
    else:
        below = [np.sort(row).searchsorted(p) for row, p in zip(negatives, rising, strict=True)]
        ahead = negatives.shape[1] - np.stack(below)
    place = np.arange(1, rising.shape[1] + 1)
    return np.where(place <= matches[:, None], place + ahead[:, ::-1], np.inf)
