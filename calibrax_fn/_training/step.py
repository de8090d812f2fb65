"""One batch: its gradient, and the optimiser's update."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from calibrax_fn._backend.rewriting import with_fast_kernels
from calibrax_fn._contract.options import is_traced, jit_is_off, nan_unless, size
from calibrax_fn._contract.placement import split_along, varying_like
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size, Where
from calibrax_fn._geometry.vectors import working_dtype
from calibrax_fn._losses.params.marks import NEW_PARAMS, roles
from calibrax_fn._losses.transforms.calling import call_loss, finite_where_masked
from calibrax_fn._losses.transforms.traits import traits_of
from calibrax_fn._training.checks.data import check_labels
from calibrax_fn._training.inputs.examples import as_examples
from calibrax_fn._training.loss_state import carried, check_updates
from calibrax_fn._training.model.forward import forward
from calibrax_fn._training.model.mixed_precision import check_compute_dtype
from calibrax_fn._training.optimizers import (
    Optimizer,
    check_optimizer,
    check_weights,
    optimizer_update,
)
from calibrax_fn._training.sharding.layout import Layout, check_tables, make_layout, shard, use_mesh
from calibrax_fn._training.state import TrainState, optimizer_step, packed, split_params, unpacked

Log: TypeAlias = dict[str, Array]
Augment: TypeAlias = Callable[[Any, Any], Any]


class StepConfig(NamedTuple):
    """The options that define a training step."""

    loss: Callable[..., Any]
    optimizer: Optimizer
    augment: Augment | None
    micro_batch_size: int | None
    compute_dtype: Any
    layout: Layout


def make_step_config(
    loss: Callable[..., Any],
    optimizer: Optimizer,
    augment: Augment | None,
    micro_batch_size: Size | None,
    compute_dtype: Any,
    layout: Layout,
) -> StepConfig:
    """Check the options of a step."""
    micro_batch, dtype = (
        size("micro_batch_size", micro_batch_size),
        check_compute_dtype(compute_dtype),
    )
    return StepConfig(loss, optimizer, augment, micro_batch, dtype, layout)


@typechecked
def make_train_step(
    loss: Callable[..., Any],
    optimizer: Optimizer,
    *,
    augment: Augment | None = None,
    micro_batch_size: Size | None = None,
    compute_dtype: Any = None,
    mesh: jax.sharding.Mesh | None = None,
    shard_classes: bool = False,
) -> Callable[..., tuple[TrainState, Log]]:
    """Build `step(state, inputs, labels, *, where=None) -> (state, log)`, already compiled.

    `log` has `"loss"`, `"grad_norm"`, `"skipped"` and the loss's own metrics as `"loss/<name>"`. A
    batch whose loss or gradient is not finite is skipped: only the key advances. The options are
    those of `make_train_epoch`.

    >>> optimizer, key = optax.sgd(0.1), jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optimizer, key=key)
    >>> step = cfn.make_train_step(cfn.supcon_loss, optimizer)
    >>> state, log = step(state, jnp.eye(3), jnp.array([0, 0, 1]))
    >>> int(state.step), bool(log["skipped"])
    (1, False)
    """
    layout = make_layout(mesh, shard_classes)
    config = make_step_config(loss, optimizer, augment, micro_batch_size, compute_dtype, layout)

    @functools.partial(jax.jit, static_argnums=4)
    def compiled(
        state: TrainState, inputs: PyTree, labels: PyTree, where: Where, static_mask: Any
    ) -> tuple[TrainState, Log]:
        mask = where if static_mask is None else np.array(static_mask)
        with use_mesh(layout):
            if mask is not None:
                inputs = jax.tree.map(lambda rows: finite_where_masked(rows, mask), inputs)
            gradient_of = with_fast_kernels(functools.partial(batch_gradient, config, where=mask))
            state, gradient, log = gradient_of(state, inputs, labels)
            state = apply_gradient(optimizer, state, gradient, log["loss"], ~log["skipped"])
            return shard(layout, (state, log))

    @typechecked
    def step(
        state: TrainState, inputs: Any, labels: Any, *, where: Where = None
    ) -> tuple[TrainState, Log]:
        inputs, labels, _ = as_examples(inputs, labels)
        check_labels(loss, state, inputs, labels, where)
        check_tables(layout, state.loss_params)
        state = shard(layout, state)
        if where is None or is_traced(where) or traits_of(loss).masks:
            return compiled(state, inputs, labels, where, None)
        # A loss with no `where` gets only the unmasked rows, so the mask has to be static.
        return compiled(state, inputs, labels, None, tuple(where.tolist()))

    return step


def batch_gradient(
    config: StepConfig,
    state: TrainState,
    inputs: PyTree,
    labels: PyTree,
    where: Where,
    feasible: Bool[Array, ""] | bool = True,
    last_mask: Bool[np.ndarray, "batch"] | None = None,
) -> tuple[TrainState, PyTree, Log]:
    """The gradient and the log, with the state's key, statistics and loss state advanced.

    `last_mask` is the mask of an epoch's last batch, for a loss that takes no traced `where`.
    Unless `feasible`, the loss is NaN, so that the batch is skipped.
    """
    key, augment_key, model_key, loss_key = jax.random.split(state.key, 4)
    inputs = split_along(inputs, 0)
    inputs = inputs if config.augment is None else config.augment(inputs, augment_key)
    trained, fixed_params = split_params(state.model, state.loss_params)
    step = optimizer_step(state)
    check_optimizer(state.opt_state)
    check_weights(trained, state.remainders)

    def objective(trained: PyTree) -> tuple[Array, PyTree]:
        params = eqx.combine(trained, fixed_params)
        emb, model_state = forward(
            state,
            params["model"],
            inputs,
            model_key,
            inference=False,
            compute_dtype=config.compute_dtype,
            micro_batch_size=config.micro_batch_size,
        )
        call = functools.partial(
            call_loss, config.loss, emb=emb, labels=labels, key=loss_key, optimizer_step=step
        )
        score = functools.partial(_loss_and_aux, call, params["loss"])
        value, aux = (
            score(where) if last_mask is None else _full_or_last_batch(score, where, last_mask)
        )
        return value * nan_unless(feasible, value.dtype), (packed(model_state), *aux)

    (value, (model_state, loss_params, aux)), gradient = jax.value_and_grad(
        objective, has_aux=True
    )(trained)
    squares = (jnp.square(x.astype(working_dtype(x))).sum() for x in jax.tree.leaves(gradient))
    norm = jnp.sqrt(sum(squares, jnp.zeros((), float)))
    finite = jnp.isfinite(value) & jnp.isfinite(norm)
    _check_static_leaves(state.model_state, model_state)
    mutable = [not role.frozen for role in roles(state.model_state)]
    state = dataclasses.replace(
        state,
        key=key,
        model_state=_replace_if(finite, model_state, state.model_state, mutable),
        loss_params=_replace_if(finite, loss_params, state.loss_params, carried(state.loss_params)),
    )
    metrics = {f"loss/{name}": metric for name, metric in aux.items()}
    return state, gradient, {"loss": value, "grad_norm": norm, "skipped": ~finite, **metrics}


def _loss_and_aux(
    call: Callable[..., tuple[Array, Any]], params: PyTree, where: Where
) -> tuple[Array, tuple[PyTree, Log]]:
    """The loss, its parameters with their new state, and its metrics."""
    value, aux = call(params, where=where)
    if value.ndim:
        raise ValueError(f"The loss must be a scalar to train on, but has shape {value.shape}.")

    def update(params: PyTree) -> PyTree:
        return call(params, where=where)[1].get(NEW_PARAMS, params)

    has_state = NEW_PARAMS in aux or any(role.state for role in roles(params))
    if has_state and not jit_is_off():
        check_updates(params, update)
    new_params = packed(aux.pop(NEW_PARAMS, params))
    return value, (new_params, jax.tree.map(jnp.asarray, aux))


def _full_or_last_batch(
    score: Callable[[Where], PyTree], where: Any, last_mask: Bool[np.ndarray, "batch"]
) -> PyTree:
    """For a loss with no `where`, branch between the two static masks that an epoch can have."""
    branches = [functools.partial(score, mask) for mask in (None, last_mask)]
    value, aux = branches[0]() if last_mask.all() else jax.lax.cond(where.all(), *branches)
    return value * nan_unless(where.all() | (where == last_mask).all(), value.dtype), aux


def _check_static_leaves(old: PyTree, new: PyTree) -> None:
    """Refuse a model's state in which a Python number changes, since only arrays are carried."""
    before, after = (
        [leaf for leaf in jax.tree.leaves(unpacked(tree)) if not eqx.is_array(leaf)]
        for tree in (old, new)
    )
    if before != after:
        raise ValueError(
            f"Only the arrays in `model_state` can change, but its other leaves {before} became "
            f"{after}. Start such a value as an array, as in `jnp.array(0)`."
        )


