"""One epoch as one `lax.scan`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PyTree

from calibrax_fn._contract import options
from calibrax_fn._contract.placement import varying_like
from calibrax_fn._contract.types import Size, typechecked
from calibrax_fn.geometry.reductions import mean_of
from calibrax_fn.geometry.vectors import working_dtype
from calibrax_fn.losses.calling import call_loss
from calibrax_fn.losses.traits import traits_of
from calibrax_fn.samplers.batches import Batches, Sampler, shuffled
from calibrax_fn.training.convolutions import with_fast_convolutions
from calibrax_fn.training.data_checks import check_batches, check_labels
from calibrax_fn.training.examples import example_count, take
from calibrax_fn.training.state import TrainState, split_params
from calibrax_fn.training.step import Augment, Log, apply_gradient, batch_gradient


@typechecked
def make_train_epoch(
    loss: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    batch_size: Size = 128,
    accumulation_steps: Size = 1,
    sampler: Sampler | None = None,
    augment: Augment | None = None,
) -> Callable[..., tuple[TrainState, Log]]:
    """Build `train_epoch(state, inputs, labels) -> (state, log)`, already compiled.

    Args:
        loss: `loss(params, emb, labels, key)`.
        optimizer: The one that the state was made with.
        batch_size: An epoch has `ceil(examples / batch_size)` batches.
        accumulation_steps: How many batches' gradients are averaged for one update. A short last
            group is applied at the end of the epoch.
        sampler: `shuffled` by default; `class_balanced` suits pair losses.
        augment: `augment(batch, key)` returns the batch to train on.

    `log` has what a step logs, with one value per batch.

    >>> optimizer, key = optax.sgd(0.1), jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(10, 2, key=key), None, optimizer, key=key)
    >>> train_epoch = cfn.make_train_epoch(cfn.supcon_loss, optimizer, batch_size=4)
    >>> state, log = jax.jit(train_epoch)(state, jnp.eye(10), jnp.arange(10) % 2)
    >>> log["loss"].shape
    (3,)
    """
    rows = options.size("batch_size", batch_size)
    group = options.size("accumulation_steps", accumulation_steps)
    traits = traits_of(loss)
    scan = jax.jit(functools.partial(_scan, loss, optimizer, augment, group))

    def plan(state: TrainState, inputs: PyTree, labels: PyTree) -> tuple[TrainState, Batches]:
        size = example_count(inputs, labels)
        if size == 0:
            raise ValueError("`inputs` holds no examples.")
        check_labels(loss, state, inputs, labels)
        key, sampler_key = jax.random.split(state.key)
        batches = (sampler or shuffled)(sampler_key, labels, size=size, batch_size=rows)
        if not traits.masks and not options.is_traced(batches.mask):
            masks = np.asarray(batches.mask)
            if not (masks.all(1) | (masks == _last_mask(size, rows)).all(1)).all():
                raise ValueError(
                    "The sampler masks rows, as it does for a class with fewer than `per_class` "
                    "examples, but the loss, or a part of it, has no keyword `where`."
                )
        return dataclasses.replace(state, key=key), batches

    @typechecked
    def train_epoch(state: TrainState, inputs: Any, labels: Any) -> tuple[TrainState, Log]:
        return scan(*plan(state, inputs, labels), inputs, labels)

    def check_data(state: TrainState, inputs: PyTree, labels: PyTree) -> None:
        check_batches(traits, plan(state, inputs, labels)[1], labels)

    # For `fit`, which may be handed this function inside `jax.jit`, where no value is concrete.
    vars(train_epoch)["check_data"] = check_data
    return train_epoch


def _scan(
    loss: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    augment: Augment | None,
    group: int,
    state: TrainState,
    batches: Batches,
    inputs: PyTree,
    labels: PyTree,
) -> tuple[TrainState, Log]:
    count, batch_size = batches.indices.shape
    if not traits_of(loss).masks:
        loss = _with_padding_cut(loss, _last_mask(example_count(inputs), batch_size))
    gradient_of = with_fast_convolutions(functools.partial(batch_gradient, loss, augment))

    def step(carry: PyTree, batch: tuple[Array, Array, Array]) -> tuple[PyTree, Log]:
        (state, pending), (rows, where, ends_group) = carry, batch
        data = take((inputs, labels), rows)
        state, gradient, log = gradient_of(state, *data, where, batches.feasible)
        if pending is None:
            state = apply_gradient(optimizer, state, gradient, log["loss"], ~log["skipped"])
            return (state, None), log

        def add(total: Array, x: Any) -> Array:
            return total + jnp.where(log["skipped"], 0, x).astype(total.dtype)

        def update(state: TrainState, pending: PyTree) -> PyTree:
            def mean(total: Array, like: Array) -> Array:
                return mean_of(total, pending[2].astype(total.dtype)).astype(like.dtype)

            means = jax.tree.map(mean, pending[:2], (gradient, log["loss"]))
            state = apply_gradient(optimizer, state, *means, pending[2] > 0)
            return state, jax.tree.map(jnp.zeros_like, pending)

        pending = jax.tree.map(add, pending, (gradient, log["loss"], 1))
        return jax.lax.cond(ends_group, update, lambda *same: same, state, pending), log

    # The sums of a group's gradients and losses, and how many batches they are.
    pending = None
    if group > 1:
        trained = split_params(state.model, state.loss_params)[0]
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, working_dtype(x)), trained)
        pending = varying_like((zeros, jnp.zeros(()), jnp.zeros(())), state)
    done = np.arange(1, count + 1)
    schedule = batches.indices, batches.mask, (done % group == 0) | (done == count)
    (state, _), log = jax.lax.scan(step, (state, pending), schedule)
    return dataclasses.replace(state, epoch=state.epoch + 1), log


def _last_mask(size: int, batch_size: int) -> Bool[np.ndarray, "batch"]:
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
