"""Metrics of each query's own ranking."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn._evaluation.comparison import Comparison, compare
from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.pairing import warn_if_most_are_skipped
from calibrax_fn._evaluation.ranks import PerRow, Ranks, map_ranks
from calibrax_fn._evaluation.scoring import Items, Queries


def _hits(ranks: Ranks, cut: PerRow) -> np.ndarray:
    return (ranks <= cut[:, None]).sum(1)


def _average_precision(ranks: Ranks, matches: PerRow, cut: PerRow) -> np.ndarray:
    precision = np.arange(1, ranks.shape[1] + 1) / ranks
    return precision.sum(1, where=ranks <= cut[:, None]) / matches


def _ndcg(ranks: Ranks, matches: PerRow, cut: PerRow) -> np.ndarray:
    ideal = np.cumsum(1 / np.log2(np.arange(ranks.shape[1]) + 2))[np.minimum(matches, cut) - 1]
    return (1 / np.log2(ranks + 1)).sum(1, where=ranks <= cut[:, None]) / ideal


# Each formula takes the ranks of a query's matches, their number, and the last rank that counts:
# the K in the name, R (the number of matches), or the whole gallery.
_METRICS: dict[str, tuple[Callable[[Ranks, PerRow, PerRow], np.ndarray], str]] = {
    "recall@K": (lambda ranks, _, cut: ranks[:, 0] <= cut, "K"),
    "precision@K": (lambda ranks, _, cut: _hits(ranks, cut) / cut, "K"),
    "ndcg@K": (_ndcg, "K"),
    "r_precision": (lambda ranks, _, cut: _hits(ranks, cut) / cut, "R"),
    "map@r": (_average_precision, "R"),
    "map": (_average_precision, "all"),
    "mrr": (lambda ranks, *_: 1 / ranks[:, 0], "all"),
    "ndcg": (_ndcg, "all"),
}
COUNTS = ("queries", "skipped")


def is_retrieval_metric(name: str) -> bool:
    """Whether `retrieval_metrics` knows this name."""
    return name in COUNTS or (not name.endswith("@K") and _family(name) in _METRICS)


def _family(name: str) -> str:
    return re.sub(r"@[1-9]\d*$", "@K", name)


@typechecked
def retrieval_metrics(
    query: Queries,
    query_labels: Names,
    gallery: Items | None = None,
    gallery_labels: Names | None = None,
    *,
    ks: Sequence[Size] = (1, 5, 10),
    include: Sequence[str] | None = None,
    distance: str = "cosine",
    query_groups: Names | None = None,
    gallery_groups: Names | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """How well each query ranks the gallery items of its own class, averaged over the queries.

    Among tied scores the negatives rank first. A query with no match is left out of the means,
    with a warning if that is most of them and `include` lacks `skipped`. Rows labelled `"unknown"`
    match nothing. Queries that are the gallery's own rows are refused.

    Args:
        query, query_labels: Embeddings, and strings or integers.
        gallery, gallery_labels: If left out, the queries are searched against each other.
        ks: The K of `recall@K` in the default set of metrics.
        include: The metrics to compute. By default `recall@K`, `r_precision`, `map@r`, `map`,
            `mrr`, `queries` and `skipped`; there are also `precision@K`, `ndcg` and `ndcg@K`.
        distance: Any of those of `pairwise_distances`.
        query_groups, gallery_groups: A camera, encounter or sequence for each row. An item with the
            query's label and the query's group is removed from its ranking.
        progress: Whether to show a bar if it takes long.

    >>> emb = jnp.array([[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]])
    >>> cfn.retrieval_metrics(emb, ["cat", "cat", "dog"], include=("map", "skipped"))
    {'map': 1.0, 'skipped': 1}
    """
    names = _names(ks, include, COUNTS)
    comparison = compare(
        query, query_labels, gallery, gallery_labels, query_groups, gallery_groups, distance
    )
    if "skipped" not in names:
        warn_if_most_are_skipped(comparison.pairing)
    return mean_metrics(comparison, names, progress)


def mean_metrics(comparison: Comparison, names: list[str], progress: bool) -> dict[str, Any]:
    """`retrieval_metrics` of checked arguments."""
    values = _per_query(comparison, [name for name in names if name not in COUNTS], progress)
    scored = int(np.count_nonzero(comparison.matches))
    results = {name: float(np.nanmean(column)) for name, column in values.items()}
    results |= {"queries": scored, "skipped": len(comparison.order) - scored}
    return {name: results[name] for name in names}


@typechecked
def per_query_metrics(
    query: Queries,
    query_labels: Names,
    gallery: Items | None = None,
    gallery_labels: Names | None = None,
    *,
    ks: Sequence[Size] = (1, 5, 10),
    include: Sequence[str] | None = None,
    distance: str = "cosine",
    query_groups: Names | None = None,
    gallery_groups: Names | None = None,
    progress: bool = True,
) -> dict[str, Float[np.ndarray, "queries"]]:
    """`retrieval_metrics` before the mean: a value for each query, or NaN if it has no match.

    >>> emb = jnp.array([[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]])
    >>> cfn.per_query_metrics(emb, [4, 4, 9])["recall@1"].tolist()
    [1.0, 1.0, nan]
    """
    names = [name for name in _names(ks, include, ()) if name not in COUNTS]
    comparison = compare(
        query, query_labels, gallery, gallery_labels, query_groups, gallery_groups, distance
    )
    return _per_query(comparison, names, progress)


def _names(ks: Sequence[Size], include: Sequence[str] | None, counts: Sequence[str]) -> list[str]:
    if include is None:
        recalls = [f"recall@{options.size('ks', k)}" for k in ks]
        return [*recalls, "r_precision", "map@r", "map", "mrr", *counts]
    names = [include] if isinstance(include, str) else list(include)
    for name in names:
        if not is_retrieval_metric(name):
            known = ", ".join([*_METRICS, *counts])
            raise ValueError(f"`include` has {name!r}, but the metrics are {known}, with K ≥ 1.")
    return names


def _per_query(comparison: Comparison, names: list[str], progress: bool) -> dict[str, np.ndarray]:
    def cut(name: str, matches: PerRow) -> PerRow:
        kind = _METRICS[_family(name)][1]
        last = int(name.split("@")[1]) if kind == "K" else len(comparison.items.labels)
        return matches if kind == "R" else np.full_like(matches, last)

    def summarise(ranks: Ranks, matches: PerRow) -> list[np.ndarray]:
        return [_METRICS[_family(name)][0](ranks, matches, cut(name, matches)) for name in names]

    values = {name: np.full(len(comparison.order), np.nan) for name in names}
    if not names:
        return values
    # A rank within the cut belongs to one of that many best matches.
    deep = [name for name in names if _family(name) not in ("recall@K", "mrr")]
    most = comparison.matches.max(keepdims=True)
    depth = max((int(np.minimum(most, cut(name, most))[0]) for name in deep), default=1)
    with progress_bar(int(np.count_nonzero(comparison.matches)), "query", progress) as bar:
        for rows, columns in map_ranks(summarise, comparison, depth):
            for name, column in zip(names, columns, strict=True):
                values[name][rows] = column
            bar.update(len(rows))
    return values
