"""Which optimisers the trainer can drive, and their updates to weights in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

Optimizer = optax.GradientTransformation | optax.MultiSteps

_EVALUATES_LOSS = "evaluates the loss itself, at weights of its own choice"
_TWO_SETS = "keeps one set of weights for training and another for embedding"
_UNSUPPORTED = {
    optax.contrib.SAMState: ("`optax.contrib.sam`", _EVALUATES_LOSS),
    optax.contrib.HutchinsonState: ("`optax.contrib.sophia`", _EVALUATES_LOSS),
    optax.ScaleByZoomLinesearchState: ("The line search of `optax.lbfgs`", _EVALUATES_LOSS),
    optax.ScaleByBacktrackingLinesearchState: ("A backtracking line search", _EVALUATES_LOSS),
    optax.LookaheadState: ("`optax.lookahead`", _TWO_SETS),
    optax.contrib.ScheduleFreeState: ("`optax.contrib.schedule_free`", _TWO_SETS),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "`optax.contrib.dpsgd`",
        "needs a gradient for each example",
    ),
}


def nodes_of(tree: PyTree, kinds: Any) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kinds`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def check_optimizer(opt_state: PyTree) -> None:
    """Refuse an optimiser that needs more than one gradient and one set of weights."""
    for node in nodes_of(opt_state, tuple(_UNSUPPORTED)):
        name, reason = _UNSUPPORTED[type(node)]
        raise ValueError(
            f"{name} {reason}, which the trainer does not support. Choose another optimiser, such "
            "as `optax.adamw`, or call the loss in a training loop of your own."
        )


def with_hyperparams_of(initial: PyTree, opt_state: PyTree) -> PyTree:
    """`opt_state` with the injected hyperparameters of `initial`, such as the learning rate.

    `optax.inject_hyperparams` keeps them in the state, where they would overrule a new optimiser's.
    """

    def choose(path: tuple[Any, ...], new: Array, old: Array) -> Array:
        return new if jax.tree_util.GetAttrKey("hyperparams") in path else old

    return jax.tree.map_with_path(choose, initial, opt_state)


def _is_bfloat16(leaf: Array) -> bool:
    return leaf.dtype == jnp.bfloat16


def upcast_bfloat16(tree: PyTree) -> PyTree:
    """`tree` with float32 in place of bfloat16."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_bfloat16(x) else x, tree)


def init_remainders(trained: PyTree) -> PyTree:
    """Float32 zeros for the weights in bfloat16, or `None` if there are none."""
    zeros = jax.tree.map(
        lambda x: jnp.zeros_like(x, jnp.float32) if _is_bfloat16(x) else None, trained
    )
    return zeros if jax.tree.leaves(zeros) else None


def check_weights(trained: PyTree, remainders: PyTree) -> None:
    """Refuse weights in float16, and weights that were cast after the state was made."""
    leaves = jax.tree.leaves(trained)
    if any(leaf.dtype == jnp.float16 for leaf in leaves):
        raise ValueError(
            "Weights in float16 cannot be trained: their gradients would underflow. Keep them in "
            "float32 and pass `compute_dtype=jnp.bfloat16`, or `freeze` them."
        )
    if sum(map(_is_bfloat16, leaves)) != len(jax.tree.leaves(remainders)):
        raise ValueError("Cast weights to or from bfloat16 before `init_train_state`, not after.")


def optimizer_update(
    optimizer: Optimizer, gradient: PyTree, value: Array, before: tuple[PyTree, PyTree, PyTree]
) -> tuple[PyTree, PyTree, PyTree]:
    """The weights, their remainders and the optimiser's state after one update.

    Most updates are smaller than the spacing of bfloat16, and would round away. So the optimiser
    works on weight plus remainder, in float32.
    """
    trained, remainders, opt_state = before
    update = optax.with_extra_args_support(optimizer).update  # pyright: ignore[reportArgumentType]
    (weights, structure), remaining = jax.tree.flatten(trained), iter(jax.tree.leaves(remainders))
    exact = structure.unflatten(
        upcast_bfloat16(x) + next(remaining) if _is_bfloat16(x) else x for x in weights
    )
    updates, opt_state = update(upcast_bfloat16(gradient), opt_state, exact, value=value)
    new, new_remainders = jax.tree.leaves(optax.apply_updates(exact, updates)), []
    for index, weight in enumerate(weights):
        if _is_bfloat16(weight):
            # XLA may skip a cast to bfloat16 and back, but not this.
            rounded = jax.lax.reduce_precision(new[index], exponent_bits=8, mantissa_bits=7)
            new_remainders.append(new[index] - rounded)
            new[index] = rounded.astype(weight.dtype)
    return (
        structure.unflatten(new),
        jax.tree.structure(remainders).unflatten(new_remainders),
        opt_state,
    )
