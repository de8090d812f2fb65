"""Curves and histograms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn._decisions.gallery import Gallery
from calibrax_fn._decisions.open_set import query_outcomes, rates_at
from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.retrieval import retrieval_metrics
from calibrax_fn._evaluation.scoring import Items, Queries
from calibrax_fn._training.history import best_epoch
from calibrax_fn.plots._canvas import (
    GREY,
    RIGHT,
    WRONG,
    add_legend,
    grid_of_axes,
    literal,
    one_axes,
)


@typechecked
def training_curves(
    history: Sequence[Mapping[str, Any]], metrics: Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """Plot each metric against the epoch in a panel of its own, and mark the best epoch.

    Args:
        history: The history that `fit` returns.
        metrics: The names to plot. By default, every metric whose value is a float.
        axes: One axes for each metric. By default a new figure is made.
    """
    present = {k: None for entry in history for k, v in entry.items() if isinstance(v, float)}
    names = list(present) if metrics is None else [metrics] if isinstance(metrics, str) else metrics
    if not names or not all(any(name in entry for entry in history) for name in names):
        raise ValueError(f"Cannot plot {list(names)} from a history that has {list(present)}.")
    panels = grid_of_axes(axes, (1, len(names)), (3.6, 3))[0]
    best = best_epoch([dict(entry) for entry in history])
    for ax, name in zip(panels, names, strict=True):
        points = [(entry["epoch"], entry[name]) for entry in history if name in entry]
        ax.plot(*zip(*points, strict=True), marker=".")
        if best is not None:
            add_legend(ax, [ax.axvline(best, color=GREY, linestyle=":")], ["best epoch"])
        ax.title.set(**literal(name))
        ax.set_xlabel("epoch")
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return panels


@typechecked
def score_histograms(
    gallery: Gallery, query: Queries, labels: Names, *, bins: Size = 40, ax: Axes | None = None
) -> Axes:
    """Plot histograms of the queries' best scores, and the gallery's threshold.

    There is one histogram for known queries that are classified correctly, one for those classified
    wrongly, and one for unknown queries. Queries whose best match is a gallery item labelled
    `"unknown"` are rejected at any score, and get a fourth. Each histogram sums to 1.
    """
    outcomes, ax = query_outcomes(gallery, query, labels), one_axes(ax)
    edges = np.histogram_bin_edges(outcomes.scores, options.size("bins", bins)).tolist()
    kinds = [
        ("right class", outcomes.correct, RIGHT),
        ("wrong class", outcomes.acceptable & outcomes.enrolled & ~outcomes.correct, WRONG),
        ("unknown class", outcomes.acceptable & ~outcomes.enrolled, GREY),
        ("matches a stranger", ~outcomes.acceptable, "#E69F00"),
    ]
    for name, where, colour in kinds:
        if count := where.sum():
            shares = np.histogram(outcomes.scores[where], edges)[0] / count
            ax.stairs(shares, edges, fill=True, alpha=0.5, color=colour, label=f"{name} ({count})")
    if np.isfinite(gallery.threshold):
        ax.axvline(gallery.threshold, color="black", label=f"threshold {gallery.threshold:.3g}")
    score = "cosine similarity" if gallery.distance == "cosine" else f"−{gallery.distance} distance"
    ax.set(xlabel=f"best score ({score})", ylabel="share of queries")
    ax.legend()
    return ax


@typechecked
def precision_recall(
    gallery: Gallery, query: Queries, labels: Names, *, ax: Axes | None = None
) -> Axes:
    """Plot `precision` against `known_accuracy` over all thresholds, and mark the gallery's."""
    outcomes, ax = query_outcomes(gallery, query, labels), one_axes(ax)
    curve, point = (
        rates_at(outcomes, t) for t in (np.unique(outcomes.scores), np.array([gallery.threshold]))
    )
    (line,) = ax.plot(curve["known_accuracy"], curve["precision"])
    if np.isfinite(gallery.threshold):
        name = f"threshold {gallery.threshold:.3g}"
        ax.plot(
            point["known_accuracy"], point["precision"], "o", color=line.get_color(), label=name
        )
        ax.legend(loc="lower left")
    ax.set(xlabel="recall (known queries named rightly)", ylabel="precision", xlim=(0, 1.02))
    return ax


@typechecked
def cmc(
    query: Queries,
    query_labels: Names,
    gallery: Items | None = None,
    gallery_labels: Names | None = None,
    *,
    max_rank: Size = 20,
    ax: Axes | None = None,
    **metric_options: Any,
) -> Axes:
    """Plot the cumulative match characteristic: `recall@K` for K from 1 to `max_rank`.

    The other arguments, including `metric_options`, are those of `retrieval_metrics`.
    """
    ranks = range(1, options.size("max_rank", max_rank) + 1)
    names = [f"recall@{k}" for k in ranks]
    sides = query, query_labels, gallery, gallery_labels
    found = retrieval_metrics(*sides, include=[*names, "skipped"], **metric_options)
    ax = one_axes(ax)
    ax.plot(ranks, [found[name] for name in names], marker=".")
    skipped = f"\n({found['skipped']} of {len(query)} have none, and are skipped)"
    ylabel = "queries with a match in the first K" + (skipped if found["skipped"] else "")
    ax.set(xlabel="rank K", ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