def apply_gradient(
    optimizer: Optimizer,
    state: TrainState,
    gradient: PyTree,
    value: Array,
    should_update: Bool[Array, ""],
) -> TrainState:
    """The state after one optimiser step or, unless `should_update`, unchanged."""
    trained, fixed_params = split_params(state.model, state.loss_params)

    def update(before: PyTree) -> PyTree:
        return _replace_if(True, optimizer_update(optimizer, gradient, value, before), before)

    # A branch lets XLA update in place, where a select would make it copy every array.
    before = varying_like((trained, state.remainders, state.opt_state), (gradient, should_update))
    trained, remainders, opt_state = jax.lax.cond(should_update, update, lambda same: same, before)
    params = packed(eqx.combine(trained, fixed_params))
    return dataclasses.replace(
        state,
        model=params["model"],
        loss_params=params["loss"],
        opt_state=opt_state,
        remainders=remainders,
        step=state.step + should_update.astype(state.step.dtype),
    )


def _replace_if(
    should_update: Bool[Array, ""] | bool,
    new: PyTree,
    old: PyTree,
    mutable: list[bool] | None = None,
) -> PyTree:
    """`old`, with its mutable leaves taken from `new` if it should be updated. Dtypes stay."""
    leaves, structure = jax.tree.flatten(old)
    fresh = [jnp.asarray(leaf) for leaf in jax.tree.leaves(new)]
    if [x.shape for x in fresh] != [x.shape for x in leaves]:
        raise ValueError(
            f"State must keep its shapes from step to step, but {[x.shape for x in leaves]} "
            f"became {[x.shape for x in fresh]}."
        )
    return structure.unflatten(
        jnp.where(should_update, a.astype(b.dtype), b) if changes and a is not b else b
        for a, b, changes in zip(fresh, leaves, mutable or [True] * len(leaves), strict=True)
    )
