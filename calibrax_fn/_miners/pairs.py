"""Miners that keep or drop each pair."""

from typing import Unpack

import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn._blocked.blocks import Block
from calibrax_fn._blocked.matrices import batch_pairs
from calibrax_fn._contract.types import (
    Distance,
    Embeddings,
    Key,
    Labels,
    Precision,
    Reference,
    Scalar,
    Where,
)
from calibrax_fn._miners.decorator import miner_function
from calibrax_fn._miners.mined import MinedPairs
from calibrax_fn._miners.selecting import masks_of


@miner_function()
def mine_multi_similarity(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: Distance = "cosine",
    margin: Scalar = 0.1,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> MinedPairs:
    """The pairs that come within `margin` of the anchor's hardest pair of the other kind.

    A positive is kept if `d_ap > min d_an − margin`, and a negative if `d_an < max d_ap + margin`.
    Wang et al., "Multi-Similarity Loss with General Pair Weighting", CVPR 2019.

    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0]]), jnp.array([0, 0, 1])
    >>> cfn.mine_multi_similarity(emb, labels, distance="euclidean").positive.any(1).tolist()
    [False, True, False]
    """

    def choose(block: Block, margin: Array) -> tuple[Array, Array]:
        d, known = block.scores, ~jnp.isnan(block.scores)
        nearest = jnp.where(block.negative & known, d, jnp.inf).min(1, keepdims=True)
        farthest = jnp.where(block.positive & known, d, -jnp.inf).max(1, keepdims=True)
        return block.positive & (d > nearest - margin), block.negative & (d < farthest + margin)

    return masks_of(choose, batch_pairs(emb, labels, where, distance, precision, reference), margin)


@miner_function()
def mine_pair_margin(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: Distance = "l2",
    pos_margin: Scalar = 0.2,
    neg_margin: Scalar = 0.8,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> MinedPairs:
    """The positives farther than `pos_margin`, and the negatives nearer than `neg_margin`.

    >>> mined = cfn.mine_pair_margin(jnp.eye(3), jnp.array([0, 0, 1]))
    >>> int(mined.positive.sum()), int(mined.negative.sum())
    (2, 0)
    """

    def choose(block: Block, margins: tuple[Array, Array]) -> tuple[Array, Array]:
        d = block.scores
        return block.positive & (d > margins[0]), block.negative & (d < margins[1])

    matrix = batch_pairs(emb, labels, where, distance, precision, reference)
    return masks_of(choose, matrix, (pos_margin, neg_margin))
