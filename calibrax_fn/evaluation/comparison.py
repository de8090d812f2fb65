"""Queries and a gallery put in order of label, so that a query's matches are one run of columns."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer

from calibrax_fn.evaluation.identities import Names, as_names, codes_in
from calibrax_fn.evaluation.scoring import Items, Queries, as_points, check_sides


class Side(NamedTuple):
    """The queries or the gallery. A pair with equal label and equal group is left out."""

    points: Any
    labels: Any
    groups: Any


class Comparison(NamedTuple):
    """Both sides, and for each query in its new place: where it came from, and its matches."""

    queries: Side
    items: Side
    order: Integer[np.ndarray, "queries"]
    first_column: Integer[np.ndarray, "queries"]
    class_size: Integer[np.ndarray, "queries"]
    matches: Integer[np.ndarray, "queries"]  # The class's size, less what is left out.
    distance: str
    symmetric: bool  # The queries are the gallery.


def compare(
    query: Queries,
    query_labels: Names,
    gallery: Items | None,
    gallery_labels: Names | None,
    query_groups: Names | None,
    gallery_groups: Names | None,
    distance: str,
) -> Comparison:
    """Check, encode and order the arguments that all metrics share."""
    check_sides(query, gallery, distance)
    if (gallery is None) != (gallery_labels is None):
        raise ValueError("Give both `gallery` and `gallery_labels`, or neither.")
    if (gallery_groups is not None) != (gallery is not None and query_groups is not None):
        raise ValueError("Give groups for both the queries and the gallery, or for neither.")
    sizes = len(query), len(query if gallery is None else gallery)
    labels = _encode("labels", query_labels, gallery_labels, sizes)
    if query_groups is not None:
        groups = _encode("groups", query_groups, gallery_groups, sizes)
    elif gallery is None:
        groups = [np.arange(len(query), dtype=np.int32)] * 2
    else:
        groups = [np.full(size, side, np.int32) for side, size in enumerate(sizes)]

    orders = [np.lexsort(side) for side in zip(groups, labels, strict=True)]
    ordered = None if gallery is None else np.asarray(gallery)[orders[1]]
    points = as_points(np.asarray(query)[orders[0]], ordered, distance)
    queries, items = (
        Side(points[i], labels[i][order], groups[i][order]) for i, order in enumerate(orders)
    )
    first, size = _runs(items.labels, queries.labels)
    both = [(side.labels.astype(np.int64) << 32) + side.groups for side in (items, queries)]
    matches = size - _runs(*both)[1]
    if not matches.any():
        raise ValueError(
            "No query has a match: none shares its label with a gallery item that is not left "
            "out, as the query itself or as one of its group."
        )
    return Comparison(queries, items, orders[0], first, size, matches, distance, gallery is None)


def _encode(
    what: str, of_queries: Names, of_gallery: Names | None, sizes: tuple[int, int]
) -> list[np.ndarray]:
    queries = as_names(f"query_{what}", of_queries, sizes[0])
    items = queries if of_gallery is None else as_names(f"gallery_{what}", of_gallery, sizes[1])
    vocabulary = sorted(set(items))
    return [codes_in(vocabulary, names, f"query_{what}") for names in (queries, items)]


def _runs(ordered: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each value's run starts in `ordered`, and its length."""
    first = np.searchsorted(ordered, values)
    return first, np.searchsorted(ordered, values, "right") - first
