"""Miners that choose one negative for each anchor-positive pair, or one triplet for each anchor."""

from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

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
from calibrax_fn.geometry.blocks import Block, ScoreMatrix, map_blocks
from calibrax_fn.geometry.matrices import batch_pairs
from calibrax_fn.geometry.positives import Positive, fold_positives
from calibrax_fn.miners.entry import miner_function
from calibrax_fn.miners.mined import MinedIndices

# A column for each row of a block, and whether there was one to choose.
Choice = tuple[Integer[Array, "rows"], Bool[Array, "rows"]]


@miner_function
def mine_hard_negatives(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: str = "euclidean",
    max_positives: Size | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> MinedIndices:
    """For every ordered anchor-positive pair, the negative nearest the anchor.

    There are `batch · (batch − 1)` slots, or `batch · max_positives`. An anchor with more positives
    than that sets `.overflow`. Ties go to the lowest index.

    >>> emb, labels = jnp.array([[0.0], [1.0], [3.0], [9.0]]), jnp.array([0, 0, 1, 2])
    >>> mined = cfn.mine_hard_negatives(emb, labels)
    >>> mined.anchors[mined.mask].tolist(), mined.negatives[mined.mask].tolist()
    ([0, 1], [2, 2])
    """

    def chooser(block: Block, _: None) -> Callable[[Positive], Choice]:
        nearest = _lowest(block.scores, block.negative)
        return lambda _: nearest

    matrix = batch_pairs(emb, labels, where, distance, precision, reference)
    return _per_pair(chooser, matrix, max_positives, reference)


@miner_function
def mine_semihard(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: str = "euclidean",
    margin: Scalar = 1.0,
    max_positives: Size | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> MinedIndices:
    """For every ordered anchor-positive pair, the nearest negative in `(d_ap, d_ap + margin)`.

    A pair with no such negative is masked. Slots and ties are as in `mine_hard_negatives`.
    Schroff et al., "FaceNet", CVPR 2015.

    >>> emb, labels = jnp.array([[0.0], [1.0], [0.5], [1.5]]), jnp.array([0, 0, 1, 2])
    >>> mined = cfn.mine_semihard(emb, labels)
    >>> mined.anchors[mined.mask].tolist(), mined.negatives[mined.mask].tolist()
    ([0], [3])
    """

    def chooser(block: Block, margin: Any) -> Callable[[Positive], Choice]:
        def choose(positive: Positive) -> Choice:
            d_ap, d_an = positive.score[:, None], block.scores
            return _lowest(d_an, block.negative & (d_an > d_ap) & (d_an < d_ap + margin))

        return choose

    matrix = batch_pairs(emb, labels, where, distance, precision, reference)
    return _per_pair(chooser, matrix, max_positives, reference, margin)


@miner_function
def mine_batch_hard(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: str = "euclidean",
    max_positives: Size | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> MinedIndices:
    """For every anchor, its farthest positive and its nearest negative.

    There is one slot per row, which is enough for any `max_positives`. Ties go to the lowest index.
    Hermans et al., "In Defense of the Triplet Loss for Person Re-Identification", 2017.

    >>> emb, labels = jnp.array([[0.0], [1.0], [5.0], [6.0]]), jnp.array([0, 0, 0, 1])
    >>> mined = cfn.mine_batch_hard(emb, labels)
    >>> mined.positives[mined.mask].tolist()
    [2, 2, 0]
    """

    def choose(block: Block, _: None) -> tuple[Array, ...]:
        positives, has_positive = _lowest(-block.scores, block.positive)
        negatives, has_negative = _lowest(block.scores, block.negative)
        return block.anchors, positives, negatives, has_positive & has_negative

    matrix = batch_pairs(emb, labels, where, distance, precision, reference)
    if 0 in matrix.shape:
        return _nothing()
    anchors, positives, negatives, mask = map_blocks(choose, matrix, None)
    return MinedIndices(anchors, positives, negatives, mask, jnp.array(False))


def _lowest(values: Float[Array, "rows columns"], where: Bool[Array, "rows columns"]) -> Choice:
    """The first column that holds each row's lowest chosen value."""
    width = values.shape[1]
    # Two plain reductions vectorise, where `argmin` does not.
    lowest = jnp.where(where & ~jnp.isnan(values), values, jnp.inf).min(1, keepdims=True)
    columns = jnp.arange(width, dtype=jnp.int32)[None, :]
    column = jnp.where(where & (values == lowest), columns, width).min(1)
    return jnp.where(column < width, column, 0), column < width


def _per_pair(
    chooser: Callable[[Block, Any], Callable[[Positive], Choice]],
    matrix: ScoreMatrix,
    max_positives: Size | None,
    reference: Reference,
    options: Any = None,
) -> MinedIndices:
    """Slot `k · batch + a` holds anchor `a`, its `k`-th positive and the negative chosen for it."""
    batch, width = matrix.shape
    if 0 in matrix.shape:
        return _nothing()
    most = max(width - (reference.get("ref_emb") is None), 1)
    room = most if max_positives is None else int(max_positives)

    def mine(block: Block, options: Any) -> tuple[Array, ...]:
        choose = chooser(block, options)

        def step(slots: tuple[Array, ...], positive: Positive) -> tuple[Array, ...]:
            negative, found = choose(positive)
            new = positive.column, negative, positive.found & found
            at = positive.ordinal
            return tuple(x.at[:, at].set(y, mode="drop") for x, y in zip(slots, new, strict=True))

        indices = jnp.zeros((len(block.anchors), room), jnp.int32)
        slots = fold_positives(step, (indices, indices, indices > 0), block)
        return *slots, block.positive.sum(1) > room

    *slots, overflow = map_blocks(mine, matrix, options)
    positives, negatives, mask = (x.T.ravel() for x in slots)
    anchors = jnp.tile(jnp.arange(batch, dtype=jnp.int32), room)
    return MinedIndices(anchors, positives, negatives, mask, overflow.any())


def _nothing() -> MinedIndices:
    none = jnp.zeros(0, jnp.int32)
    return MinedIndices(none, none, none, jnp.zeros(0, bool), jnp.array(False))
