"""The checks that `fit` makes before the first step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from calibrax_fn._contract.facts import Facts, attempt
from calibrax_fn._contract.options import jit_is_off
from calibrax_fn._geometry.distances import keeps_lengths
from calibrax_fn._training.checks.data import check_batches, check_finite, check_labels
from calibrax_fn._training.checks.probes import loss_facts
from calibrax_fn._training.inputs.examples import Examples, fetch, take
from calibrax_fn._training.inputs.streams import Stream
from calibrax_fn._training.optimizers import check_optimizer
from calibrax_fn._training.plan import EpochPlan, FoundEpoch, check_sampled, draw_batches, find_plan
from calibrax_fn._training.sharding.layout import override_caller_mesh, shard
from calibrax_fn._training.state import TrainState


class Checked(NamedTuple):
    """The state and the data, moved to their devices, and what is known of the epoch."""

    state: TrainState
    examples: Examples
    found: FoundEpoch
    metrics: list[str] | None  # What an epoch reports, if that is known.


def preflight(train_epoch: Callable[..., Any], state: TrainState, examples: Examples) -> Checked:
    """Refuse a run that would fail, and warn of batches that the loss cannot learn from."""
    streamed = isinstance(examples.inputs, Stream)
    in_memory = jax.device_put((None if streamed else examples.inputs, examples.labels))
    check_finite(*in_memory)
    found, metrics = find_plan(train_epoch, state, examples), None
    if (plan := found.plan) is not None:
        check_optimizer(state.opt_state)
        inputs, labels, size = found.examples
        with override_caller_mesh(plan.config.layout, state):
            batches = draw_batches(plan, state, found.examples)[1]
            check_sampled(plan, batches, size)
            state = shard(plan.config.layout, state)
            # A wrapper may compute on the data under a mesh of its own, which ours would not match.
            in_memory = shard(plan.config.layout, in_memory) if found.is_unwrapped else in_memory
            check_labels(plan.config.loss, state, inputs, labels)
            traced = _trace_loss(plan, state, found.examples)
        facts, names = traced or ([], [])
        check_batches(facts, batches, labels)
        if traced and found.is_unwrapped:
            metrics = ["epoch", "loss", "grad_norm", "skipped", *(f"loss/{name}" for name in names)]
        distances = [fact["distance"] for fact in facts if fact.get("distance")]
        found = found._replace(keeps_lengths=any(map(keeps_lengths, distances)))
    inputs = examples.inputs if streamed else in_memory[0]
    return Checked(state, Examples(inputs, in_memory[1], examples.size), found, metrics)


def _trace_loss(
    plan: EpochPlan, state: TrainState, examples: Examples
) -> tuple[Facts, list[str]] | None:
    """The loss's facts and metric names on a full batch, or `None` if it cannot be traced."""

    def batch_like(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((plan.batch_size, *leaf.shape[1:]), jax.typeof(leaf).dtype)

    first = fetch(examples.inputs, np.zeros(1, int)), take(examples.labels, slice(1))
    trace = functools.partial(loss_facts, plan.config, state, *jax.tree.map(batch_like, first))
    return None if jit_is_off() else attempt(trace)
