"""Queries and a gallery sorted by label, so that a query's matches are adjacent columns."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer

from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.pairing import Pairing, check_apart, pair_up
from calibrax_fn._evaluation.scoring import Items, Queries, as_points, check_sides
from calibrax_fn._geometry.distances import keeps_lengths


class Side(NamedTuple):
    """The queries or the gallery. A pair with the same label and the same group is excluded."""

    points: Any
    labels: Any
    groups: Any


class Comparison(NamedTuple):
    """The sorted queries and gallery. The arrays have one entry for each sorted query."""

    queries: Side
    items: Side
    order: Integer[np.ndarray, "queries"]  # The query's index before sorting.
    first_column: Integer[np.ndarray, "queries"]  # Where its class starts in the gallery.
    class_size: Integer[np.ndarray, "queries"]
    matches: Integer[np.ndarray, "queries"]  # `class_size` minus the excluded items.
    distance: str
    pairing: Pairing  # In the caller's order, not sorted.


def compare(
    query: Queries,
    query_labels: Names,
    gallery: Items | None,
    gallery_labels: Names | None,
    query_groups: Names | None,
    gallery_groups: Names | None,
    distance: str,
) -> Comparison:
    """Validate the arguments that all metrics share, encode the labels and sort by them."""
    check_sides(query, gallery, distance)
    items = None if gallery is None else len(gallery)
    pairing = pair_up(len(query), query_labels, items, gallery_labels, query_groups, gallery_groups)
    if gallery is not None:
        check_apart(pairing, (query, gallery), by_direction=not keeps_lengths(distance))
    return arrange(query, gallery, pairing, distance)


def arrange(query: Queries, gallery: Items | None, pairing: Pairing, distance: str) -> Comparison:
    """Sort embeddings that have already been validated by label, and then by group."""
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
