"""Sums over triplets that are linear in the distances.

Once it is known which hinges are active, their sum is `Σ_j w_j·d_j + count·margin`, where `w_j`
counts the active triplets with `j` as positive, less those with `j` as negative. Only that counting
needs a loop, and it has no derivative.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked.blocks import Block, row_count
from calibrax_fn._blocked.positives import Positive, fold_positives
from calibrax_fn._miners.mined import MinedIndices, fold_triplets, negatives_with


class Counts(NamedTuple):
    """The `w` of a block, and each row's sum of its triplets' weights."""

    weights: Float[Array, "rows columns"]
    total: Float[Array, "rows"]


def weigh_triplets(
    weigh: Callable[[Array, Array], Array], block: Block, mined: MinedIndices | None
) -> Counts:
    """`Counts` with the weight `weigh(d_ap, d_an)` for each triplet, which must not be NaN."""
    block = jax.lax.stop_gradient(block)

    def step(counts: Counts, positive: Positive) -> Counts:
        each = weigh(positive.score[:, None], block.scores).astype(block.scores.dtype)
        each *= negatives_with(block, positive, mined).astype(each.dtype)
        found = each.sum(1)
        weights = jnp.where(positive.here, found[:, None], counts.weights - each)
        return Counts(weights, counts.total + found)

    return jax.lax.stop_gradient(fold_positives(step, _zeros(block), block))


def count_triplets(
    holds: Callable[[Array, Array], Array], block: Block, mined: MinedIndices | None
) -> Counts:
    """`weigh_triplets` for a condition. Mined triplets then need no pass over the block."""
    if mined is None:
        return weigh_triplets(holds, block, None)
    d = jax.lax.stop_gradient(block.scores)

    # Sums of whole numbers are exact, so the order in which a device scatters them is immaterial.
    def step(counts: Counts, rows: Array, p: Array, n: Array) -> Counts:
        active = holds(d[rows, p], d[rows, n]).astype(d.dtype)
        weights = counts.weights.at[rows, p].add(active, mode="drop")
        weights = weights.at[rows, n].add(-active, mode="drop")
        return Counts(weights, counts.total.at[rows].add(active, mode="drop"))

    return fold_triplets(step, _zeros(block), block, mined)


def all_triplets(block: Block, mined: MinedIndices | None) -> Counts:
    """The `Counts` of every triplet. They are floats: a batch of 4096 can overflow int32."""
    if mined is not None:
        return count_triplets(lambda d_ap, _: jnp.ones_like(d_ap), block, mined)
    p, n = (row_count(block, side) for side in (block.positive, block.negative))
    weights = jnp.where(block.positive, n[:, None], jnp.where(block.negative, -p[:, None], 0))
    return Counts(weights, p * n)


def _zeros(block: Block) -> Counts:
    zeros = jnp.zeros_like(block.scores)
    return Counts(zeros, zeros[:, 0])
