"""Scoring held-out data after each epoch."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from calibrax_fn._contract.options import CHECKS
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._evaluation.comparison import arrange
from calibrax_fn._evaluation.identities import Names
from calibrax_fn._evaluation.pairing import check_apart, pair_up, warn_if_most_are_skipped
from calibrax_fn._evaluation.retrieval import is_retrieval_metric, mean_metrics
from calibrax_fn._evaluation.scoring import check_sides
from calibrax_fn._evaluation.verification import check_measurable, is_global_metric, pooled_metrics
from calibrax_fn._geometry.distances import keeps_lengths
from calibrax_fn._training.embedding import embed
from calibrax_fn._training.inputs.examples import as_examples, fetch
from calibrax_fn._training.inputs.streams import Stream
from calibrax_fn._training.state import TrainState

_EXAMPLES_LOADED = 8


@typechecked
def validation_callback(
    inputs: Any,
    labels: Names,
    gallery_inputs: Any = None,
    gallery_labels: Names | None = None,
    *,
    include: Sequence[str] = ("recall@1", "map@r"),
    prefix: str = "val/",
    distance: str = "cosine",
    query_groups: Names | None = None,
    gallery_groups: Names | None = None,
) -> Callable[[TrainState, dict[str, Any]], dict[str, Any]]:
    """An `epoch_callback` for `fit` that embeds held-out data and scores it.

    Whatever the metrics would refuse in these arguments is refused now. If some queries have no
    match, `skipped` counts them beside the retrieval metrics; if most have none, this warns.

    Args:
        inputs, labels: The queries.
        gallery_inputs, gallery_labels: If left out, the queries are searched against each other.
        include: Any names from `retrieval_metrics` and `global_metrics`.
        prefix: Goes before each name in the history, as in `monitor="val/map@r"`.
        distance, query_groups, gallery_groups: As for `retrieval_metrics`.

    >>> key = jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Identity(), None, optax.sgd(1), key=key)
    >>> cfn.validation_callback(jnp.eye(2).repeat(2, 0), ["a", "a", "b", "b"])(state, {})
    {'val/recall@1': 1.0, 'val/map@r': 1.0}
    """
    wanted = [include] if isinstance(include, str) else list(include)
    ranked, pooled = (list(filter(f, wanted)) for f in (is_retrieval_metric, is_global_metric))
    if unknown := set(wanted).difference(ranked, pooled):
        raise ValueError(
            f"`include` has {sorted(unknown)}, which neither `retrieval_metrics` nor "
            "`global_metrics` knows."
        )
    if not wanted:
        raise ValueError('`include` is empty: name at least one metric, such as "map@r".')
    CHECKS["distance"]("distance", distance)
    if (gallery_inputs is None) != (gallery_labels is None):
        raise ValueError("Give both `gallery_inputs` and `gallery_labels`, or neither.")
    given = [as_examples(x).inputs for x in (inputs, gallery_inputs) if x is not None]
    queries, items = as_examples(given[0]).size, as_examples(given[1]).size if given[1:] else None
    pairing = pair_up(queries, labels, items, gallery_labels, query_groups, gallery_groups)
    rows = None if items is None else _comparable_rows(*given)
    if rows is not None:
        check_apart(pairing, rows, by_direction=False)
    # If the inputs show that queries and gallery are disjoint, the embeddings are not checked, so
    # that a collapsed model cannot make validation raise.
    known_disjoint = items is None or rows is not None
    if pooled:
        check_measurable(pairing, pooled)
    if ranked and "skipped" not in wanted and not pairing.matches.all():
        warn_if_most_are_skipped(pairing)
        wanted, ranked = [*wanted, "skipped"], [*ranked, "skipped"]

    # `fit` reads the default of `names` to learn what it can monitor.
    def callback(
        state: TrainState,
        metrics: dict[str, Any],
        *,
        names: tuple[str, ...] = tuple(prefix + name for name in wanted),
    ) -> dict[str, Any]:
        query, gallery = embed(state, given[0]), None if items is None else embed(state, given[1])
        check_sides(query, gallery, distance)
        if gallery is not None and not known_disjoint:
            check_apart(pairing, (query, gallery), by_direction=not keeps_lengths(distance))
        comparison, results = arrange(query, gallery, pairing, distance), {}
        for function, some in ((mean_metrics, ranked), (pooled_metrics, pooled)):
            results |= function(comparison, some, False) if some else {}
        return {name: results[name.removeprefix(prefix)] for name in names}

    return callback


def _comparable_rows(first: Any, second: Any) -> list[np.ndarray] | None:
    """For each set, vectors that are equal where examples are. `None` if that needs all loaded."""
    if getattr(first, "transform", None) is getattr(second, "transform", None):
        sources = [x.source if isinstance(x, Stream) else x for x in (first, second)]
        if all(map(_holds_text, sources)):
            return _vectors_for_ids([list(map(str, source)) for source in sources])
        sides = [jax.tree.leaves(x, lambda node: isinstance(node, list)) for x in sources]
        numbers = all(eqx.is_array(x) and x.dtype.kind not in "OSU" for xs in sides for x in xs)
        if numbers and [x.shape[1:] for x in sides[0]] == [x.shape[1:] for x in sides[1]]:
            columns = [[np.asarray(x).reshape(len(x), -1) for x in side] for side in sides]
            return [xs[0] if len(xs) == 1 else np.hstack(xs, dtype="f4") for xs in columns]
    if (count := as_examples(first).size) != as_examples(second).size:
        return None
    some = np.linspace(0, count - 1, _EXAMPLES_LOADED, dtype=int)
    loaded = [jax.tree.leaves(fetch(side, some)) for side in (first, second)]
    return _vectors_for_ids([range(count)] * 2) if all(map(np.array_equal, *loaded)) else None


def _holds_text(source: Any) -> bool:
    return isinstance(source, list | tuple | np.ndarray) and isinstance(
        source[0], str | os.PathLike
    )


def _vectors_for_ids(sides: list[Sequence[Any]]) -> list[np.ndarray]:
    """Replace each id by a random vector, the same one wherever the id recurs."""
    codes = np.unique(np.concatenate([np.array(x, object) for x in sides]), return_inverse=True)[1]
    rows = np.random.RandomState(0).standard_normal((codes.max() + 1, 16))[codes]
    return np.split(rows, [len(sides[0])])
