"""Metrics of all pairs in one list, where one threshold must serve every query."""

import re
from collections.abc import Sequence

import numpy as np

from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._evaluation.comparison import Comparison, compare
from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.pair_counts import Steps, walk_pairs
from calibrax_fn._evaluation.pairing import Pairing, pair_totals
from calibrax_fn._evaluation.scoring import Items, Queries

_OPERATING_POINT = re.compile(r"(recall@precision|tar@far)=(\d*\.?\d+(?:e-?\d+)?)")
_TABLE = 1024
_HARMONIC = np.concatenate([[0], np.cumsum(1 / np.arange(1, _TABLE + 1))])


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
    distance: str = "cosine",
    query_groups: Names | None = None,
    gallery_groups: Names | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """How well one threshold separates the pairs of one class from all other pairs.

    The list holds every (query, gallery item) pair, those of queries with no match included. The
    results are exact, and memory is bounded. Among tied scores the negatives rank first, but `auc`
    counts a tie as half. The arguments are those of `retrieval_metrics`.

    Args:
        include: Any of `gap` (the list's average precision), `auc`, `eer` (equal error rate), and
            operating points written like `"recall@precision=0.9"` and `"tar@far=1e-3"`.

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
    """Refuse a target that is no share, and rows with no negative pair."""
    for name in names:
        options.fraction(name, float(name.partition("=")[2] or 0))
    if pair_totals(pairing)[1] == 0:
        raise ValueError("All rows have one label, so there are no negative pairs to reject.")


def pooled_metrics(comparison: Comparison, names: list[str], progress: bool) -> dict[str, float]:
    """`global_metrics` of checked arguments."""
    totals = pair_totals(comparison.pairing)
    results, before = {name: float(name == "eer") for name in names}, 0
    with progress_bar(0, "tile", progress) as bar:
        for steps in walk_pairs(comparison, bar):
            found = before + np.cumsum(steps.positives)
            results = {k: _update(k, v, steps, found, *totals) for k, v in results.items()}
            before = int(found[-1])
    for name in set(names) & {"gap", "auc"}:
        results[name] /= totals[0]
    return {name: float(value) for name, value in results.items()}


def _update(
    name: str, so_far: float, steps: Steps, found: np.ndarray, positives: int, negatives: int
) -> float:
    """Fold in a stretch of the list. `found` counts the positives at each score or above."""
    wrong = steps.negatives_from
    if name == "gap":
        # Positives tied with each other take consecutive ranks, behind all `wrong` negatives.
        lost = wrong * _harmonic_between(found - steps.positives + wrong, found + wrong)
        return so_far + (steps.positives - lost).sum()
    if name == "auc":
        beaten = 1 - (wrong + steps.negatives_above) / (2 * negatives)
        return so_far + float(steps.positives @ beaten)
    recall, false_accepts = found / positives, wrong / negatives
    if name == "eer":
        return min(so_far, np.maximum(false_accepts, (positives - found) / positives).min())
    target = float(name.partition("=")[2])
    met = false_accepts <= target if name.startswith("tar") else found / (found + wrong) >= target
    return recall.max(where=met, initial=so_far)


def _harmonic_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """`Σ 1/j` for `low < j ≤ high`: from a table, and past it by Euler-Maclaurin, to 1e-14."""
    a, b = np.maximum(low, _TABLE).astype(float), np.maximum(high, _TABLE).astype(float)
    tail = np.log1p((b - a) / a) - (b - a) / (2 * a * b) + (1 / a**2 - 1 / b**2) / 12
    return _HARMONIC[np.minimum(high, _TABLE)] - _HARMONIC[np.minimum(low, _TABLE)] + tail
