"""Keeping convolutions fast inside a loop on XLA's CPU backend.

There, a loop body reaches the fast kernel only with channels-last convolutions, and no backward
pass has that layout (jax-ml/jax#12868). So the traced step has each convolution replaced by the
same one between transposes. Other backends get the original.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree


def with_fast_convolutions(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function of arrays, with every convolution in it, however nested, re-laid."""

    def rewritten(*args: PyTree) -> PyTree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(_rewrite(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewrite(node: Any) -> Any:
    """A jaxpr, or any parameter of an equation; the very same object if it has no convolution."""
    if isinstance(node, core.Jaxpr):
        equations = [_rewrite_equation(equation) for equation in node.eqns]
        return node if _same(equations, node.eqns) else node.replace(eqns=equations)
    if isinstance(node, core.ClosedJaxpr):
        inner = _rewrite(node.jaxpr)
        return node if inner is node.jaxpr else node.replace(jaxpr=inner)
    if type(node) is tuple:
        branches = tuple(map(_rewrite, node))
        return node if _same(branches, node) else branches
    return node


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _rewrite_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive is core.primitives.conv_general_dilated_p:
        replacement = jax.jit(functools.partial(_convolution, **equation.params))
        (call,) = jax.make_jaxpr(replacement)(*(v.aval for v in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    params = {name: _rewrite(value) for name, value in equation.params.items()}
    unchanged = _same(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)


def _convolution(lhs: Array, rhs: Array, **params: Any) -> Array:
    original = functools.partial(core.primitives.conv_general_dilated_p.bind, **params)
    channels_last = functools.partial(_channels_last, **params)
    return jax.lax.platform_dependent(lhs, rhs, cpu=channels_last, default=original)


def _channels_last(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    (batch, feature, *space), (out, into, *taps), result = dimension_numbers
    last = lhs.ndim - 1
    image = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    # The barriers stop XLA from folding the transposes back into the convolution.
    lhs, rhs = jax.lax.optimization_barrier(
        (lhs.transpose(batch, *space, feature), rhs.transpose(*taps, into, out))
    )
    y = core.primitives.conv_general_dilated_p.bind(lhs, rhs, dimension_numbers=numbers, **params)
    order = np.argsort([result[0], *result[2:], result[1]])
    return jax.lax.optimization_barrier(y).transpose(order)
