"""A run of steps as one `lax.scan`, with gradients averaged over groups of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Integer, PyTree

from calibrax_fn._contract.placement import split_along, varying_like
from calibrax_fn._contract.types import AnyArray
from calibrax_fn.geometry.reductions import mean_of
from calibrax_fn.geometry.vectors import working_dtype
from calibrax_fn.losses.calling import call_loss
from calibrax_fn.losses.traits import traits_of
from calibrax_fn.training.examples import take
from calibrax_fn.training.layout import placed, within
from calibrax_fn.training.rewriting import with_fast_kernels
from calibrax_fn.training.state import TrainState, split_params
from calibrax_fn.training.step import Log, Recipe, apply_gradient, batch_gradient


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
    inputs: PyTree,
    labels: PyTree,
    usable: Bool[Array, ""] | bool,
) -> tuple[TrainState, PyTree, Log]:
    """Train on some or all of the batches of an epoch over `size` examples."""
    optimizer, batch_size = recipe.optimizer, schedule.rows.shape[1]
    count = -(-size // batch_size)
    if not traits_of(recipe.loss).masks:
        recipe = recipe._replace(loss=_with_padding_cut(recipe.loss, last_mask(size, batch_size)))
    gradient_of = with_fast_kernels(functools.partial(batch_gradient, recipe))

    def step(carry: PyTree, batch: Schedule) -> tuple[PyTree, Log]:
        state, pending = placed(recipe.layout, carry)
        data = take(inputs, batch.rows) if batch.loaded is None else batch.loaded
        # Past the barrier the step is compiled alike wherever its data came from.
        small = placed(recipe.layout, (take(labels, batch.rows), batch.where, jnp.asarray(usable)))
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

    with within(recipe.layout):
        (state, pending), log = jax.lax.scan(step, (state, pending), schedule)
        finished, position = jnp.divmod(schedule.number[-1].astype(state.position.dtype), count)
        state = dataclasses.replace(state, epoch=state.epoch + finished, position=position)
        return placed(recipe.layout, (state, pending, log))


def last_mask(size: int, batch_size: int) -> Bool[np.ndarray, "batch"]:
    return np.arange(batch_size) <= (size - 1) % batch_size


def _with_padding_cut(
    loss: Callable[..., Any], last: Bool[np.ndarray, "batch"]
) -> Callable[..., Any]:
    """Give `where` to a loss that has none, for the two masks whose shapes are known beforehand."""

    def masked(*arguments: Any, where: Bool[Array, "batch"], has_aux: bool) -> PyTree:
        whole, short = (functools.partial(call_loss, loss, *arguments, m) for m in (None, last))
        value, aux = whole() if last.all() else jax.lax.cond(where.all(), whole, short)
        return value * jnp.where(where.all() | (where == last).all(), 1, jnp.nan), aux

    return masked
