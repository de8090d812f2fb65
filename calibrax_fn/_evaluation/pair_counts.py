"""For each distinct score of a positive pair, the number of pairs that score above it or tie.

These counts are all that the global metrics need. The score matrix is computed one tile at a time,
in two passes. The first visits the tiles that contain positive pairs, and collects their scores.
The second visits all tiles, and counts the negative pairs against those scores. If the positives
have more distinct scores than fit in memory, both passes are repeated for one range of scores after
another, from the highest down.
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

# Distinct scores in ascending order, and how often each occurs.
Tally = tuple[np.ndarray, np.ndarray]

_MOST_DISTINCT = 2**24
_BUFFER = 2**24


class ScoreCounts(NamedTuple):
    """Counts for a range of scores: one entry per distinct positive score, highest first."""

    positives: Integer[np.ndarray, "steps"]  # At this score.
    negatives_above: Integer[np.ndarray, "steps"]
    negatives_from: Integer[np.ndarray, "steps"]  # At this score or above.


def count_pairs(comparison: Comparison, bar: tqdm) -> Iterator[ScoreCounts]:
    """Yield the counts for all pairs, in consecutive ranges of scores from the highest down."""
    queries, items, has_positives = cut_into_tiles(comparison)
    symmetric = comparison.pairing.symmetric
    needed = np.triu(np.ones_like(has_positives)) if symmetric else np.ones_like(has_positives)
    visits = {True: np.argwhere(needed & has_positives), False: np.argwhere(needed)}

    def sorted_runs(positive: bool, low: float, high: float) -> Iterator[np.ndarray]:
        """Yield the positive or negative scores in `[low, high)`, one sorted buffer at a time."""

        def of_tile(at: np.ndarray) -> np.ndarray:
            upper = symmetric and at[0] == at[1]
            tile = np.asarray(_flat_tile(queries, items, *at, upper, comparison.distance, positive))
            return tile.compress((tile >= low) & (tile < high))

        buffer, size = [], 0
        for done, scores in enumerate(in_threads(of_tile, visits[positive]), 1):
            buffer.append(scores)
            size += len(scores)
            bar.update()
            if size >= _BUFFER or (size and done == len(visits[positive])):
                run, buffer, size = np.concatenate(buffer), [], 0
                run.sort()
                yield run

    # Only one triangle of a symmetric matrix is visited, so each of its pairs counts twice.
    copies = 1 + symmetric
    remaining, high, higher = pair_totals(comparison.pairing)[0], np.inf, 0
    while remaining:
        bar.total += len(visits[True]) + len(visits[False])
        values, counts = _highest_distinct(
            sorted_runs(True, np.finfo(queries.side.points.dtype).min, high)
        )
        between, ties = np.zeros((2, len(values)), np.int64)
        for run in sorted_runs(False, values[0], high):
            _count_against(values, run, between, ties)
        for start in range(0, len(values), 2**20):
            chunk = [copies * x[::-1][start : start + 2**20] for x in (counts, between, ties)]
            at_least = higher + np.cumsum(chunk[1])
            yield ScoreCounts(chunk[0], at_least - chunk[2], at_least)
            higher = at_least[-1]
        remaining, high = remaining - copies * int(counts.sum()), values[0]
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
    """Count the scores of `run` into `between` and `ties`, in place.

    `between[i]` counts those in `[values[i], values[i + 1])`, and `ties[i]` those equal to
    `values[i]`.
    """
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


def _highest_distinct(sorted_runs: Iterator[np.ndarray]) -> Tally:
    """Merge sorted runs into one tally, keeping only the highest scores that fit in memory."""
    values, counts = _tally(next(sorted_runs))
    for run in sorted_runs:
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
