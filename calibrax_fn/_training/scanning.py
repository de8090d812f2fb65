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
from calibrax_fn._training.step import Log, Recipe, apply_gradient, batch_gradient


class Schedule(NamedTuple):
    """Consecutive batches of an epoch."""

    number: Integer[AnyArray, "batches"]  # Counted from 1.
    rows: Integer[AnyArray, "batches batch"]
    where: Bool[AnyArray, "batches batch"]
    loaded: PyTree = None  # The batches' inputs, if they come from a stream.


def nothing_pending(state: TrainState, group: int) -> PyTree:
    """The sums of a group's gradients and losses, and how many batches they are."""
    if group == 1:
        return None
    trained = split_params(state.model, state.loss_params)[0]
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, working_dtype(x)), trained)
    return varying_like((zeros, jnp.zeros((), float), jnp.zeros((), float)), state)


def scan_batches(
    recipe: Recipe,
    group: int,
    size: int,
    state: TrainState,
    pending: PyTree,
    schedule: Schedule,
    data: tuple[PyTree, PyTree],
    usable: Bool[Array, ""] | bool,
    span: Integer[AnyArray, "2"] | None = None,
) -> tuple[TrainState, PyTree, Log]:
    """Train on the batches of a schedule, which is part or all of an epoch over `size` examples.

    With a `span`, only on those from its start to before its end; the log is zero for the others.
    One compiled program serves every span, so the host can take control as often as it likes.
    """
    optimizer, batch_size, (inputs, labels) = recipe.optimizer, schedule.rows.shape[1], data
    count = -(-size // batch_size)
    short = None if traits_of(recipe.loss).masks else last_mask(size, batch_size)
    gradient_of = with_fast_kernels(functools.partial(batch_gradient, recipe, short=short))

    def step(carry: PyTree, batch: Schedule) -> tuple[PyTree, Log]:
        state, pending = shard(recipe.layout, carry)
        data = take(inputs, batch.rows) if batch.loaded is None else batch.loaded
        # Past the barrier the step is compiled alike wherever its data came from.
        small = shard(recipe.layout, (take(labels, batch.rows), batch.where, jnp.asarray(usable)))
        data, small = jax.lax.optimization_barrier((split_along(data, 0), small))
        state, gradient, log = gradient_of(state, data, *small)
        if pending is None:
            state = apply_gradient(optimizer, state, gradient, log["loss"], ~log["skipped"])
            return (state, None), log

        def add(total: Array, x: Any) -> Array:
            return total + jnp.where(log["skipped"], 0, x).astype(total.dtype)

        def update(state: TrainState, pending: PyTree) -> PyTree:
            def mean(total: Array, like: Array) -> Array:
                return mean_of(total, pending[2].astype(total.dtype)).astype(like.dtype)

            average, value = jax.tree.map(mean, pending[:2], (gradient, log["loss"]))
            state = apply_gradient(optimizer, state, average, value, pending[2] > 0)
            return state, jax.tree.map(jnp.zeros_like, pending)

        pending = jax.tree.map(add, pending, (gradient, log["loss"], 1))
        ends_group = (batch.number % group == 0) | (batch.number == count)
        return jax.lax.cond(ends_group, update, lambda *same: same, state, pending), log

    with use_mesh(recipe.layout):
        # XLA unrolls a scan of one step, and might round it another way than a loop.
        if span is None or count == 1:
            (state, pending), log = jax.lax.scan(step, (state, pending), schedule)
        else:
            (state, pending), log = _scan_span(step, (state, pending), schedule, span)
        last = schedule.number[-1 if span is None else span[1] - 1]
        finished, position = jnp.divmod(last.astype(state.position.dtype), count)
        state = dataclasses.replace(state, epoch=state.epoch + finished, position=position)
        return shard(recipe.layout, (state, pending, log))


def _scan_span(
    step: Callable[[PyTree, Schedule], tuple[PyTree, Log]],
    carry: PyTree,
    schedule: Schedule,
    span: Integer[AnyArray, "2"],
) -> tuple[PyTree, Log]:
    """`lax.scan` between bounds that are traced."""
    if jit_is_off():
        carry, log = jax.lax.scan(step, carry, take(schedule, slice(*span.tolist())))
        around = int(span[0]), len(schedule.number) - int(span[1])
        return carry, jax.tree.map(lambda x: jnp.pad(x, [around] + [(0, 0)] * (x.ndim - 1)), log)
    # The loop needs the log's shapes beforehand, and the step is traced only once for both.
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, take(schedule, span[0]))
    blank = jax.tree.map(lambda x: jnp.zeros(schedule.number.shape + x.shape, x.dtype), shapes[1])

    def trip(index: Array, both: PyTree) -> PyTree:
        results = core.jaxpr_as_fun(traced)(*jax.tree.leaves((both[0], take(schedule, index))))
        carry, entry = jax.tree.structure(shapes).unflatten(results)
        return carry, jax.tree.map(lambda column, x: column.at[index].set(x), both[1], entry)

    return jax.lax.fori_loop(span[0], span[1], trip, (carry, blank))


def last_mask(size: int, batch_size: int) -> Bool[np.ndarray, "batch"]:
    """The rows of an epoch's last batch that are not padding."""
    return np.arange(batch_size) <= (size - 1) % batch_size
