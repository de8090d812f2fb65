"""Marking the parts of a pytree that are not trained."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from calibrax_fn._contract.types import typechecked


class Frozen(eqx.Module):
    """A subtree that is not trained. Made by `freeze`."""

    value: Any


def trained_if(condition: Callable[[Any], bool]) -> Any:
    """A field that reads as a plain array, but is trained only if `condition(its owner)`."""
    return eqx.field(metadata={"trained_if": condition})


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


@typechecked
def freeze(pytree: Any) -> Frozen:
    """Mark a model, a loss's parameters or any part of one as not trained.

    The trainer keeps it bit for bit, gives it no optimiser state, and runs it in inference mode.
    Losses and the trainer look through the mark; to call a marked model yourself, `unfreeze` it.

    >>> params = {"backbone": cfn.freeze(jnp.ones(2)), "head": jnp.ones(2)}
    >>> jax.tree.leaves(cfn.trainable_mask(params))
    [False, True]
    """
    return Frozen(unfreeze(pytree))


@typechecked
def unfreeze(pytree: Any) -> Any:
    """Remove every mark that `freeze` put in `pytree`.

    >>> cfn.unfreeze({"backbone": cfn.freeze(3)})
    {'backbone': 3}
    """
    return map_frozen(lambda value: value, pytree)


def map_frozen(function: Callable[[Any], Any], pytree: PyTree) -> PyTree:
    """Replace each frozen subtree by `function` of its content."""

    def replace(node: Any) -> Any:
        return function(unfreeze(node.value)) if _is_frozen(node) else node

    return jax.tree.map(replace, pytree, is_leaf=_is_frozen)


def frozen_parts(pytree: PyTree) -> list[Any]:
    """The content of each frozen subtree."""
    return [node.value for node in jax.tree.leaves(pytree, is_leaf=_is_frozen) if _is_frozen(node)]


def without_marks(params: PyTree) -> PyTree:
    """What a loss should see: the plain values, with no gradient into the frozen ones."""

    def stop(leaf: Any) -> Any:
        return jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf

    return map_frozen(lambda value: jax.tree.map(stop, value), params)


def frozen_leaves(pytree: PyTree) -> list[bool]:
    """For each leaf, whether it lies under `freeze` or in a field that is not trained."""
    if _is_frozen(pytree):
        return [True] * len(jax.tree.leaves(pytree))
    children, structure = jax.tree.flatten_with_path(pytree, is_leaf=lambda n: n is not pytree)
    if structure.num_nodes == structure.num_leaves == 1:
        return [False]
    fields = dataclasses.fields(pytree) if isinstance(pytree, eqx.Module) else ()
    held = {f.name for f in fields if not f.metadata.get("trained_if", lambda _: True)(pytree)}
    return [
        flag or getattr(path[0], "name", None) in held
        for path, child in children
        for flag in frozen_leaves(child)
    ]


@typechecked
def trainable_mask(pytree: Any) -> Any:
    """`True` for each leaf that is trained: a floating-point array that is not frozen.

    In your own loop, pass it to `eqx.partition`, so that weight decay cannot reach the rest.

    >>> jax.tree.leaves(cfn.trainable_mask(cfn.init_logit_scale(learnable=False)))
    [False, False]
    """
    leaves, structure = jax.tree.flatten(pytree)
    flags = zip(leaves, frozen_leaves(pytree), strict=True)
    return structure.unflatten([eqx.is_inexact_array(leaf) and not held for leaf, held in flags])
