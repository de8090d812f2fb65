"""Swapping the operations that XLA's CPU backend runs slowly for equal ones that it runs fast.

Users get this without changing their model: the step is traced, and the trace is edited. Other
backends keep the original operations.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jaxtyping import Array, PyTree

from calibrax_fn._backend.cpu_kernels import REPLACEMENTS
from calibrax_fn._contract.options import jit_is_off


def with_fast_kernels(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function of arrays, with the replacements made however deep they are nested."""

    def rewritten(*args: PyTree) -> PyTree:
        if jit_is_off():
            return function(*args)
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(_rewrite(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewrite(node: Any) -> Any:
    """A jaxpr, or any parameter of an equation; the very same object if nothing is replaced."""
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
    if equation.primitive in REPLACEMENTS:
        original, fast = (
            functools.partial(f, **equation.params)
            for f in (equation.primitive.bind, REPLACEMENTS[equation.primitive])
        )

        @jax.jit
        def replaced(*operands: Array) -> Array:
            return jax.lax.platform_dependent(*operands, cpu=fast, default=original)

        (call,) = jax.make_jaxpr(replaced)(*(v.aval for v in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    params = {name: _rewrite(value) for name, value in equation.params.items()}
    unchanged = _same(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)
