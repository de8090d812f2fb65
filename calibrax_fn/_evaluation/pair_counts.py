"""For each distinct score of a positive pair, how many pairs score above it and equal to it.

That is all that a metric of one global list needs. The matrix is visited a tile at a time: first
the tiles that hold positives, to collect their scores, then all tiles, to count the negatives
against those. If the positives have more distinct scores than fit in memory, the highest are done
first, then the next.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer
from tqdm.auto import tqdm

from calibrax_fn._backend.threads import in_threads
from calibrax_fn._evaluation.comparison import Comparison
from calibrax_fn._evaluation.pairing import pair_totals
from calibrax_fn._evaluation.tiles import Tiles, cut_into_tiles, tile_scores

# Distinct scores in rising order, and how often each occurs.
Tally = tuple[np.ndarray, np.ndarray]

_MOST_DISTINCT = 2**24
_BUFFER = 2**24


class Steps(NamedTuple):
    """A stretch of the list, from high scores to low, with an entry per distinct positive score."""

    positives: Integer[np.ndarray, "steps"]  # At this score.
    negatives_above: Integer[np.ndarray, "steps"]
    negatives_from: Integer[np.ndarray, "steps"]  # At this score or above.


def walk_pairs(comparison: Comparison, bar: tqdm) -> Iterator[Steps]:
    """The whole list, in stretches."""
    queries, items, mixed = cut_into_tiles(comparison)
    symmetric = comparison.pairing.symmetric
    every = np.triu(np.ones_like(mixed)) if symmetric else np.ones_like(mixed)
    visits = {True: np.argwhere(every & mixed), False: np.argwhere(every)}

    def runs(positive: bool, low: float, high: float) -> Iterator[np.ndarray]:
        """The scores from `low` up to `high`, a sorted bufferful at a time."""

        def of_tile(at: np.ndarray) -> np.ndarray:
            upper = symmetric and at[0] == at[1]
            tile = np.asarray(_flat_tile(queries, items, *at, upper, comparison.distance, positive))
            return tile.compress((tile >= low) & (tile < high))

        held, size = [], 0
        for done, scores in enumerate(in_threads(of_tile, visits[positive]), 1):
            held.append(scores)
            size += len(scores)
            bar.update()
            if size >= _BUFFER or (size and done == len(visits[positive])):
                run, held, size = np.concatenate(held), [], 0
                run.sort()
                yield run

    # One triangle stands for both.
    copies = 1 + symmetric
    left, high, higher = pair_totals(comparison.pairing)[0], np.inf, 0
    while left:
        bar.total += len(visits[True]) + len(visits[False])
        values, counts = _highest_distinct(
            runs(True, np.finfo(queries.side.points.dtype).min, high)
        )
        between, ties = np.zeros((2, len(values)), np.int64)
        for run in runs(False, values[0], high):
            _count_against(values, run, between, ties)
        for start in range(0, len(values), 2**20):
            stretch = [copies * x[::-1][start : start + 2**20] for x in (counts, between, ties)]
            at_least = higher + np.cumsum(stretch[1])
            yield Steps(stretch[0], at_least - stretch[2], at_least)
            higher = at_least[-1]
        left, high = left - copies * int(counts.sum()), values[0]
        del values, counts, between, ties


@functools.partial(jax.jit, static_argnums=(5, 6))
def _flat_tile(
    queries: Tiles, items: Tiles, i: Array, j: Array, upper: Array, distance: str, positive: bool
) -> Float[Array, "pairs"]:
    scores = tile_scores(queries, items, i, j, distance, positive=positive)
    return jnp.where(upper & jnp.tri(*scores.shape, dtype=bool), -jnp.inf, scores).ravel()


def _tally(run: np.ndarray) -> Tally:
    """`np.unique` with counts, for scores that are sorted already."""
    starts = np.flatnonzero(np.append(len(run) > 0, run[1:] != run[:-1]))
    return run[starts], np.diff(starts, append=len(run))


def _count_against(
    values: np.ndarray, run: np.ndarray, between: np.ndarray, ties: np.ndarray
) -> None:
    """Add a run's scores to the counts from each value up to the next, and equal to it."""
    # Look up the shorter list in the longer.
    if 4 * len(values) < len(run):
        first = run.searchsorted(values)
        between += np.diff(first, append=len(run))
        ties += run.searchsorted(values, "right") - first
        return
    scores, times = _tally(run)
    at = values.searchsorted(scores, "right") - 1
    np.add.at(between, at, times)
    tied = values[at] == scores
    ties[at[tied]] += times[tied]


def _highest_distinct(runs: Iterator[np.ndarray]) -> Tally:
    """The runs as one, cut to the highest scores that fit in memory."""
    values, counts = _tally(next(runs))
    for run in runs:
        if len(values) >= _MOST_DISTINCT:
            values, counts = values[-_MOST_DISTINCT:], counts[-_MOST_DISTINCT:]
            run = run[run.searchsorted(values[0]) :]
        new, times = _tally(run)
        at = values.searchsorted(new)
        known = values.take(at, mode="clip") == new
        counts[at[known]] += times[known]
        values = np.insert(values, at[~known], new[~known])
        counts = np.insert(counts, at[~known], times[~known])
    return values, counts
