"""Queries and a gallery put in order of label, so that a query's matches are one run of columns."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer

from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.pairing import Pairing, check_apart, pair_up
from calibrax_fn._evaluation.scoring import Items, Queries, as_points, check_sides
from calibrax_fn._geometry.distances import keeps_lengths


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
    pairing: Pairing  # In the rows' given order.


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
    items = None if gallery is None else len(gallery)
    pairing = pair_up(len(query), query_labels, items, gallery_labels, query_groups, gallery_groups)
    if gallery is not None:
        check_apart(pairing, (query, gallery), by_direction=not keeps_lengths(distance))
    return arrange(query, gallery, pairing, distance)


def arrange(query: Queries, gallery: Items | None, pairing: Pairing, distance: str) -> Comparison:
    """Put checked embeddings in order of label."""
    labels, groups = pairing.labels, pairing.groups
    orders = [np.lexsort(side) for side in zip(groups, labels, strict=True)]
    ordered = None if gallery is None else np.asarray(gallery)[orders[1]]
    points = as_points(np.asarray(query)[orders[0]], ordered, distance)
    queries, items = (
        Side(points[i], labels[i][order], groups[i][order]) for i, order in enumerate(orders)
    )
    first = np.searchsorted(items.labels, queries.labels)
    size, matches = pairing.class_size[orders[0]], pairing.matches[orders[0]]
    return Comparison(queries, items, orders[0], first, size, matches, distance, pairing)
