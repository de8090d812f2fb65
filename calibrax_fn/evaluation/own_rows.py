"""Noticing that queries are the gallery's own rows, which find themselves and score perfectly.

A row's *twin* is another row of its class that equals it up to rounding while no third row comes
near. So the rows of a collapsed model have no twins. Honest data has some, from true duplicates or
coarse embeddings, but there a twin is as likely to be any row of the class, on either side. The
twins within a side therefore say how many to expect across the sides, and a call is refused only
for significantly more. A fixed sample of rows is looked up, so the cost is linear.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Integer, Real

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
    arrays, random = [np.asarray(side) for side in sides], np.random.RandomState(0)
    shared = np.intersect1d(*labels)
    sampled = [random.permutation(np.flatnonzero(np.isin(x, shared)))[:_SAMPLE] for x in labels]
    classes = np.union1d(*(x[rows] for x, rows in zip(labels, sampled, strict=True)))
    kept = [np.flatnonzero(np.isin(x, classes)) for x in labels]
    # From here on, rows are numbered within the sampled classes, the queries first.
    side = np.repeat([0, 1], [len(rows) for rows in kept])
    if len(side) < 3:
        return
    label = classes.searchsorted(np.concatenate([labels[i][kept[i]] for i in (0, 1)]))
    probes = np.concatenate([i * len(kept[0]) + kept[i].searchsorted(sampled[i]) for i in (0, 1)])
    basis = random.standard_normal((arrays[0].shape[1], _WIDTH))
    points = np.concatenate([_projected(arrays[i], kept[i], basis, by_direction) for i in (0, 1)])

    sizes = np.bincount(2 * label + side, minlength=2 * len(classes)).reshape(-1, 2)
    classmates = sizes[label[probes]].sum(1) - 1
    nearest, first, second = _two_nearest(points, probes)
    length = np.linalg.norm(points[probes], axis=1)
    # Without a third row, nothing tells coarse rounding from a tight class.
    equal = first <= np.where(classmates > 1, _COARSE, _FINE) * length
    alone = second > np.maximum(_ISOLATION * first, _FINE * length)
    twinned = equal & alone & (label[nearest] == label[probes])
    across = side[nearest] != side[probes]
    copied = twinned & across
    if groups is not None:
        group = np.concatenate([groups[i][kept[i]] for i in (0, 1)])
        copied &= group[nearest] != group[probes]

    grouped = groups is not None and np.array_equal(*groups)
    if not grouped and np.array_equal(*labels) and np.array_equal(*arrays):
        # By chance, two sides come out the same only if each class has collapsed to a point.
        first_of_class = np.unique(label, return_index=True)[1][label[probes]]
        spread = np.linalg.norm(points[probes] - points[first_of_class], axis=1)
        if (spread > _FINE * length).any() or copied.mean() > 0.5:
            raise ValueError(
                f"The queries and the gallery overlap: they are the same rows. {remedy}"
            )

    # A generous estimate of the share of rows that have a twin by chance.
    share_across = sizes[label[probes], 1 - side[probes]] / classmates
    within = np.count_nonzero(twinned & ~across)
    doubt = 3 * math.sqrt(within + _is_discrete(arrays[0][sampled[0]]))
    by_chance = (within + doubt) / max((1 - share_across).sum(), 1)
    for i, what in enumerate(("queries are gallery rows", "gallery rows are among the queries")):
        mine = side[probes] == i
        found, tried = int(copied[mine].sum()), int(mine.sum())
        honest = min(_DUPLICATES[i] + by_chance * share_across[mine].mean(), 0.9)
        if _chance_of_at_least(found, tried, honest) < _SIGNIFICANCE:
            pair = probes[copied & mine][0], nearest[copied & mine][0]
            query, item = np.concatenate(kept)[sorted(pair)]
            raise ValueError(
                f"The queries and the gallery overlap: {found} of {tried} sampled {what}, such as "
                f"query {query}, which is gallery row {item}. Each would find itself, whatever the "
                f"model. {remedy}"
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
