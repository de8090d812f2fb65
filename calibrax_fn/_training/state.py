"""Everything needed to resume training, as one pytree of arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Integer, PyTree

from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key
from calibrax_fn._losses.params.marks import trainable_mask, unfreeze
from calibrax_fn._training.model.equinox_models import apply_equinox, needs_state
from calibrax_fn._training.optimizers import Optimizer, init_remainders, nodes_of, upcast_bfloat16


class _Static(eqx.Module):
    """A leaf that is not an array, such as an activation function, made static for `jit`."""

    value: Any = eqx.field(static=True)


class TrainState(eqx.Module):
    """The state of a run. Read the model with `get_model`, and its state with `get_model_state`.

    Attributes:
        loss_params: The loss's parameters and state, such as proxies or a memory bank.
        opt_state: The optimiser's state, for the trained leaves only.
        key: The PRNG key for shuffling, dropout, augmentation and stochastic losses.
        epoch: Epochs finished.
        step: Optimiser updates made.
        position: Batches finished in the current epoch. It is 0 except in a mid-epoch checkpoint.
        order_key: The key that this epoch's batches were drawn with.
        remainders: For trained weights in bfloat16, their rounding errors in float32.
    """

    model: Any
    model_state: Any
    loss_params: Any
    opt_state: Any
    key: Key
    epoch: Integer[Array, ""]
    step: Integer[Array, ""]
    position: Integer[Array, ""]
    order_key: Key
    apply: Callable[..., Any] = eqx.field(static=True)
    remainders: Any = None


@typechecked
def init_train_state(
    model: Any,
    loss_params: Any,
    optimizer: Optimizer,
    *,
    key: Key,
    model_state: Any = None,
    apply: Callable[..., Any] | None = None,
) -> TrainState:
    """The state before the first step.

    Args:
        model: An Equinox module that takes one example or, with `apply`, any pytree.
        loss_params: The loss's parameters, such as `init_proxies(...)`, or `None`.
        optimizer: Sees `{"model": ..., "loss": ...}`, without the leaves that are not trained.
        key: Shuffling, dropout, augmentation and stochastic losses all draw from it.
        model_state: For example BatchNorm statistics, from `eqx.nn.make_with_state`.
        apply: `apply(model, model_state, batch, key, *, inference) -> (emb, model_state)`.

    >>> model = eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0))
    >>> int(cfn.init_train_state(model, None, optax.adam(1e-3), key=jax.random.key(1)).epoch)
    0
    """
    if apply is None and not callable(unfreeze(model)):
        raise TypeError(f"A model of type {type(model).__name__} is not callable: pass `apply`.")
    if apply is None and model_state is None and needs_state(model):
        raise ValueError(
            "The model has layers with state, such as BatchNorm: build it with "
            "`eqx.nn.make_with_state`, and pass the state as `model_state`."
        )
    model, model_state, loss_params = packed((model, model_state, loss_params))
    blank = TrainState(
        model=model,
        model_state=model_state,
        loss_params=loss_params,
        opt_state=None,
        key=jnp.asarray(key),
        epoch=jnp.zeros((), jnp.int32),
        step=jnp.zeros((), jnp.int32),
        position=jnp.zeros((), jnp.int32),
        order_key=jax.random.fold_in(key, 0),
        apply=apply or apply_equinox,
    )
    return restart(blank, optimizer)


@typechecked
def restart(state: TrainState, optimizer: Optimizer) -> TrainState:
    """The start of a new run from a state's weights: epoch 0, and a fresh optimiser and schedule.

    The model, its statistics, the loss's parameters and the key stay as they are.

    >>> optimizer, key = optax.adam(0.1), jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(4, 2, key=key), None, optimizer, key=key)
    >>> train_epoch = cfn.make_train_epoch(cfn.supcon_loss, optimizer, 4)
    >>> trained, _ = train_epoch(state, jnp.eye(4), jnp.arange(4) % 2)
    >>> int(trained.epoch), int(cfn.restart(trained, optax.adam(0.01)).epoch)
    (1, 0)
    """
    trained = split_params(state.model, state.loss_params)[0]
    return dataclasses.replace(
        state,
        opt_state=packed(jax.tree.map(jnp.asarray, optimizer.init(upcast_bfloat16(trained)))),
        remainders=init_remainders(trained),
        **{name: jnp.zeros_like(getattr(state, name)) for name in ("epoch", "step", "position")},
    )


@typechecked
def get_model(state: TrainState) -> Any:
    """The current model, ready to call: without `freeze` marks, and in training mode.

    >>> model = eqx.nn.Linear(4, 2, key=jax.random.key(0))
    >>> state = cfn.init_train_state(model, None, optax.sgd(0.1), key=jax.random.key(1))
    >>> cfn.get_model(state)(jnp.ones(4)).shape
    (2,)
    """
    return unfreeze(unpacked(state.model))


@typechecked
def get_model_state(state: TrainState) -> Any:
    """A copy of the model's state, such as its BatchNorm statistics, or `None` if it has none.

    >>> model = eqx.nn.Linear(4, 2, key=jax.random.key(0))
    >>> cfn.get_model_state(cfn.init_train_state(model, None, optax.sgd(1), key=jax.random.key(1)))
    """
    return unfreeze(unpacked(state.model_state))


def optimizer_step(state: TrainState) -> Integer[Array, ""]:
    """How many updates the optimiser has made. Under `optax.MultiSteps`, fewer than `step`."""
    accumulating = nodes_of(state.opt_state, optax.MultiStepsState)
    return accumulating[0].gradient_step if accumulating else state.step


def packed(tree: PyTree) -> PyTree:
    """`tree` as a valid loop carry: other leaves than arrays are static, and no dtype is weak."""

    def pack(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return _Static(leaf)
        leaf = jnp.asarray(leaf)
        return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf

    return jax.tree.map(pack, tree)


def unpacked(tree: PyTree) -> PyTree:
    """The inverse of `packed`."""

    def is_static(node: Any) -> bool:
        return isinstance(node, _Static)

    return jax.tree.map(lambda n: n.value if is_static(n) else n, tree, is_leaf=is_static)


def split_params(model: PyTree, loss_params: PyTree) -> tuple[PyTree, PyTree]:
    """The trainable parameters, which the optimiser sees, and all other leaves."""
    params = unpacked({"model": model, "loss": loss_params})
    return eqx.partition(params, trainable_mask(params))
