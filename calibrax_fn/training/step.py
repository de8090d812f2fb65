"""One batch: its gradient, and the optimiser's update."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PyTree

from calibrax_fn._contract.options import is_traced, size
from calibrax_fn._contract.placement import split_along, varying_like
from calibrax_fn._contract.types import Size, Where, typechecked
from calibrax_fn.losses.calling import NEW_PARAMS, call_loss
from calibrax_fn.losses.freezing import frozen_leaves, frozen_parts, trainable_mask
from calibrax_fn.losses.memory_bank import banks_in
from calibrax_fn.losses.traits import traits_of
from calibrax_fn.training.data_checks import check_labels
from calibrax_fn.training.examples import example_count
from calibrax_fn.training.forward import forward
from calibrax_fn.training.layout import Layout, check_tables, make_layout, placed, within
from calibrax_fn.training.mixed_precision import check_compute_dtype
from calibrax_fn.training.rewriting import with_fast_kernels
from calibrax_fn.training.state import Optimizer, TrainState, packed, split_params

Log: TypeAlias = dict[str, Array]
Augment: TypeAlias = Callable[[Any, Any], Any]


class Recipe(NamedTuple):
    """All that is fixed about a step."""

    loss: Callable[..., Any]
    optimizer: Optimizer
    augment: Augment | None
    micro_batch_size: int | None
    compute_dtype: Any
    layout: Layout


def make_recipe(
    loss: Callable[..., Any],
    optimizer: Optimizer,
    augment: Augment | None,
    micro_batch_size: Size | None,
    compute_dtype: Any,
    layout: Layout,
) -> Recipe:
    """The recipe, with its options checked."""
    most, dtype = size("micro_batch_size", micro_batch_size), check_compute_dtype(compute_dtype)
    return Recipe(loss, optimizer, augment, most, dtype, layout)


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

    `log` has `"loss"`, `"skipped"` and the loss's own metrics as `"loss/<name>"`. A batch whose
    loss or gradient is not finite is skipped: only the key advances. The options are those of
    `make_train_epoch`.

    >>> optimizer, key = optax.sgd(0.1), jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optimizer, key=key)
    >>> step = cfn.make_train_step(cfn.supcon_loss, optimizer)
    >>> state, log = step(state, jnp.eye(3), jnp.array([0, 0, 1]))
    >>> int(state.step), bool(log["skipped"])
    (1, False)
    """
    layout = make_layout(mesh, shard_classes)
    recipe = make_recipe(loss, optimizer, augment, micro_batch_size, compute_dtype, layout)

    @functools.partial(jax.jit, static_argnums=4)
    def compiled(
        state: TrainState, inputs: PyTree, labels: PyTree, where: Where, fixed: Any
    ) -> tuple[TrainState, Log]:
        mask = where if fixed is None else np.array(fixed)
        with within(layout):
            gradient_of = with_fast_kernels(functools.partial(batch_gradient, recipe, where=mask))
            state, gradient, log = gradient_of(state, inputs, labels)
            state = apply_gradient(optimizer, state, gradient, log["loss"], ~log["skipped"])
            return placed(layout, (state, log))

    @typechecked
    def step(
        state: TrainState, inputs: Any, labels: Any, *, where: Where = None
    ) -> tuple[TrainState, Log]:
        example_count(inputs, labels)
        check_labels(loss, state, inputs, labels, where)
        check_tables(layout, state.loss_params)
        state = placed(layout, state)
        if where is None or is_traced(where) or traits_of(loss).masks:
            return compiled(state, inputs, labels, where, None)
        # The kept rows are cut out for such a loss, so the mask fixes a shape.
        return compiled(state, inputs, labels, None, tuple(where.tolist()))

    return step


