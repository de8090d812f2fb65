"""Which (query, gallery item) pairs are positive. It depends only on the labels and groups."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Integer, Real

from calibrax_fn._contract.types import AnyArray
from calibrax_fn._evaluation.identities import (
    Names,
    as_labels,
    as_names,
    classes_in,
    codes_in,
    strangers_in,
    warn_of_look_alikes,
)
from calibrax_fn._evaluation.overlap import refuse_overlap


class Pairing(NamedTuple):
    """Encoded labels and groups. Each list holds the queries' array, then the gallery's.

    A pair with the same label and the same group is excluded: it is neither positive nor negative.
    """

    labels: list[Integer[np.ndarray, "_"]]  # Each stranger has a code of its own.
    groups: list[Integer[np.ndarray, "_"]]
    strangers: list[Bool[np.ndarray, "_"]]
    class_size: Integer[np.ndarray, "queries"]
    matches: Integer[np.ndarray, "queries"]  # `class_size` minus the excluded items.
    symmetric: bool  # The queries are the gallery.


def pair_up(
    queries: int,
    query_labels: Names,
    items: int | None,
    gallery_labels: Names | None,
    query_groups: Names | None,
    gallery_groups: Names | None,
) -> Pairing:
    """Validate and encode the labels and groups.

    `queries` and `items` are the numbers of rows. `items` is `None` if there is no gallery.
    """
    if (items is None) != (gallery_labels is None):
        raise ValueError("Give both `gallery` and `gallery_labels`, or neither.")
    if (gallery_groups is not None) != (items is not None and query_groups is not None):
        raise ValueError("Give groups for both the queries and the gallery, or for neither.")
    sizes = queries, queries if items is None else items
    labels, strangers = _encode_labels(query_labels, gallery_labels, sizes)
    if query_groups is not None:
        groups = _encode_groups(query_groups, gallery_groups, sizes)
    elif items is None:
        groups = [np.arange(queries, dtype=np.int32)] * 2
    else:
        groups = [np.full(size, side, np.int32) for side, size in enumerate(sizes)]
    both = [(a.astype(np.int64) << 32) + b for a, b in zip(labels, groups, strict=True)]
    class_size = _occurrences(*labels)
    matches = class_size - _occurrences(*both)
    if not matches.any():
        raise ValueError(
            "No query has a match: none shares its label with a gallery item that is not left "
            "out, as the query itself or as one of its group."
        )
    return Pairing(labels, groups, strangers, class_size, matches, items is None)


def pair_totals(pairing: Pairing) -> tuple[int, int]:
    """The numbers of positive and of negative ordered pairs."""
    pairs = len(pairing.labels[0]) * len(pairing.labels[1])
    return int(pairing.matches.sum()), pairs - int(pairing.class_size.sum())


def check_apart(
    pairing: Pairing, sides: Sequence[Real[AnyArray, "_ dim"]], *, by_direction: bool
) -> None:
    """Raise if the queries overlap the gallery, unless their groups exclude those pairs."""
    labels = [np.where(pairing.strangers[i], -2, pairing.labels[i]) for i in (0, 1)]
    remedy = (
        "Use queries that are not in the gallery. Or leave each one's own row out: by giving no "
        "gallery, or by giving each row's id in `query_groups` and `gallery_groups`."
    )
    refuse_overlap(sides, labels, pairing.groups, by_direction=by_direction, remedy=remedy)


def warn_if_most_are_skipped(pairing: Pairing) -> None:
    """Warn if most queries have no match. Strangers never have one, so they are not counted."""
    labelled, scored = np.count_nonzero(~pairing.strangers[0]), np.count_nonzero(pairing.matches)
    if 2 * scored < labelled:
        warnings.warn(
            f"{labelled - scored} of {labelled} queries have no match and are skipped, so the "
            f"retrieval metrics are means over only {scored}. Check the labels and groups. If "
            'that is meant, label those queries "unknown", or add "skipped" to `include`.',
            stacklevel=2,
        )


def _encode_labels(
    of_queries: Names, of_gallery: Names | None, sizes: tuple[int, int]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    if of_gallery is None:
        items = as_labels("query_labels", of_queries, sizes[0])
    else:
        items = as_labels("gallery_labels", of_gallery, sizes[1])
    classes = classes_in(items)
    codes = codes_in(classes, items, "gallery_labels")
    strangers = codes < 0
    codes[strangers] = len(classes) + np.arange(strangers.sum())
    if of_gallery is None:
        return [codes, codes], [strangers, strangers]
    queries = as_labels("query_labels", of_queries, sizes[0], known=classes)
    return [codes_in(classes, queries, "query_labels"), codes], [strangers_in(queries), strangers]


def _encode_groups(
    of_queries: Names, of_gallery: Names | None, sizes: tuple[int, int]
) -> list[np.ndarray]:
    queries = as_names("query_groups", of_queries, sizes[0])
    items = queries if of_gallery is None else as_names("gallery_groups", of_gallery, sizes[1])
    warn_of_look_alikes("groups", [*items, *queries])
    vocabulary = sorted(set(items))
    return [codes_in(vocabulary, names, "query_groups") for names in (queries, items)]


def _occurrences(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    ordered = np.sort(among)
    return ordered.searchsorted(values, "right") - ordered.searchsorted(values)
