"""A run of steps as one `lax.scan`, with gradients averaged over groups of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Bool, Integer, PyTree

from calibrax_fn._backend.rewriting import with_fast_kernels
from calibrax_fn._contract.options import jit_is_off
from calibrax_fn._contract.placement import split_along, varying_like
from calibrax_fn._contract.types import AnyArray
from calibrax_fn._geometry.reductions import mean_of
from calibrax_fn._geometry.vectors import working_dtype
from calibrax_fn._losses.transforms.traits import traits_of
from calibrax_fn._training.inputs.examples import take
from calibrax_fn._training.sharding.layout import shard, use_mesh
from calibrax_fn._training.state import TrainState, split_params
from calibrax_fn._training.step import Log, StepConfig, apply_gradient, batch_gradient


class BatchRange(NamedTuple):
    """Consecutive batches of an epoch."""

    number: Integer[AnyArray, "batches"]  # Counted from 1.
    rows: Integer[AnyArray, "batches batch"]
    where: Bool[AnyArray, "batches batch"]
    loaded: PyTree = None  # The batches' inputs, if they come from a stream.


def empty_accumulator(state: TrainState, accumulation_steps: int) -> PyTree:
    """Zeros for gradient accumulation: the summed gradients, the summed loss and a batch count."""
    if accumulation_steps == 1:
        return None
    trained = split_params(state.model, state.loss_params)[0]
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, working_dtype(x)), trained)
    return varying_like((zeros, jnp.zeros((), float), jnp.zeros((), float)), state)


def scan_batches(
    config: StepConfig,
    accumulation_steps: int,
    size: int,
    state: TrainState,
    accumulator: PyTree,
    batches: BatchRange,
    data: tuple[PyTree, PyTree],
    feasible: Bool[Array, ""] | bool,
    span: Integer[AnyArray, "2"] | None = None,
) -> tuple[TrainState, PyTree, Log]:
    """Train on a range of batches, which is part or all of an epoch over `size` examples.

    With `span=(start, stop)`, only those batches are trained on; the log is zero for the others.
    One compiled program serves every span, so the host can take control as often as it likes.
    """
    optimizer, batch_size, (inputs, labels) = config.optimizer, batches.rows.shape[1], data
    count = -(-size // batch_size)
    static_mask = None if traits_of(config.loss).masks else last_mask(size, batch_size)
    gradient_of = with_fast_kernels(
        functools.partial(batch_gradient, config, last_mask=static_mask)
    )

    def step(carry: PyTree, batch: BatchRange) -> tuple[PyTree, Log]:
        state, accumulator = shard(config.layout, carry)
        data = take(inputs, batch.rows) if batch.loaded is None else batch.loaded
        # The barrier makes XLA compile the step alike for streamed and in-memory data.
        rest = shard(config.layout, (take(labels, batch.rows), batch.where, jnp.asarray(feasible)))
        data, rest = jax.lax.optimization_barrier((split_along(data, 0), rest))
        state, gradient, log = gradient_of(state, data, *rest)
        if accumulator is None:
            state = apply_gradient(optimizer, state, gradient, log["loss"], ~log["skipped"])
            return (state, None), log

        def add(total: Array, x: Any) -> Array:
            return total + jnp.where(log["skipped"], 0, x).astype(total.dtype)

        def update(state: TrainState, accumulator: PyTree) -> PyTree:
            def mean(total: Array, like: Array) -> Array:
                return mean_of(total, accumulator[2].astype(total.dtype)).astype(like.dtype)

            average, value = jax.tree.map(mean, accumulator[:2], (gradient, log["loss"]))
            state = apply_gradient(optimizer, state, average, value, accumulator[2] > 0)
            return state, jax.tree.map(jnp.zeros_like, accumulator)

        accumulator = jax.tree.map(add, accumulator, (gradient, log["loss"], 1))
        should_update = (batch.number % accumulation_steps == 0) | (batch.number == count)
        return jax.lax.cond(should_update, update, lambda *same: same, state, accumulator), log

    with use_mesh(config.layout):
        # XLA unrolls a scan of one step, and might round it another way than a loop.
        if span is None or count == 1:
            (state, accumulator), log = jax.lax.scan(step, (state, accumulator), batches)
        else:
            (state, accumulator), log = _scan_span(step, (state, accumulator), batches, span)
        last = batches.number[-1 if span is None else span[1] - 1]
        finished, position = jnp.divmod(last.astype(state.position.dtype), count)
        state = dataclasses.replace(state, epoch=state.epoch + finished, position=position)
        return shard(config.layout, (state, accumulator, log))


def _scan_span(
    step: Callable[[PyTree, BatchRange], tuple[PyTree, Log]],
    carry: PyTree,
    batches: BatchRange,
    span: Integer[AnyArray, "2"],
) -> tuple[PyTree, Log]:
    """`lax.scan` between bounds that are traced."""
    if jit_is_off():
        carry, log = jax.lax.scan(step, carry, take(batches, slice(*span.tolist())))
        around = int(span[0]), len(batches.number) - int(span[1])
        return carry, jax.tree.map(lambda x: jnp.pad(x, [around] + [(0, 0)] * (x.ndim - 1)), log)
    # The loop needs the log's shapes beforehand, and the step is traced only once for both.
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, take(batches, span[0]))
    blank = jax.tree.map(lambda x: jnp.zeros(batches.number.shape + x.shape, x.dtype), shapes[1])

    def body(index: Array, carry_and_log: PyTree) -> PyTree:
        results = core.jaxpr_as_fun(traced)(
            *jax.tree.leaves((carry_and_log[0], take(batches, index)))
        )
        carry, entry = jax.tree.structure(shapes).unflatten(results)
        return carry, jax.tree.map(
            lambda column, x: column.at[index].set(x), carry_and_log[1], entry
        )

    return jax.lax.fori_loop(span[0], span[1], body, (carry, blank))


def last_mask(size: int, batch_size: int) -> Bool[np.ndarray, "batch"]:
    """The rows of an epoch's last batch that are not padding."""
    return np.arange(batch_size) <= (size - 1) % batch_size
