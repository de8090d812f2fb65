"""For each distinct score of a positive pair, how many pairs score above it and equal to it.

That is all that a metric of one global list needs. The matrix is visited a tile at a time: first
the tiles that hold positives, to collect their scores, then all tiles, to count the negatives
against those. Both passes run one compiled program, so a pair gets the same bits in each. If the
positives have more distinct scores than fit in memory, the highest are done first, then the next.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer
from tqdm.auto import tqdm

from calibrax_fn.evaluation.comparison import Comparison, Side
from calibrax_fn.evaluation.scoring import scores_between

_TILE = 1024
_MOST_DISTINCT = 2**24
_BUFFER = 2**23


class Steps(NamedTuple):
    """A stretch of the list, from high scores to low, with an entry per distinct positive score."""

    positives: Integer[np.ndarray, "steps"]  # At this score.
    negatives_above: Integer[np.ndarray, "steps"]
    negatives_from: Integer[np.ndarray, "steps"]  # At this score or above.


def pair_totals(comparison: Comparison) -> tuple[int, int]:
    """How many ordered pairs are positive, and how many negative."""
    pairs = len(comparison.order) * len(comparison.items.labels)
    return int(comparison.matches.sum()), pairs - int(comparison.class_size.sum())


def walk_pairs(comparison: Comparison, symmetric: bool, bar: tqdm) -> Iterator[Steps]:
    """The whole list in stretches. If `symmetric`, one triangle is computed and counted twice."""
    queries, items = _tiles(comparison.queries), _tiles(comparison.items)
    every = [(i, j) for i in range(len(queries)) for j in range(i * symmetric, len(items))]
    spans = [[(t.labels[0], t.labels[:n].max()) for t, n in side] for side in (queries, items)]
    mixed = [(i, j) for i, j in every if _overlap(spans[0][i], spans[1][j])]

    def scores(positive: bool, low: float, high: float) -> Iterator[np.ndarray]:
        held, size = [], 0
        for i, j in mixed if positive else every:
            flags = positive, symmetric and i == j
            tile = np.asarray(
                _tile_scores(queries[i], items[j], *flags, comparison.distance)
            ).ravel()
            held.append(tile[(tile >= low) & (tile < high)])
            size += len(held[-1])
            bar.update()
            if size >= _BUFFER:
                yield np.concatenate(held)
                held, size = [], 0
        if size:
            yield np.concatenate(held)

    copies, high, higher = 1 + symmetric, np.inf, 0
    left = pair_totals(comparison)[0]
    lowest = np.finfo(comparison.queries.points.dtype).min
    while left:
        bar.total += len(mixed) + len(every)
        values, counts = _highest_distinct(scores(True, lowest, high))
        above, at_least, seen = np.full(len(values), higher), np.full(len(values), higher), 0
        for run in scores(False, values[0], high):
            run.sort()
            above += len(run) - run.searchsorted(values, "right")
            at_least += len(run) - run.searchsorted(values, "left")
            seen += len(run)
        for end in range(len(values), 0, -(2**20)):
            part = slice(max(end - 2**20, 0), end)
            yield Steps(*(copies * x[part][::-1] for x in (counts, above, at_least)))
        high, higher, left = values[0], higher + seen, left - copies * int(counts.sum())


def _overlap(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return a[0] <= b[1] and b[0] <= a[1]


def _tiles(side: Side) -> list[tuple[Side, int]]:
    """Runs of rows of one length, each with the number that are real."""
    arrays, count = jax.device_get(side), len(side.labels)
    size = min(count, _TILE)
    return [
        (
            Side(*(np.resize(x[at : at + size], (size, *x.shape[1:])) for x in arrays)),
            min(size, count - at),
        )
        for at in range(0, count, size)
    ]


@functools.partial(jax.jit, static_argnums=4)
def _tile_scores(
    queries: tuple[Side, Array],
    items: tuple[Side, Array],
    positive: Array,
    upper: Array,
    distance: str,
) -> Float[Array, "rows columns"]:
    """The scores of a tile's positive or negative pairs, with `-inf` elsewhere."""
    (a, height), (b, width) = queries, items
    row, column = jnp.arange(len(a.labels))[:, None], jnp.arange(len(b.labels))[None, :]
    same = a.labels[:, None] == b.labels[None, :]
    valid = (row < height) & (column < width) & (~upper | (column > row))
    valid &= ~(same & (a.groups[:, None] == b.groups[None, :]))
    return jnp.where(
        same == positive, scores_between(a.points, b.points, valid, distance), -jnp.inf
    )


def _highest_distinct(runs: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The highest distinct scores that fit in memory, in rising order, and their counts."""
    values, counts = np.unique(next(runs), return_counts=True)
    for run in runs:
        if len(values) >= _MOST_DISTINCT:
            values, counts = values[-_MOST_DISTINCT:], counts[-_MOST_DISTINCT:]
            run = run[run >= values[0]]
        new, times = np.unique(run, return_counts=True)
        at = values.searchsorted(new)
        known = values[np.minimum(at, len(values) - 1)] == new
        counts[at[known]] += times[known]
        values = np.insert(values, at[~known], new[~known])
        counts = np.insert(counts, at[~known], times[~known])
    return values, counts
