"""Detecting queries that are also in the gallery, where they would find themselves.

Such queries score perfectly with any model. Here a row's *duplicate* is another row of its class
that equals it up to rounding, with no third row nearby. The last condition means that the
embeddings of a collapsed model have no duplicates.

Data without a leak can have duplicates too, from repeated examples or quantised embeddings. But
then a duplicate is equally likely to be any row of the class, whether query or gallery item. So the
number of duplicates within each side predicts the number across the two sides, and a call is
refused only if there are significantly more. Only a sample of fixed size is looked up, so the cost
is linear in the number of rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer, Real

from calibrax_fn._contract.types import AnyArray

_SAMPLE_SIZE = 128
# Rows are compared in a random projection of this width, which keeps distances well enough.
_PROJECTED_DIM = 16
_BLOCK_ELEMENTS = 2**20
# The rounding error in a deep model's output, relative to the embedding's norm.
_FLOAT32_ERROR, _BFLOAT16_ERROR = 3e-5, 5e-3
# A duplicate counts only if the next nearest row is at least this many times as far away.
_ISOLATION_RATIO = 10
# The fractions of the queries, and of the gallery, that may plausibly be repeated examples.
_ALLOWED_FRACTIONS = 0.05, 0.25
_SIGNIFICANCE = 0.003


class _Sample(NamedTuple):
    """A sample of rows from both sides, queries first, each with its nearest neighbour."""

    side: Integer[np.ndarray, "rows"]  # 0 for a query, 1 for a gallery row.
    row: Integer[np.ndarray, "rows"]
    nearest: Integer[np.ndarray, "rows"]
    duplicate_within: Bool[np.ndarray, "rows"]
    duplicate_across: Bool[np.ndarray, "rows"]
    fraction_across: Float[np.ndarray, "rows"]  # Of its classmates, those on the other side.
    varied: bool  # At least one class has not collapsed to a point.


def refuse_overlap(
    sides: Sequence[Real[AnyArray, "_ dim"]],
    labels: Sequence[Integer[np.ndarray, "_"]],
    groups: Sequence[Integer[np.ndarray, "_"]] | None = None,
    *,
    by_direction: bool,
    remedy: str,
) -> None:
    """Raise if many queries are gallery rows, or most gallery rows are queries.

    Args:
        sides: The embeddings of the queries and of the gallery.
        labels: Their class codes. All strangers share one code.
        groups: Their group codes. Duplicates in the same group are excluded from each other's
            rankings, so they do no harm.
        by_direction: Whether rows that differ only in norm count as equal.
        remedy: The last sentences of the error message.
    """
    query, gallery = (np.asarray(side) for side in sides)
    sample = _find_duplicates((query, gallery), labels, by_direction)
    if sample is None:
        return
    leaked = sample.duplicate_across.copy()
    pairs = np.where(sample.side, [sample.nearest, sample.row], [sample.row, sample.nearest])
    if groups is not None:
        leaked[leaked] = groups[0][pairs[0, leaked]] != groups[1][pairs[1, leaked]]

    # Different examples give identical arrays only if every class has collapsed to a point.
    left_out = groups is not None and np.array_equal(groups[0], groups[1])
    same = np.array_equal(labels[0], labels[1]) and np.array_equal(query, gallery)
    if same and not left_out and (sample.varied or leaked.mean() > 0.5):
        raise ValueError(f"The queries and the gallery overlap: they are the same rows. {remedy}")

    # An upper estimate, by three standard deviations, of the rate of duplicates without a leak.
    within = np.count_nonzero(sample.duplicate_within)
    margin = 3 * math.sqrt(within + _is_discrete(query[sample.row[sample.side == 0]]))
    by_chance = (within + margin) / max((1 - sample.fraction_across).sum(), 1)
    for side, what in enumerate(("queries are gallery rows", "gallery rows are among the queries")):
        on_side = sample.side == side
        found, tried = int(leaked[on_side].sum()), int(on_side.sum())
        # Capped, so that a nearly complete overlap is refused however high that estimate is.
        expected_rate = min(
            _ALLOWED_FRACTIONS[side] + by_chance * sample.fraction_across[on_side].mean(), 0.9
        )
        if _binomial_tail(found, tried, expected_rate) < _SIGNIFICANCE:
            first, item = pairs[:, leaked & on_side][:, 0]
            raise ValueError(
                f"The queries and the gallery overlap: {found} of {tried} sampled {what}, such as "
                f"query {first}, which is gallery row {item}. Each would find itself, whatever the "
                f"model. {remedy}"
            )


def _find_duplicates(
    arrays: Sequence[np.ndarray], labels: Sequence[np.ndarray], by_direction: bool
) -> _Sample | None:
    """Look for duplicates of a sample of the rows whose class occurs on both sides.

    Returns `None` if the sampled classes have fewer than three rows in all.
    """
    random, shared = np.random.RandomState(0), np.intersect1d(labels[0], labels[1])
    sampled = [
        random.permutation(np.flatnonzero(np.isin(x, shared)))[:_SAMPLE_SIZE] for x in labels
    ]
    classes = np.union1d(labels[0][sampled[0]], labels[1][sampled[1]])
    # Only the rows of the sampled classes are searched, in one list.
    kept = [np.flatnonzero(np.isin(x, classes)) for x in labels]
    row, side = np.concatenate(kept), np.repeat([0, 1], [len(rows) for rows in kept])
    if len(row) < 3:
        return None
    label = classes.searchsorted(np.concatenate([labels[i][kept[i]] for i in (0, 1)]))
    probes = np.concatenate([i * len(kept[0]) + kept[i].searchsorted(sampled[i]) for i in (0, 1)])
    basis = random.standard_normal((arrays[0].shape[1], _PROJECTED_DIM))
    points = np.concatenate([_projected(arrays[i], kept[i], basis, by_direction) for i in (0, 1)])

    sizes = np.bincount(2 * label + side).reshape(-1, 2)
    classmates = sizes[label[probes]].sum(1) - 1
    nearest, first, second = _two_nearest(points, probes)
    length = np.linalg.norm(points[probes], axis=1)
    # Without a third row, nothing tells coarse rounding from a tight class.
    equal = first <= np.where(classmates > 1, _BFLOAT16_ERROR, _FLOAT32_ERROR) * length
    isolated = second > np.maximum(_ISOLATION_RATIO * first, _FLOAT32_ERROR * length)
    duplicate, across = (
        equal & isolated & (label[nearest] == label[probes]),
        side[nearest] != side[probes],
    )
    first_of_class = np.unique(label, return_index=True)[1][label[probes]]
    spread = np.linalg.norm(points[probes] - points[first_of_class], axis=1)
    return _Sample(
        side=side[probes],
        row=row[probes],
        nearest=row[nearest],
        duplicate_within=duplicate & ~across,
        duplicate_across=duplicate & across,
        fraction_across=sizes[label[probes], 1 - side[probes]] / classmates,
        varied=bool((spread > _FLOAT32_ERROR * length).any()),
    )


def _projected(
    array: np.ndarray, rows: np.ndarray, basis: np.ndarray, by_direction: bool
) -> Float[np.ndarray, "rows width"]:
    points, step = (
        np.empty((len(rows), _PROJECTED_DIM)),
        max(_BLOCK_ELEMENTS // max(len(basis), 1), 1),
    )
    for start in range(0, len(rows), step):
        block = array[rows[start : start + step]].astype(np.float64)
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block))[:, None] if by_direction else 1
        points[start : start + step] = block @ basis / np.where(lengths == 0, 1, lengths)
    return points


def _two_nearest(points: np.ndarray, probes: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each probe: the nearest other row, its distance, and that of the next nearest."""
    centred = points - points[probes].mean(0)
    # With an extra column, one matrix product ranks by distance: a·b − ‖b‖²/2.
    columns = np.vstack([centred.T, np.square(centred).sum(1) / -2])
    rows = np.column_stack([centred[probes], np.ones(len(probes))])
    found, step = np.empty((len(probes), 2), int), max(4 * _BLOCK_ELEMENTS // len(points), 1)
    for start in range(0, len(probes), step):
        scores, taken = rows[start : start + step] @ columns, probes[start : start + step]
        for place in range(2):
            scores[np.arange(len(scores)), taken] = -np.inf
            taken = found[start : start + step, place] = scores.argmax(1)
    return found[:, 0], *np.linalg.norm(points[found] - points[probes, None], axis=2).T


def _is_discrete(rows: np.ndarray) -> bool:
    """Whether values repeat often, as after quantisation, so that rows may be equal by chance."""
    values = rows[rows != 0][:_BLOCK_ELEMENTS].astype(np.float64)
    return 2 * len(np.unique(values)) <= len(values)


def _binomial_tail(count: int, trials: int, probability: float) -> float:
    terms = range(count, trials + 1)
    return sum(
        math.comb(trials, k) * probability**k * (1 - probability) ** (trials - k) for k in terms
    )
