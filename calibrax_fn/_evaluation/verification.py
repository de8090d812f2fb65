"""Verification metrics, which rank all pairs in one list, so one threshold serves all queries."""

import re
from collections.abc import Sequence

import numpy as np

from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Distance
from calibrax_fn._evaluation.comparison import Comparison, compare
from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.pair_counts import ScoreCounts, count_pairs
from calibrax_fn._evaluation.pairing import Pairing, pair_totals
from calibrax_fn._evaluation.scoring import Items, Queries

_OPERATING_POINT = re.compile(r"(recall@precision|tar@far)=(\d*\.?\d+(?:e-?\d+)?)")
_TABLE_SIZE = 1024
_HARMONIC = np.concatenate([[0], np.cumsum(1 / np.arange(1, _TABLE_SIZE + 1))])


def is_global_metric(name: str) -> bool:
    """Whether `global_metrics` knows this name."""
    return name in ("gap", "auc", "eer") or bool(_OPERATING_POINT.fullmatch(name))


@typechecked
def global_metrics(
    query: Queries,
    query_labels: Names,
    gallery: Items | None = None,
    gallery_labels: Names | None = None,
    *,
    include: Sequence[str] = ("gap", "auc", "eer"),
    distance: Distance = "cosine",
    query_groups: Names | None = None,
    gallery_groups: Names | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Measure how well a single threshold separates same-class pairs from all other pairs.

    All (query, gallery item) pairs are ranked in one list, including those of queries with no
    match. The results are exact, and memory use is bounded. Among tied scores the negatives rank
    first, except that `auc` counts a tie as half. The arguments other than `include` are those of
    `retrieval_metrics`.

    Args:
        include: Any of `gap` (global average precision), `auc` (area under the ROC curve), `eer`
            (equal error rate), and operating points written like `"recall@precision=0.9"` and
            `"tar@far=1e-3"` (the true accept rate at a false accept rate).

    Returns:
        A dict from each metric's name to its value.

    >>> emb = jnp.array([[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]])
    >>> cfn.global_metrics(emb, ["cat", "cat", "dog"], include=("gap", "eer", "tar@far=0.01"))
    {'gap': 1.0, 'eer': 0.0, 'tar@far=0.01': 1.0}
    """
    names = [include] if isinstance(include, str) else list(include)
    for name in names:
        if not is_global_metric(name):
            raise ValueError(
                f"`include` has {name!r}, but the metrics are gap, auc, eer, and ones like "
                "recall@precision=0.9 and tar@far=0.001."
            )
    comparison = compare(
        query, query_labels, gallery, gallery_labels, query_groups, gallery_groups, distance
    )
    check_measurable(comparison.pairing, names)
    return pooled_metrics(comparison, names, progress)


def check_measurable(pairing: Pairing, names: list[str]) -> None:
    """Raise if an operating point's target is not in [0, 1], or if no pair is negative."""
    for name in names:
        options.fraction(name, float(name.partition("=")[2] or 0))
    if pair_totals(pairing)[1] == 0:
        raise ValueError("All rows have one label, so there are no negative pairs to reject.")


def pooled_metrics(comparison: Comparison, names: list[str], progress: bool) -> dict[str, float]:
    """Compute `global_metrics` from arguments that have already been validated."""
    totals = pair_totals(comparison.pairing)
    results, before = {name: float(name == "eer") for name in names}, 0
    with progress_bar(0, "tile", progress) as bar:
        for counts in count_pairs(comparison, bar):
            true_positives = before + np.cumsum(counts.positives)
            results = {
                k: _update(k, v, counts, true_positives, *totals) for k, v in results.items()
            }
            before = int(true_positives[-1])
    for name in set(names) & {"gap", "auc"}:
        results[name] /= totals[0]
    return {name: float(value) for name, value in results.items()}


def _update(
    name: str,
    so_far: float,
    counts: ScoreCounts,
    true_positives: np.ndarray,
    positives: int,
    negatives: int,
) -> float:
    """Update a metric with the next range of scores.

    `true_positives` is the number of positive pairs at or above each score.
    """
    false_positives = counts.negatives_from
    if name == "gap":
        # Positives tied with each other take consecutive ranks, behind all tied negatives.
        lost = false_positives * _harmonic_between(
            true_positives - counts.positives + false_positives, true_positives + false_positives
        )
        return so_far + (counts.positives - lost).sum()
    if name == "auc":
        beaten = 1 - (false_positives + counts.negatives_above) / (2 * negatives)
        return so_far + float(counts.positives @ beaten)
    recall, far = true_positives / positives, false_positives / negatives
    if name == "eer":
        return min(so_far, np.maximum(far, (positives - true_positives) / positives).min())
    target = float(name.partition("=")[2])
    met = (
        far <= target
        if name.startswith("tar")
        else true_positives / (true_positives + false_positives) >= target
    )
    return recall.max(where=met, initial=so_far)


def _harmonic_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """`Σ 1/j` for `low < j ≤ high`: from a table, and past it by Euler-Maclaurin, to 1e-14."""
    a, b = np.maximum(low, _TABLE_SIZE).astype(float), np.maximum(high, _TABLE_SIZE).astype(float)
    tail = np.log1p((b - a) / a) - (b - a) / (2 * a * b) + (1 / a**2 - 1 / b**2) / 12
    return _HARMONIC[np.minimum(high, _TABLE_SIZE)] - _HARMONIC[np.minimum(low, _TABLE_SIZE)] + tail
