"""The guarantees that all losses share, so that the body of each is only its formula."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

import equinox as eqx
import jax
import jax.numpy as jnp

from calibrax_fn._contract.compiled import Arguments, compiled_entry
from calibrax_fn._contract.labels import class_indices, comparable_labels
from calibrax_fn._contract.options import (
    Check,
    fraction,
    is_traced,
    nan_unless,
    non_negative,
    unless_zero,
)
from calibrax_fn._contract.typechecking import Function
from calibrax_fn._geometry.vectors import kept_rows, kept_sets, working_dtype
from calibrax_fn._losses._kernels.class_sampling import sample_rate
from calibrax_fn._losses.params.containers import table_sizes
from calibrax_fn._losses.params.marks import NEW_PARAMS, renewed, without_marks
from calibrax_fn._miners.mined import MinedIndices

_CLASS_CHECKS = {
    "sample_rate": sample_rate,
    "label_smoothing": unless_zero(fraction),
    "class_weights": non_negative,
}
_LEADING = ["params", "emb", "labels"], ["params", "similarity", "positive_mask"]


@overload
def loss(function: Function, /) -> Function: ...
@overload
def loss(**checks: Check) -> Callable[[Function], Function]: ...
def loss(function: Any = None, /, **checks: Check) -> Any:
    """A decorator that gives a loss the guarantees of the built-in ones. Its signature stays.

    Arguments are checked against their annotations, and the body is compiled once for each shape.
    In the body, floats have one dtype of at least float32, and `params` has no `freeze` or
    `as_state` marks. Masked rows are set to zero, but are still there: a mean of your own must use
    `where`. Float hyperparameters are traced; integers, strings and flags are static. A bad value
    raises, or under tracing makes the loss NaN.

    Args:
        function: The loss, if the decorator is used with no parentheses.
        **checks: For a hyperparameter, the values that it may take: `positive`, `non_negative`,
            `finite`, `fraction` or `angle`. `temperature`, `scale` and `margin` need none.

    >>> @custom.loss(power=custom.positive)
    ... def norm_loss(params, emb, labels, key=None, *, power=2.0, where=None):
    ...     return (jnp.abs(emb) ** power).sum()
    >>> float(norm_loss(None, jnp.eye(3), jnp.arange(3), where=jnp.array([True, True, False])))
    2.0
    """

    def decorate(function: Function) -> Function:
        if list(inspect.signature(function).parameters)[:3] not in _LEADING:
            raise TypeError(
                f"The first arguments of `{function.__name__}` must be named `params, emb, labels`."
            )
        return compiled_entry(function, prepare=_prepare, run=_run, checks=_CLASS_CHECKS | checks)

    return decorate if function is None else decorate(function)


def _prepare(arguments: Arguments) -> Arguments:
    """Check what needs concrete values, and bring the labels into JAX's range."""
    mined = arguments.get("mined")
    if isinstance(mined, MinedIndices) and not is_traced(mined.overflow) and mined.overflow:
        raise ValueError(
            "An anchor has more positives than the miner has room for: raise `max_positives`."
        )
    if arguments.get("labels") is None:
        return {}
    comparable = comparable_labels(arguments)
    if not (sizes := table_sizes(arguments["params"])):
        return comparable
    masks = {"labels": "where", "ref_labels": "ref_where"}
    return {k: class_indices(arguments[k], sizes[0], arguments.get(masks[k])) for k in comparable}


def _run(function: Callable[..., Any], arguments: Arguments) -> Any:
    data, marked = "emb" if "emb" in arguments else "similarity", arguments["params"]
    where, mined = arguments.get("where"), arguments.get("mined")
    sets = kept_sets(arguments) or {data: kept_rows(arguments[data], None)}
    if arguments.get("valid_mask") is not None:
        sets[data] = jnp.where(arguments["valid_mask"], sets[data], 0)
    params = without_marks(marked)
    params = params if getattr(params, "learnable", True) else jax.lax.stop_gradient(params)
    dtype = working_dtype(*filter(eqx.is_inexact_array, jax.tree.leaves((sets, params))))
    floats = {k: v for k, v in arguments.items() if eqx.is_inexact_array(v)} | sets
    floats, params = jax.tree.map(
        lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, (floats, params)
    )
    arguments = arguments | floats | {"params": params}

    good = [jnp.isfinite(value).all() for value in jax.tree.leaves(floats)]
    if isinstance(mined, MinedIndices):
        good.append(~mined.overflow)
    if data == "emb" and table_sizes(params):
        good.append(jnp.all(arguments["labels"] >= 0, where=where))
    # A factor reaches the gradient too, which a `where` on the result would not. The one on the
    # data covers rows that the formula's own selects cut off.
    factor = nan_unless(functools.reduce(jnp.logical_and, good), dtype)
    result = function(**arguments | {data: jax.tree.map(lambda x: x * factor, arguments[data])})
    value, aux = result if arguments.get("has_aux") else (result, None)
    value = (
        jnp.where(where, value * factor, 0) if value.ndim and where is not None else value * factor
    )
    if aux is None:
        return value
    if NEW_PARAMS in aux:
        # A batch that is not finite must not spoil the state for those that follow.
        def if_finite(new: Any, old: Any) -> Any:
            return new if new is old else jnp.where(jnp.isfinite(value).all(), new, old)

        new_params = jax.tree.map(if_finite, aux[NEW_PARAMS], params)
        aux = aux | {NEW_PARAMS: renewed(marked, new_params)}
    return value, aux
