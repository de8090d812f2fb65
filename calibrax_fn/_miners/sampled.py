"""Miners that draw a negative at random for each anchor-positive pair."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked.blocks import Block, ScoreMatrix
from calibrax_fn._blocked.matrices import batch_pairs
from calibrax_fn._blocked.positives import Positive
from calibrax_fn._contract import options
from calibrax_fn._contract.types import (
    Embeddings,
    Key,
    Labels,
    Precision,
    Reference,
    Scalar,
    Size,
    Where,
)
from calibrax_fn._geometry.distances import SIMILARITY
from calibrax_fn._geometry.reductions import first_true
from calibrax_fn._miners.decorator import miner_function
from calibrax_fn._miners.mined import MinedIndices
from calibrax_fn._miners.selecting import Choice, per_pair


@miner_function()
def mine_random_triplets(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    max_positives: Size | None = None,
    **reference: Unpack[Reference],
) -> MinedIndices:
    """For every ordered anchor-positive pair, one of the anchor's negatives, all equally likely.

    It needs a `key`. Slots are as in `mine_hard_negatives`.

    >>> mined = cfn.mine_random_triplets(jnp.eye(3), jnp.array([0, 0, 1]), jax.random.key(0))
    >>> mined.negatives[mined.mask].tolist()
    [2, 2]
    """

    def weigh(block: Block, _: None) -> Array:
        return block.negative.astype(jnp.float32)

    matrix = batch_pairs(emb, labels, where, SIMILARITY, "highest", reference)
    return _draw(weigh, matrix, key, max_positives, reference)


@miner_function(cutoff=options.positive, max_distance=options.positive)
def mine_distance_weighted(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    cutoff: Scalar = 0.5,
    max_distance: Scalar = 1.4,
    max_positives: Size | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> MinedIndices:
    """For every ordered anchor-positive pair, a negative drawn so that all distances are covered.

    Its chance is proportional to `1 / q(max(d, cutoff))`, where `d` is between unit vectors and
    `q(d) = d^(dim−2)·(1 − d²/4)^((dim−3)/2)` is how such distances are spread on the sphere.
    Negatives from `max_distance` on are never drawn; the paper has no such limit, which is
    `max_distance=2`. It needs a `key`. Slots are as in `mine_hard_negatives`.
    Wu et al., "Sampling Matters in Deep Embedding Learning", ICCV 2017.

    >>> emb, labels = jnp.array([[1.0, 0], [1, 0], [-1, 0], [1, 1]]), jnp.array([0, 0, 1, 2])
    >>> mined = cfn.mine_distance_weighted(emb, labels, jax.random.key(0))
    >>> mined.negatives[mined.mask].tolist()
    [3, 3]
    """
    dim = emb.shape[1]

    def weigh(block: Block, limits: tuple[Array, Array]) -> Array:
        d2 = jnp.maximum(block.scores, jnp.square(limits[0]))
        allowed = block.negative & (d2 < jnp.minimum(jnp.square(limits[1]), 4))
        rarity = -(dim - 2) / 2 * jnp.log(d2) - (dim - 3) / 2 * jnp.log(1 - d2 / 4)
        peak = jnp.where(allowed, rarity, -jnp.inf).max(1, keepdims=True)
        return jnp.where(allowed, jnp.exp(rarity - peak), 0)

    matrix = batch_pairs(emb, labels, where, "l2_squared", precision, reference)
    return _draw(weigh, matrix, key, max_positives, reference, (cutoff, max_distance))


def _draw(
    weigh: Callable[[Block, Any], Float[Array, "rows columns"]],
    matrix: ScoreMatrix,
    key: Key | None,
    max_positives: Size | None,
    reference: Reference,
    given: Any = None,
) -> MinedIndices:
    """Draws a run of columns and then a column in it, so that a draw is no pass over the block."""
    if key is None:
        raise ValueError("This miner draws at random, so it needs a `key`.")
    batch, width = matrix.shape
    run = 2 ** math.ceil(math.log2(max(width, 1)) / 2)

    def chooser(block: Block, shared: tuple[Any, Any]) -> Callable[[Positive], Choice]:
        weights = jnp.pad(weigh(block, shared[1]), ((0, 0), (0, -width % run)))
        runs = weights.reshape(len(weights), -1, run)
        totals = runs.sum(2)

        def choose(positive: Positive) -> Choice:
            # Drawn for the whole batch, so that the result does not depend on how it is cut.
            key = jax.random.fold_in(shared[0], positive.ordinal)
            coarse, fine = jax.random.uniform(key, (2, batch), runs.dtype)[:, block.anchors]
            which, found = _quantile(totals, coarse)
            inside = jnp.take_along_axis(runs, which[:, None, None], 1, mode="clip")[:, 0]
            return which * run + _quantile(inside, fine)[0], found

        return choose

    return per_pair(chooser, matrix, max_positives, reference, (key, given))


def _quantile(weights: Float[Array, "rows columns"], share: Float[Array, "rows"]) -> Choice:
    """The column at which each row reaches a share of its weight; never one of weight zero."""
    reached = jnp.where(weights > 0, jnp.cumsum(weights, 1), -1)
    return first_true((weights > 0) & (reached >= share[:, None] * reached.max(1, keepdims=True)))