def batch_gradient(
    recipe: Recipe,
    state: TrainState,
    inputs: PyTree,
    labels: PyTree,
    where: Where,
    usable: Bool[Array, ""] | bool = True,
) -> tuple[TrainState, PyTree, Log]:
    """The state with its key and its untrained parts moved on, the gradient, and the log."""
    key, augment_key, model_key, loss_key = jax.random.split(state.key, 4)
    inputs = split_along(inputs, 0)
    inputs = inputs if recipe.augment is None else recipe.augment(inputs, augment_key)
    trained, held = split_params(state.model, state.loss_params)

    def objective(trained: PyTree) -> tuple[Array, PyTree]:
        params = eqx.combine(trained, held)
        emb, model_state = forward(
            state,
            params["model"],
            inputs,
            model_key,
            inference=False,
            compute_dtype=recipe.compute_dtype,
            micro_batch_size=recipe.micro_batch_size,
        )
        value, aux = call_loss(recipe.loss, params["loss"], emb, labels, loss_key, where)
        if value.ndim:
            raise ValueError(f"The loss must be a scalar to train on, but has shape {value.shape}.")
        new_params = aux.pop(NEW_PARAMS, state.loss_params)
        _check_banks_advance(state.loss_params, new_params)
        return value * jnp.where(usable, 1, jnp.nan), (*packed((model_state, new_params)), aux)

    (value, (model_state, new_params, aux)), gradient = jax.value_and_grad(objective, has_aux=True)(
        trained
    )
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((value, gradient))]).all()
    renewable = [not flag for flag in frozen_leaves(state.model_state)]
    state = dataclasses.replace(
        state,
        key=key,
        model_state=_renew(finite, model_state, state.model_state, renewable),
        loss_params=_renew(finite, new_params, state.loss_params, _loss_state(state.loss_params)),
    )
    metrics = {f"loss/{name}": jnp.asarray(metric) for name, metric in aux.items()}
    return state, gradient, {"loss": value, "skipped": ~finite, **metrics}


def _in_frozen_banks(loss_params: PyTree) -> set[int]:
    return set(map(id, jax.tree.leaves(banks_in(frozen_parts(loss_params)))))


def _loss_state(loss_params: PyTree) -> list[bool]:
    """For each leaf, whether a loss may renew it: if it is not trained, nor in a frozen bank."""
    held = _in_frozen_banks(loss_params)
    flags = zip(*map(jax.tree.leaves, (loss_params, trainable_mask(loss_params))), strict=True)
    return [not trained and id(leaf) not in held for leaf, trained in flags]


def _check_banks_advance(old: PyTree, new: PyTree) -> None:
    for before, after in zip(banks_in(old), banks_in(new), strict=True):
        if after.batches is before.batches and id(before.batches) not in _in_frozen_banks(old):
            raise ValueError(
                "The loss did not return its memory bank, so the bank would never fill. A function "
                "around `memory_bank_loss` must declare `has_aux`, and pass `aux` on."
            )


def apply_gradient(
    optimizer: Optimizer,
    state: TrainState,
    gradient: PyTree,
    value: Array,
    go: Bool[Array, ""],
) -> TrainState:
    """The state after one update if `go`, else as it was."""
    update = optax.with_extra_args_support(optimizer).update  # pyright: ignore[reportArgumentType]
    trained, held = split_params(state.model, state.loss_params)

    def updated(trained: PyTree, opt_state: PyTree) -> PyTree:
        updates, new_state = update(gradient, opt_state, trained, value=value)
        return _renew(
            True, (optax.apply_updates(trained, updates), new_state), (trained, opt_state)
        )

    # A branch lets XLA update in place, where a select would make it copy every array.
    before = varying_like((trained, state.opt_state), (gradient, go))
    trained, opt_state = jax.lax.cond(go, updated, lambda *same: same, *before)
    params = packed(eqx.combine(trained, held))
    return dataclasses.replace(
        state,
        model=params["model"],
        loss_params=params["loss"],
        opt_state=opt_state,
        step=state.step + go.astype(state.step.dtype),
    )


def _renew(
    go: Bool[Array, ""] | bool, new: PyTree, old: PyTree, open_: list[bool] | None = None
) -> PyTree:
    """`old`, with the leaves that are open to change taken from `new` if `go`. Dtypes stay."""
    leaves, structure = jax.tree.flatten(old)
    fresh = [jnp.asarray(leaf) for leaf in jax.tree.leaves(new)]
    if [x.shape for x in fresh] != [x.shape for x in leaves]:
        raise ValueError(
            f"State must keep its shapes from step to step, but {[x.shape for x in leaves]} "
            f"became {[x.shape for x in fresh]}."
        )
    return structure.unflatten(
        jnp.where(go, a.astype(b.dtype), b) if changes and a is not b else b
        for a, b, changes in zip(fresh, leaves, open_ or [True] * len(leaves), strict=True)
    )
