"""Marking the parts of a pytree that are not trained: frozen, or carried by a loss as state."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from calibrax_fn._contract.typechecking import typechecked

# The entry of a loss's `aux` that holds its parameters with new values for its state.
NEW_PARAMS = "params"


class Frozen(eqx.Module):
    """A subtree that is not trained. Made by `freeze`."""

    value: Any


class LossState(eqx.Module):
    """A subtree that a loss updates itself, and the optimiser does not. Made by `as_state`."""

    value: Any


class Role(NamedTuple):
    """What the marks around a leaf say. A leaf that is both is state that stays as it is."""

    frozen: bool = False
    state: bool = False


def state_field() -> Any:
    """`as_state` for a field of an Equinox module, which then reads as a plain array.

    >>> class Counter(eqx.Module):
    ...     batches: jax.Array = custom.state_field()
    >>> cfn.trainable_mask(Counter(jnp.zeros(()))).batches
    False
    """
    return eqx.field(metadata={"state": True})


def trained_if(condition: Callable[[Any], bool]) -> Any:
    """A field that reads as a plain array, but is trained only if `condition(its owner)`."""
    return eqx.field(metadata={"trained_if": condition})


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def _is_mark(node: Any) -> bool:
    return isinstance(node, Frozen | LossState)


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
def as_state(pytree: Any) -> LossState:
    """Mark part of a loss's parameters as state, such as a counter or a running mean.

    It gets no gradient. The loss sees it without the mark, and returns its new value in
    `aux["params"]`. The trainer carries that on, unless `freeze` is around it. Python numbers
    become arrays. Read it back as `.value`.

    >>> params = {"weight": jnp.ones(2), "batches": cfn.as_state(0)}
    >>> jax.tree.leaves(cfn.trainable_mask(params))
    [False, True]
    """
    return LossState(jax.tree.map(jnp.asarray, pytree))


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


def unmarked(pytree: PyTree, held: Callable[[Any], Any] = lambda leaf: leaf) -> PyTree:
    """`pytree` with no marks of either kind, and `held` applied to each leaf that had one."""

    def strip(node: Any) -> Any:
        return jax.tree.map(held, unmarked(node.value)) if _is_mark(node) else node

    return jax.tree.map(strip, pytree, is_leaf=_is_mark)


def without_marks(params: PyTree) -> PyTree:
    """What a loss should see: the plain values, with no gradient into the marked ones."""
    return unmarked(params, lambda x: jax.lax.stop_gradient(x) if eqx.is_inexact_array(x) else x)


def roles(pytree: PyTree, outer: Role = Role()) -> list[Role]:  # noqa: B008
    """For each leaf, what the marks and the fields around it say."""
    if _is_mark(pytree):
        frozen = _is_frozen(pytree)
        return roles(pytree.value, Role(outer.frozen or frozen, outer.state or not frozen))
    children, structure = jax.tree.flatten_with_path(pytree, is_leaf=lambda n: n is not pytree)
    if structure.num_nodes == structure.num_leaves == 1:
        return [outer]
    fields = dataclasses.fields(pytree) if isinstance(pytree, eqx.Module) else ()
    notes = {field.name: field.metadata for field in fields}

    def role_of(name: str | None) -> Role:
        note = notes.get(name or "", {})
        trained = note.get("trained_if", lambda _: True)(pytree)
        return Role(outer.frozen or not trained, outer.state or "state" in note)

    return [
        role
        for (step,), child in children
        for role in roles(child, role_of(getattr(step, "name", None)))
    ]


def renewed(params: PyTree, new: PyTree) -> PyTree:
    """A loss's `new` parameters with the marks of `params`, whose frozen state stays as it was."""
    (old, structure), fresh = jax.tree.flatten(params), jax.tree.leaves(new)
    if len(fresh) != len(old):
        raise ValueError(
            f'`aux["params"]` must be all of `params`, with its {len(old)} leaves, but has '
            f"{len(fresh)}."
        )
    leaves = zip(old, fresh, roles(params), strict=True)
    return structure.unflatten([a if role.frozen and role.state else b for a, b, role in leaves])


@typechecked
def trainable_mask(pytree: Any) -> Any:
    """`True` for each leaf that is trained: a float array that is neither frozen nor state.

    In your own loop, pass it to `eqx.partition`, so that weight decay cannot reach the rest.

    >>> jax.tree.leaves(cfn.trainable_mask(cfn.init_logit_scale(learnable=False)))
    [False, False]
    """
    leaves, structure = jax.tree.flatten(pytree)
    marked = zip(leaves, roles(pytree), strict=True)
    return structure.unflatten([eqx.is_inexact_array(x) and not any(role) for x, role in marked])
