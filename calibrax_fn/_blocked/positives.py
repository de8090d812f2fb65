"""Looping over the k-th positive of every row at once.

A sum over (anchor, positive, other) seems to need a `batch³` tensor, since shapes are static. A
`while_loop` with one trip per positive of the fullest row needs `batch²`, for any labels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, PyTree

from calibrax_fn._blocked.blocks import Block
from calibrax_fn._blocked.fused import recomputed, with_fused_gradient
from calibrax_fn._contract.placement import varying_like
from calibrax_fn._geometry.reductions import first_true, row_pick

Carry = TypeVar("Carry")


class Positive(NamedTuple):
    """One positive of each row of a block: the first of each, then the second, and so on.

    Attributes:
        ordinal: Which of them it is, from 0.
        column: Its column in each row.
        found: Whether the row has that many positives. The terms of other rows are ignored.
        score: Its score.
        here: A mask of its column.
    """

    ordinal: Integer[Array, ""]
    column: Integer[Array, "rows"]
    found: Bool[Array, "rows"]
    score: Float[Array, "rows"]
    here: Bool[Array, "rows columns"]


def fold_positives(step: Callable[[Carry, Positive], Carry], start: Carry, block: Block) -> Carry:
    """Pass a carry through `step` with each row's first positive, then its second, and so on."""
    width = block.scores.shape[1]
    columns = jnp.arange(width, dtype=jnp.int32)[None, :]
    first_column = columns[:, ::8]

    def trip(state: tuple[Array, Array, Carry]) -> tuple[Array, Array, Carry]:
        ordinal, left, carry = state
        zeros_below = jax.lax.population_count(~left & (left - 1)).astype(jnp.int32)
        column = jnp.where(left > 0, first_column + zeros_below, width).min(1)
        found = column < width
        inside = jnp.where(found, column, 0)
        score = jnp.take_along_axis(block.scores, inside[:, None], 1, mode="promise_in_bounds")
        positive = Positive(ordinal, inside, found, score[:, 0], columns == column[:, None])
        left = jnp.where(first_column // 8 == column[:, None] // 8, left & (left - 1), left)
        return ordinal + 1, left, step(carry, positive)

    # Eight columns to a byte, so that finding the next positive is no pass over the block.
    left = jnp.packbits(block.positive, axis=1, bitorder="little")
    state = varying_like((jnp.int32(0), left, start), block)
    return jax.lax.while_loop(lambda state: state[1].any(), trip, state)[2]


def sum_over_positives(
    term: Callable[[Block, Positive, Any], tuple[Array, Any]], block: Block, options: PyTree
) -> tuple[Float[Array, "rows"], Float[Array, "rows"]]:
    """For each row, the sums of `term(block, positive, options)`, a value and a count.

    The floats in `options` are scalars, which `term` gets as `(rows, 1)` columns. It must be finite
    even for a row whose positive is not `found`.
    """

    def for_each_row(x: Array) -> Array:
        return jnp.broadcast_to(x, (len(block.scores), 1)) if eqx.is_inexact_array(x) else x

    return _fused_sum(term, block, jax.tree.map(for_each_row, options), lambda rows: rows)


def sum_over_positives_sharing(
    term: Callable[[Block, Positive, Any], Float[Array, "rows"]],
    block: Block,
    shared: PyTree,
    by_row: bool,
) -> Float[Array, "..."]:
    """`sum_over_positives` of a term that reads arrays common to all rows.

    The rows are added up, unless `by_row`. Then each has a gradient of its own by those arrays, too
    much to carry. That is left to autodiff, with a trip for each column, most of which do nothing.
    """
    if not by_row:
        return _fused_sum(lambda *given: (term(*given), 0), block, shared, jnp.sum)[0]
    ordinals = jnp.where(block.positive, jnp.cumsum(block.positive, 1, jnp.int32) - 1, -1)
    trips, (block, shared) = ordinals.max() + 1, varying_like((block, shared), block)

    def terms(ordinal: Array) -> Array:
        here = ordinals == ordinal
        column, found = first_true(here)
        positive = Positive(ordinal, column, found, row_pick(block.scores, column), here)
        return jnp.where(found, term(block, positive, shared), 0)

    @recomputed
    def trip(ordinal: Array) -> Array:
        return jax.lax.cond(
            ordinal < trips, terms, lambda _: jnp.zeros_like(block.scores[:, 0]), ordinal
        )

    return jax.lax.map(trip, jnp.arange(ordinals.shape[1], dtype=jnp.int32)).sum(0)


def _fused_sum(
    term: Callable[[Block, Positive, Any], tuple[Array, Any]],
    block: Block,
    options: PyTree,
    finish: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """The sums of the values and the counts. The gradient is summed in the same loop."""

    def terms(block: Block, positive: Positive, options: PyTree) -> tuple[Array, Array]:
        values, counts = term(block, positive, options)
        counts = jax.lax.stop_gradient(jnp.asarray(counts, values.dtype))
        return jnp.where(positive.found, values, 0), jnp.where(positive.found, counts, 0)

    def value(operands: PyTree) -> tuple[Array, Array]:
        block, options = operands

        def step(sums: PyTree, positive: Positive) -> PyTree:
            return jax.tree.map(jnp.add, sums, terms(block, positive, options))

        sums, counts = fold_positives(step, (jnp.zeros_like(block.scores[:, 0]),) * 2, block)
        return finish(sums), counts

    def value_and_grad(moving: PyTree, fixed: PyTree) -> tuple[tuple[Array, Array], PyTree]:
        block, _ = eqx.combine(moving, fixed)

        def step(carry: PyTree, positive: Positive) -> PyTree:
            def of(moving: PyTree, score: Array) -> tuple[Array, Array]:
                block, options = eqx.combine(moving, fixed)
                return terms(block, positive._replace(score=score), options)

            values, pull_back, counts = jax.vjp(of, moving, positive.score, has_aux=True)
            (d_block, d_options), d_score = pull_back(jnp.ones_like(values))
            if d_block.scores is not None:
                own = jnp.where(positive.here, d_score[:, None], 0)
                d_block = d_block._replace(scores=d_block.scores + own)
            return jax.tree.map(jnp.add, carry, (values, counts, (d_block, d_options)))

        zeros = jax.tree.map(jnp.zeros_like, (block.scores[:, 0], block.scores[:, 0], moving))
        sums, counts, gradient = fold_positives(step, zeros, block)
        return (finish(sums), counts), gradient

    return with_fused_gradient(value, value_and_grad, varying_like((block, options), block))
