"""The state of a loss: parameters that it updates itself, and the trainer carries along."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import PyTree

from calibrax_fn._losses.params.marks import roles, unmarked

_COPIES = {"stop_gradient", "convert_element_type", "copy", "name", "pvary"}


def carried(params: PyTree) -> list[bool]:
    """For each leaf, whether its new value is kept: true of state and integers, unless frozen."""
    return [
        eqx.is_array(leaf) and not role.frozen and (role.state or not eqx.is_inexact_array(leaf))
        for leaf, role in zip(jax.tree.leaves(params), roles(params), strict=True)
    ]


def check_updates(params: PyTree, update: Callable[[PyTree], PyTree]) -> None:
    """Refuse a new value that would be dropped, and state that would never get one.

    `update` calls the loss, and gives the parameters that it returns.
    """
    plain = unmarked(params)
    paths = [path for path, _ in jax.tree.leaves_with_path(plain)]
    leaves = zip(paths, roles(params), carried(params), _changed(plain, update), strict=True)
    for path, role, kept, changes in leaves:
        name = f"`params{jax.tree_util.keystr(path)}`"
        if changes and not (kept or role.state):
            kind = "is frozen" if role.frozen else "is not marked as state"
            raise ValueError(
                f"The loss returns a new value for {name}, which {kind}, so that value would be "
                "lost. Make it with `cfn.as_state(...)`, as in `cfn.as_state(0)` for a counter."
            )
        if kept and role.state and not changes:
            raise ValueError(
                f"The loss does not return a new value for its state {name}, which would never "
                "advance. A loss with state, and any function around one, must declare `has_aux` "
                'and return `aux["params"]`. To keep the state as it is, `freeze` it.'
            )


def _changed(params: PyTree, update: Callable[[PyTree], PyTree]) -> list[bool]:
    """For each leaf, whether `update` computes a new value, as read from its jaxpr."""
    leaves, structure = jax.tree.flatten(params)
    arrays, others = eqx.partition(leaves, eqx.is_array)
    changed = [False] * len(leaves)

    def of_arrays(arrays: list[Any]) -> list[Any]:
        new = jax.tree.leaves(update(structure.unflatten(eqx.combine(arrays, others))))
        for index, old in enumerate(others):
            if old is not None:
                changed[index] = eqx.is_array(new[index]) or new[index] != old
        return [jnp.asarray(x) for x, old in zip(new, others, strict=True) if old is None]

    jaxpr = jax.make_jaxpr(of_arrays)(arrays).jaxpr
    places = [index for index, old in enumerate(others) if old is None]
    for place, before, after in zip(places, jaxpr.invars, jaxpr.outvars, strict=True):
        changed[place] = _origin(jaxpr, after) is not before
    return changed


def _origin(jaxpr: core.Jaxpr, variable: Any) -> Any:
    """The variable that this one is a copy of, through any `jit` or `checkpoint`."""
    for equation in reversed(jaxpr.eqns):
        if not any(variable is out for out in equation.outvars):
            continue
        if equation.primitive.name in _COPIES:
            variable = equation.invars[0]
        elif equation.primitive in (core.primitives.jit_p, core.primitives.remat_p):
            (inner,) = core.jaxprs_in_params(equation.params)
            source = _origin(inner, inner.outvars[equation.outvars.index(variable)])
            passed = zip(inner.invars, equation.invars, strict=True)
            variable = next((outer for own, outer in passed if own is source), variable)
    return variable
