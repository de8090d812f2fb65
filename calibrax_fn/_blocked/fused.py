"""Handing autodiff a gradient that was computed in the same pass as the value.

Reverse mode would store every trip of a loop, and cannot run a `while_loop` at all. For a scalar
`f`, though, the tangent is `⟨∇f, dx⟩`: once `∇f` is known that is linear in `dx`, so it serves
both modes. Higher derivatives differentiate the code that computes `∇f`, and so are right or raise.

When JAX differentiates a `scan`, it replaces each `custom_jvp` call that is left by its body. So
that second derivatives stay right there, a body must have the derivative of its rule, or raise.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

Result: TypeAlias = tuple[Array, PyTree]


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The body of a loop, whose gradient runs it again and does not store what it computed."""
    return jax.checkpoint(function, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]


def not_differentiable(x: Array) -> Array:
    """`x`, through an operation that raises when it is differentiated."""
    return jax.lax.nextafter(x, x)


def with_fused_gradient(
    value: Callable[[Any], Result],
    value_and_grad: Callable[[Any, Any], tuple[Result, Any]],
    operands: PyTree,
    *,
    only_once: str | None = None,
) -> Result:
    """`value(operands)`, differentiated by `value_and_grad`.

    Args:
        value: Returns `(result, extras)`. The extras are floats with no derivative, such as counts.
            The result is a scalar, or has one entry per row if the operands have and rows do not
            interact. It must not close over traced values.
        value_and_grad: Takes the operands split as by `eqx.partition`, into those being
            differentiated and the rest. Returns the same as `value`, and the former's gradient.
        operands: Arrays.
        only_once: The message to refuse a second derivative with, if it would not be right.
            `value_and_grad` must then also pass what moves through `not_differentiable`.
    """

    @jax.custom_jvp
    def function(operands: PyTree) -> Result:
        return value(operands)

    # Also keeps JAX from hoisting the blocks' constants out of loops, as full-size arrays.
    sealed = jax.custom_jvp(value_and_grad)

    @sealed.defjvp
    def second_derivative(primals: PyTree, tangents: PyTree) -> PyTree:
        if only_once:
            raise NotImplementedError(only_once)
        return jax.jvp(value_and_grad, primals, tangents)

    def jvp(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Result, Result]:
        moves = jax.tree.map(lambda t: not isinstance(t, SymbolicZero), tangents[0])
        (result, extras), gradient = sealed(*eqx.partition(primals[0], moves))
        pairs = zip(*map(jax.tree.leaves, (gradient, eqx.filter(tangents[0], moves))), strict=True)
        parts = ((g * t).sum(tuple(range(result.ndim, g.ndim))) for g, t in pairs)
        tangent = sum((part.astype(result.dtype) for part in parts), jnp.zeros_like(result))
        return (result, extras), (tangent, jax.tree.map(jnp.zeros_like, extras))

    function.defjvp(jvp, symbolic_zeros=True)
    return function(operands)
