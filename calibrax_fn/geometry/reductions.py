"""From terms to a loss, and masked reductions along rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from calibrax_fn._contract.options import CHECKS
from calibrax_fn._contract.types import AnyArray, typechecked
from calibrax_fn.geometry.vectors import working_dtype


@typechecked
def reduce_terms(
    terms: Real[AnyArray, "*shape"],
    reduction: str = "mean",
    *,
    where: Bool[AnyArray, "*#shape"] | None = None,
) -> Float[Array, "..."]:
    """Reduce the terms of your own loss the way the built-in losses do.

    Args:
        terms: Of any shape, with the anchors along the first axis.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for one sum per anchor.
        where: The terms that count. The others never reach the result, even if they are NaN.

    With no term the result is 0.

    >>> terms = jnp.array([1.0, jnp.nan, 3.0])
    >>> float(cfn.reduce_terms(terms, "mean", where=jnp.array([True, False, True])))
    2.0
    """
    CHECKS["reduction"]("reduction", reduction)
    terms = jnp.asarray(terms, working_dtype(terms))
    counted = jnp.broadcast_to(True if where is None else where, terms.shape)
    terms = jnp.where(counted, terms, 0)
    if reduction == "none":
        return terms.sum(tuple(range(1, terms.ndim)))
    total = terms.sum()
    return total if reduction == "sum" else mean_of(total, counted.sum(dtype=terms.dtype))


def mean_of(total: Float[Array, "*shape"], count: Float[Array, "*shape"]) -> Array:
    """`total / count`, which is 0 for an empty sum."""
    return total / jnp.maximum(count, 1)


def row_sum(
    values: Float[Array, "rows columns"], where: Bool[Array, "rows columns"]
) -> Float[Array, "rows"]:
    """The sum of each row's chosen values."""
    return jnp.where(where, values, 0).sum(1)


def row_logsumexp(
    logits: Float[Array, "rows columns"], where: Bool[Array, "rows columns"]
) -> Float[Array, "rows"]:
    """`log Σ exp` of each row's chosen logits: `-inf`, with zero gradient, if it has none."""
    logits = jnp.where(where, logits, -jnp.inf)
    peak = jax.lax.stop_gradient(logits).max(1)
    empty = peak == -jnp.inf
    total = jnp.exp(logits - jnp.where(empty, 0, peak)[:, None]).sum(1)
    return peak + jnp.log(jnp.where(empty, 1, total))


def softplus(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log(1 + exp(x))`, with derivatives that are accurate in both tails and finite at `-inf`."""
    small = jnp.exp(jnp.where(x > 0, -x, x))
    return jnp.where(x > 0, x, 0) + jnp.log1p(small)
