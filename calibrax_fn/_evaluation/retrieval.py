"""Retrieval metrics, which rank the gallery separately for each query."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Distance, Size
from calibrax_fn._evaluation.comparison import Comparison, compare
from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.pairing import warn_if_most_are_skipped
from calibrax_fn._evaluation.ranks import PerRow, Ranks, map_ranks
from calibrax_fn._evaluation.scoring import Items, Queries


def _hits(ranks: Ranks, cutoff: PerRow) -> np.ndarray:
    return (ranks <= cutoff[:, None]).sum(1)


def _average_precision(ranks: Ranks, matches: PerRow, cutoff: PerRow) -> np.ndarray:
    precision = np.arange(1, ranks.shape[1] + 1) / ranks
    return precision.sum(1, where=ranks <= cutoff[:, None]) / matches


def _ndcg(ranks: Ranks, matches: PerRow, cutoff: PerRow) -> np.ndarray:
    ideal = np.cumsum(1 / np.log2(np.arange(ranks.shape[1]) + 2))[np.minimum(matches, cutoff) - 1]
    return (1 / np.log2(ranks + 1)).sum(1, where=ranks <= cutoff[:, None]) / ideal


# Each formula takes the ranks of a query's matches, their number, and the last rank that counts:
# the K in the name, R (the number of matches), or the whole gallery.
_METRICS: dict[str, tuple[Callable[[Ranks, PerRow, PerRow], np.ndarray], str]] = {
    "recall@K": (lambda ranks, _, cutoff: ranks[:, 0] <= cutoff, "K"),
    "precision@K": (lambda ranks, _, cutoff: _hits(ranks, cutoff) / cutoff, "K"),
    "ndcg@K": (_ndcg, "K"),
    "r_precision": (lambda ranks, _, cutoff: _hits(ranks, cutoff) / cutoff, "R"),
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
    distance: Distance = "cosine",
    query_groups: Names | None = None,
    gallery_groups: Names | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Measure how highly each query ranks the gallery items of its own class.

    Each metric is averaged over the queries that have a match. The others are skipped, with a
    warning if they are the majority and `include` does not list `skipped`. Among tied scores, the
    negatives rank first. An example labelled `"unknown"` matches nothing.

    Args:
        query: The query embeddings.
        query_labels: Their labels, as strings or integers.
        gallery: The embeddings to search. If omitted, each query is searched against all the other
            queries. A gallery that overlaps the queries raises `ValueError`.
        gallery_labels: The gallery's labels.
        ks: The values of K for `recall@K`, if `include` is not given.
        include: The metrics to compute. The default is `recall@K`, `r_precision`, `map@r`, `map`,
            `mrr`, `queries` and `skipped`. Also available are `precision@K`, `ndcg` and `ndcg@K`.
        distance: Any distance that `pairwise_distances` accepts.
        query_groups, gallery_groups: A camera, encounter or sequence id for each row. Items with
            both the query's label and the query's group are removed from its ranking.
        progress: Whether to show a progress bar during a long computation.

    Returns:
        A dict from each metric's name to its mean. `queries` is the number of queries that were
            scored, and `skipped` the number with no match.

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
    """Compute `retrieval_metrics` from arguments that have already been validated."""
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
    distance: Distance = "cosine",
    query_groups: Names | None = None,
    gallery_groups: Names | None = None,
    progress: bool = True,
) -> dict[str, Float[np.ndarray, "queries"]]:
    """Compute the retrieval metrics for each query, without averaging.

    The arguments are those of `retrieval_metrics`.

    Returns:
        A dict from each metric's name to an array with one value per query, which is NaN if the
            query has no match.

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
    def cutoff(name: str, matches: PerRow) -> PerRow:
        kind = _METRICS[_family(name)][1]
        last = int(name.split("@")[1]) if kind == "K" else len(comparison.items.labels)
        return matches if kind == "R" else np.full_like(matches, last)

    def summarise(ranks: Ranks, matches: PerRow) -> list[np.ndarray]:
        return [_METRICS[_family(name)][0](ranks, matches, cutoff(name, matches)) for name in names]

    values = {name: np.full(len(comparison.order), np.nan) for name in names}
    if not names:
        return values
    # Only the best `cutoff` matches can rank within the cutoff, so no other ranks are needed.
    multi_match = [name for name in names if _family(name) not in ("recall@K", "mrr")]
    most_matches = comparison.matches.max(keepdims=True)
    depth = max(
        (int(np.minimum(most_matches, cutoff(name, most_matches))[0]) for name in multi_match),
        default=1,
    )
    with progress_bar(int(np.count_nonzero(comparison.matches)), "query", progress) as bar:
        for rows, columns in map_ranks(summarise, comparison, depth):
            for name, column in zip(names, columns, strict=True):
                values[name][rows] = column
            bar.update(len(rows))
    return values
