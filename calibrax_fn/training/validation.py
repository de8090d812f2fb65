"""Scoring held-out data after each epoch."""

from collections.abc import Callable, Sequence
from typing import Any

from calibrax_fn._contract.types import typechecked
from calibrax_fn.evaluation.identities import Names, as_names
from calibrax_fn.evaluation.retrieval import is_retrieval_metric, retrieval_metrics
from calibrax_fn.evaluation.verification import global_metrics, is_global_metric
from calibrax_fn.training.embedding import embed
from calibrax_fn.training.examples import example_count
from calibrax_fn.training.state import TrainState
from calibrax_fn.training.streams import streamed_if_needed


@typechecked
def validation_callback(
    inputs: Any,
    labels: Names,
    gallery_inputs: Any = None,
    gallery_labels: Names | None = None,
    *,
    include: Sequence[str] = ("recall@1", "map@r"),
    prefix: str = "val/",
    **options: Any,
) -> Callable[[TrainState, dict[str, Any]], dict[str, Any]]:
    """An `epoch_callback` for `fit` that embeds held-out data and scores it.

    Args:
        inputs, labels: The queries.
        gallery_inputs, gallery_labels: If left out, the queries are searched against each other.
        include: Any names from `retrieval_metrics` and `global_metrics`.
        prefix: Goes before each name in the history, as in `monitor="val/map@r"`.
        **options: `distance`, `query_groups` and `gallery_groups`, for the metrics.

    >>> key = jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Identity(), None, optax.sgd(1), key=key)
    >>> cfn.validation_callback(jnp.eye(2).repeat(2, 0), ["a", "a", "b", "b"])(state, {})
    {'val/recall@1': 1.0, 'val/map@r': 1.0}
    """
    names = [include] if isinstance(include, str) else list(include)
    ranked, pooled = list(filter(is_retrieval_metric, names)), list(filter(is_global_metric, names))
    if unknown := set(names).difference(ranked, pooled):
        raise ValueError(
            f"`include` has {sorted(unknown)}, which neither `retrieval_metrics` nor "
            "`global_metrics` knows."
        )
    as_names("labels", labels, example_count(streamed_if_needed(inputs)))

    def callback(state: TrainState, metrics: dict[str, Any]) -> dict[str, Any]:
        gallery = None if gallery_inputs is None else embed(state, gallery_inputs)
        sides = embed(state, inputs), labels, gallery, gallery_labels
        results = {}
        for function, wanted in ((retrieval_metrics, ranked), (global_metrics, pooled)):
            results |= function(*sides, include=wanted, progress=False, **options) if wanted else {}
        return {prefix + name: results[name] for name in names}

    return callback
