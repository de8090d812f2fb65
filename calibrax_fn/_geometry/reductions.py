"""From terms to a loss, and masked reductions along rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, Real

from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray, Reduction
from calibrax_fn._geometry.vectors import working_dtype


@typechecked
def reduce_terms(
    terms: Real[AnyArray, "*shape"],
    reduction: Reduction = "mean",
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


def is_column(columns: Integer[Array, "rows"], width: int) -> Bool[Array, "rows width"]:
    """A mask of one given column in each row."""
    return columns[:, None] == jnp.arange(width, dtype=columns.dtype)[None, :]


def first_true(
    mask: Bool[Array, "rows columns"],
) -> tuple[Integer[Array, "rows"], Bool[Array, "rows"]]:
    """Each row's first true column, or 0, and whether it has one. `argmax` would not vectorise."""
    width = mask.shape[1]
    column = jnp.where(mask, jnp.arange(width, dtype=jnp.int32)[None, :], width).min(1)
    return jnp.where(column < width, column, 0), column < width


@jax.custom_jvp
def row_pick(
    values: Float[Array, "rows columns"], columns: Integer[Array, "rows"]
) -> Float[Array, "rows"]:
    """One value from each row. Its gradient is a select, which fuses, and not a scatter."""
    return jnp.take_along_axis(values, columns[:, None], 1, mode="clip")[:, 0]


@row_pick.defjvp
def _row_pick_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    values, columns = primals
    return row_pick(values, columns), row_sum(tangents[0], is_column(columns, values.shape[1]))


@jax.custom_jvp
def lookup(table: Float[Array, "entries *rest"], index: Integer[Array, "rows"]) -> Array:
    """`table[index]`. Its gradient is a product, whose order of addition is fixed on any device."""
    return table.at[index].get(mode="clip")


@lookup.defjvp
def _lookup_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    table, index = primals
    chosen = jnp.arange(len(table), dtype=index.dtype)[:, None] == index[None, :]
    chosen = chosen.astype(table.dtype)
    return lookup(table, index), jnp.tensordot(chosen, tangents[0], (0, 0), precision="highest")


@jax.custom_jvp
def row_logsumexp(
    logits: Float[Array, "rows columns"], where: Bool[Array, "rows columns"]
) -> Float[Array, "rows"]:
    """`log Σ exp` of each row's chosen logits: `-inf`, with zero gradient, if it has none."""
    return _softmax_parts(logits, where)[0]


@row_logsumexp.defjvp
def _row_logsumexp_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    # The weights are zero where they are masked, so the gradient needs no mask of its own.
    value, weights, total = _softmax_parts(*primals)
    return value, (weights * tangents[0]).sum(1) / total


def _softmax_parts(logits: Array, where: Array) -> tuple[Array, Array, Array]:
    logits = jnp.where(where, logits, -jnp.inf)
    peak = jax.lax.stop_gradient(logits).max(1)
    empty = peak == -jnp.inf
    weights = jnp.exp(logits - jnp.where(empty, 0, peak)[:, None])
    total = jnp.where(empty, 1, weights.sum(1))
    return peak + jnp.log(total), weights, total


def split_softmax(
    logits: Float[Array, "rows columns"],
    positive: Bool[Array, "rows columns"],
    negative: Bool[Array, "rows columns"],
) -> tuple[Float[Array, "rows columns"], list[Array], list[Array]]:
    """A softmax over each row's positives and another over its negatives, with one `exp` for both.

    Returns the weights before they are divided, and for each side its peak logit and its sum of
    weights: `-inf` and 1 if the side is empty.
    """
    sides, fixed = (positive, negative), jax.lax.stop_gradient(logits)
    peaks = [jnp.where(side, fixed, -jnp.inf).max(1) for side in sides]
    shift = jnp.where(positive, peaks[0][:, None], peaks[1][:, None])
    weights = jnp.exp(jnp.where(positive | negative, logits - shift, -jnp.inf))
    totals = [
        jnp.where(peak == -jnp.inf, 1, row_sum(weights, side))
        for peak, side in zip(peaks, sides, strict=True)
    ]
    return weights, peaks, totals


def split_logsumexp(
    logits: Float[Array, "rows columns"],
    positive: Bool[Array, "rows columns"],
    negative: Bool[Array, "rows columns"],
) -> list[Float[Array, "rows"]]:
    """`row_logsumexp` of the positives, and of the negatives."""
    _, peaks, totals = split_softmax(logits, positive, negative)
    return [peak + jnp.log(total) for peak, total in zip(peaks, totals, strict=True)]


def softplus(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log(1 + exp(x))`, with derivatives that are accurate in both tails and finite at `-inf`."""
    small = jnp.exp(jnp.where(x > 0, -x, x))
    return jnp.where(x > 0, x, 0) + _log1p_up_to_one(small)


@jax.custom_jvp
def logaddexp(a: Float[Array, "*#shape"], b: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """`log(exp(a) + exp(b))`, with a finite gradient where both are `-inf`."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + _log1p_up_to_one(jnp.exp(low - jnp.where(high == -jnp.inf, 0, high)))


@logaddexp.defjvp
def _logaddexp_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, b = primals
    gap = jnp.where(b == -jnp.inf, jnp.inf, a - jnp.where(b == -jnp.inf, 0, b))
    share = jax.nn.sigmoid(gap)
    return logaddexp(a, b), share * tangents[0] + (1 - share) * tangents[1]


@jax.custom_jvp
def _log1p_up_to_one(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The series of `2·atanh(x / (2 + x))`, which on a CPU takes a sixth of XLA's `log1p`."""
    z = x / (2 + x)
    total = jnp.zeros_like(z)
    # `z` is at most 1/3, so each term gives three more bits.
    for n in reversed(range(jnp.finfo(x.dtype).nmant // 3 + 1)):
        total = total * (z * z) + 2 / (2 * n + 1)
    return z * total


_log1p_up_to_one.defjvps(lambda dx, _, x: dx / (1 + x))
