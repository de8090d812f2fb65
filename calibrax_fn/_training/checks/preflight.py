"""Everything that `fit` can find out about a run before its first step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from calibrax_fn._contract.facts import attempt
from calibrax_fn._contract.options import jit_is_off
from calibrax_fn._geometry.distances import keeps_lengths
from calibrax_fn._training.checks.data import check_batches, check_finite, check_labels
from calibrax_fn._training.checks.probes import loss_facts
from calibrax_fn._training.inputs.examples import Examples, fetch, take
from calibrax_fn._training.inputs.streams import Stream
from calibrax_fn._training.optimizers import check_optimizer
from calibrax_fn._training.plan import Found, check_drawn, draw_batches, find_plan
from calibrax_fn._training.sharding.layout import override_caller_mesh, shard
from calibrax_fn._training.state import TrainState


class Checked(NamedTuple):
    """The state and the data, on their devices once and for all, and what is known of the epoch."""

    state: TrainState
    examples: Examples
    found: Found
    metrics: list[str] | None  # What an epoch reports, if that is known.


def preflight(train_epoch: Callable[..., Any], state: TrainState, examples: Examples) -> Checked:
    """Refuse what would fail or be wrong, and warn of batches that teach nothing."""
    streamed = isinstance(examples.inputs, Stream)
    in_memory = jax.device_put((None if streamed else examples.inputs, examples.labels))
    check_finite(*in_memory)
    found, metrics = find_plan(train_epoch, state, examples), None
    if (plan := found.plan) is not None:
        check_optimizer(state.opt_state)
        with override_caller_mesh(plan.recipe.layout, state):
            batches = draw_batches(plan, state, found.examples)[1]
            check_drawn(plan, batches, found.examples.size)
            state, in_memory = shard(plan.recipe.layout, (state, in_memory))
            inputs, labels, _ = found.examples
            check_labels(plan.recipe.loss, state, inputs, labels)
            batch = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(
                    (plan.batch_size, *x.shape[1:]), jax.typeof(x).dtype
                ),
                (fetch(inputs, np.zeros(1, int)), take(labels, slice(1))),
            )
            trace = functools.partial(loss_facts, plan.recipe, state, *batch)
            traced = None if jit_is_off() else attempt(trace)
        facts, names = traced or ([], [])
        check_batches(facts, batches, labels)
        if traced and found.bare:
            metrics = ["epoch", "loss", "grad_norm", "skipped", *(f"loss/{name}" for name in names)]
        measures = [fact["distance"] for fact in facts if fact.get("distance")]
        found = found._replace(keeps_lengths=any(map(keeps_lengths, measures)))
    inputs = examples.inputs if streamed else in_memory[0]
    return Checked(state, Examples(inputs, in_memory[1], examples.size), found, metrics)
