"""Noticing that queries are the gallery's own rows, which find themselves and score perfectly.

A row's *twin* is another row of its class that equals it up to rounding while no third row comes
near. So the rows of a collapsed model have no twins. Honest data has some, from true duplicates or
coarse embeddings, but there a twin is as likely to be any row of the class, on either side. The
twins within a side therefore say how many to expect across the sides, and a call is refused only
for significantly more. A fixed sample of rows is looked up, so the cost is linear.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer, Real

from calibrax_fn._contract.types import AnyArray

_SAMPLE = 128
# Rows are compared in a random projection of this width, which keeps distances well enough.
_WIDTH = 16
_BLOCK = 2**20
# Relative to a row's length: what float32 leaves of a deep model's output, and what bfloat16 does.
_FINE, _COARSE = 3e-5, 5e-3
# A third row is at least this many times as far away as a twin.
_ISOLATION = 10
# The shares of the queries, and of the gallery, that may well be true duplicates.
_DUPLICATES = 0.05, 0.25
_SIGNIFICANCE = 0.003


class _Sample(NamedTuple):
    """Some rows of both sides, the queries first, each with the row that is nearest to it."""

    side: Integer[np.ndarray, "rows"]  # 0 for a query, 1 for a gallery row.
    row: Integer[np.ndarray, "rows"]
    nearest: Integer[np.ndarray, "rows"]
    twin_within: Bool[np.ndarray, "rows"]
    twin_across: Bool[np.ndarray, "rows"]
    share_across: Float[np.ndarray, "rows"]  # Of the other rows of its class.
    varied: bool  # Some class is more than one point.


def refuse_own_rows(
    sides: Sequence[Real[AnyArray, "_ dim"]],
    labels: Sequence[Integer[np.ndarray, "_"]],
    groups: Sequence[Integer[np.ndarray, "_"]] | None = None,
    *,
    by_direction: bool,
    remedy: str,
) -> None:
    """Raise if many queries are gallery rows, or most gallery rows are queries.

    Args:
        sides: The rows of the queries and of the gallery.
        labels: Their classes. All strangers share one.
        groups: Twins of one group are left out of each other's lists, and so do no harm.
        by_direction: Whether rows that differ only in length are the same.
        remedy: Ends the error's message.
    """
    query, gallery = (np.asarray(side) for side in sides)
    sample = _look_up((query, gallery), labels, by_direction)
    if sample is None:
        return
    copied = sample.twin_across.copy()
    pairs = np.where(sample.side, [sample.nearest, sample.row], [sample.row, sample.nearest])
    if groups is not None:
        copied[copied] = groups[0][pairs[0, copied]] != groups[1][pairs[1, copied]]

    # By chance, two sides come out the same only if each class has collapsed to a point.
    left_out = groups is not None and np.array_equal(groups[0], groups[1])
    same = np.array_equal(labels[0], labels[1]) and np.array_equal(query, gallery)
    if same and not left_out and (sample.varied or copied.mean() > 0.5):
        raise ValueError(f"The queries and the gallery overlap: they are the same rows. {remedy}")

    # A generous estimate of the share of rows that have a twin by chance.
    within = np.count_nonzero(sample.twin_within)
    doubt = 3 * math.sqrt(within + _is_discrete(query[sample.row[sample.side == 0]]))
    by_chance = (within + doubt) / max((1 - sample.share_across).sum(), 1)
    for side, what in enumerate(("queries are gallery rows", "gallery rows are among the queries")):
        mine = sample.side == side
        found, tried = int(copied[mine].sum()), int(mine.sum())
        # Even with no twins to compare with, nearly all rows are too many.
        honest = min(_DUPLICATES[side] + by_chance * sample.share_across[mine].mean(), 0.9)
        if _chance_of_at_least(found, tried, honest) < _SIGNIFICANCE:
            first, item = pairs[:, copied & mine][:, 0]
            raise ValueError(
                f"The queries and the gallery overlap: {found} of {tried} sampled {what}, such as "
                f"query {first}, which is gallery row {item}. Each would find itself, whatever the "
                f"model. {remedy}"
            )


def _look_up(
    arrays: Sequence[np.ndarray], labels: Sequence[np.ndarray], by_direction: bool
) -> _Sample | None:
    """The twins of a sample of the rows whose class is on both sides, if there are three rows."""
    random, shared = np.random.RandomState(0), np.intersect1d(labels[0], labels[1])
    sampled = [random.permutation(np.flatnonzero(np.isin(x, shared)))[:_SAMPLE] for x in labels]
    classes = np.union1d(labels[0][sampled[0]], labels[1][sampled[1]])
    # Only the rows of the sampled classes are searched, in one list.
    kept = [np.flatnonzero(np.isin(x, classes)) for x in labels]
    row, side = np.concatenate(kept), np.repeat([0, 1], [len(rows) for rows in kept])
    if len(row) < 3:
        return None
    label = classes.searchsorted(np.concatenate([labels[i][kept[i]] for i in (0, 1)]))
    probes = np.concatenate([i * len(kept[0]) + kept[i].searchsorted(sampled[i]) for i in (0, 1)])
    basis = random.standard_normal((arrays[0].shape[1], _WIDTH))
    points = np.concatenate([_projected(arrays[i], kept[i], basis, by_direction) for i in (0, 1)])

    sizes = np.bincount(2 * label + side).reshape(-1, 2)
    classmates = sizes[label[probes]].sum(1) - 1
    nearest, first, second = _two_nearest(points, probes)
    length = np.linalg.norm(points[probes], axis=1)
    # Without a third row, nothing tells coarse rounding from a tight class.
    equal = first <= np.where(classmates > 1, _COARSE, _FINE) * length
    alone = second > np.maximum(_ISOLATION * first, _FINE * length)
    twin, across = equal & alone & (label[nearest] == label[probes]), side[nearest] != side[probes]
    first_of_class = np.unique(label, return_index=True)[1][label[probes]]
    spread = np.linalg.norm(points[probes] - points[first_of_class], axis=1)
    return _Sample(
        side=side[probes],
        row=row[probes],
        nearest=row[nearest],
        twin_within=twin & ~across,
        twin_across=twin & across,
        share_across=sizes[label[probes], 1 - side[probes]] / classmates,
        varied=bool((spread > _FINE * length).any()),
    )


def _projected(
    array: np.ndarray, rows: np.ndarray, basis: np.ndarray, by_direction: bool
) -> Float[np.ndarray, "rows width"]:
    points, step = np.empty((len(rows), _WIDTH)), max(_BLOCK // max(len(basis), 1), 1)
    for start in range(0, len(rows), step):
        block = array[rows[start : start + step]].astype(np.float64)
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block))[:, None] if by_direction else 1
        points[start : start + step] = block @ basis / np.where(lengths == 0, 1, lengths)
    return points


def _two_nearest(points: np.ndarray, probes: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each probe: the nearest other row, its distance, and that of the next nearest."""
    centred = points - points[probes].mean(0)
    # With one more column, a product ranks by distance: a·b − ‖b‖²/2.
    columns = np.vstack([centred.T, np.square(centred).sum(1) / -2])
    rows = np.column_stack([centred[probes], np.ones(len(probes))])
    found, step = np.empty((len(probes), 2), int), max(4 * _BLOCK // len(points), 1)
    for start in range(0, len(probes), step):
        scores, taken = rows[start : start + step] @ columns, probes[start : start + step]
        for place in range(2):
            scores[np.arange(len(scores)), taken] = -np.inf
            taken = found[start : start + step, place] = scores.argmax(1)
    return found[:, 0], *np.linalg.norm(points[found] - points[probes, None], axis=2).T


def _is_discrete(rows: np.ndarray) -> bool:
    """Whether the same values recur, so that rows may be equal by chance."""
    values = rows[rows != 0][:_BLOCK].astype(np.float64)
    return 2 * len(np.unique(values)) <= len(values)


def _chance_of_at_least(count: int, trials: int, share: float) -> float:
    terms = range(count, trials + 1)
    return sum(math.comb(trials, k) * share**k * (1 - share) ** (trials - k) for k in terms)
