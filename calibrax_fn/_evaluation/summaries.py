"""Per-class means and confidence intervals of per-query results."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Real

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray, Key, Scalar, Size
from calibrax_fn._evaluation.identities import UNKNOWN, Name, Names, as_labels, classes_in, codes_in

PerQuery = Mapping[str, Real[AnyArray, "queries"]]

_confidence = options.number("between 0 and 1", lambda x: (x > 0) & (x < 1))


@typechecked
def per_class_metrics(per_query: PerQuery, query_labels: Names) -> dict[Name, dict[str, Any]]:
    """Average per-query metrics within each class.

    Args:
        per_query: The result of `per_query_metrics`.
        query_labels: The label of each query.

    Returns:
        For each label, the mean of each metric and, under `queries`, the number of queries that
            were scored. A class whose queries were all skipped is omitted, as `"unknown"` always
            is.

    >>> cfn.per_class_metrics({"map": np.array([1.0, 0.5, np.nan])}, ["cat", "cat", "dog"])
    {'cat': {'map': 0.75, 'queries': 2}}
    """
    classes, sums, counts = _sums_by(per_query, "query_labels", query_labels)
    return {
        label: dict(zip(per_query, (row / count).tolist(), strict=True)) | {"queries": int(count)}
        for label, row, count in zip(classes, sums, counts, strict=True)
    }


@typechecked
def bootstrap_intervals(
    per_query: PerQuery,
    *,
    key: Key,
    clusters: Names | None = None,
    confidence: Scalar = 0.95,
    resamples: Size = 2000,
) -> dict[str, tuple[float, float]]:
    """Estimate a percentile bootstrap confidence interval for the mean of each metric.

    The queries are resampled, and the gallery is held fixed.

    Args:
        per_query: The result of `per_query_metrics`.
        key: The random key for resampling.
        clusters: An id for each query, to resample whole clusters. Queries of one class tend to
            fail together, so pass the labels to estimate how the result generalises to other
            classes.
        confidence: The confidence level.
        resamples: The number of bootstrap samples.

    Returns:
        A dict from each metric's name to its interval `(low, high)`.

    >>> per_query = {"map": np.linspace(0.5, 1, 100)}
    >>> low, high = cfn.bootstrap_intervals(per_query, key=jax.random.key(0))["map"]
    >>> low < 0.75 < high
    True
    """
    tail = (1 - _confidence("confidence", confidence)) / 2
    _, sums, counts = _sums_by(per_query, "clusters", clusters)
    if len(counts) < 2:
        raise ValueError("An interval needs at least two scored queries, or two clusters of them.")
    random = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))
    means = []
    for _ in range(options.size("resamples", resamples)):
        times = np.bincount(random.integers(len(counts), size=len(counts)), minlength=len(counts))
        means.append(times @ sums / (times @ counts))
    low, high = np.quantile(means, [tail, 1 - tail], axis=0).tolist()
    return dict(zip(per_query, zip(low, high, strict=True), strict=True))


def _sums_by(
    per_query: PerQuery, argument: str, ids: Names | None
) -> tuple[list[Name], np.ndarray, np.ndarray]:
    """The ids that have scored queries, with their `(ids, metrics)` sums and their counts."""
    values = np.stack([np.asarray(column, float) for column in per_query.values()], 1)
    scored = np.flatnonzero(~np.isnan(values).any(1))
    names = range(len(values)) if ids is None else as_labels(argument, ids, len(values))
    names = [names[row] for row in scored]
    vocabulary = classes_in(names) + [UNKNOWN] * (UNKNOWN in names)
    codes = codes_in(vocabulary, names, argument)
    sums = np.stack([np.bincount(codes, column) for column in values[scored].T], 1)
    return vocabulary, sums, np.bincount(codes)
