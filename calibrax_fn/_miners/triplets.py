"""Miners that choose one negative for each anchor-positive pair, or one triplet for each anchor."""

from collections.abc import Callable
from typing import Any, Literal, Unpack

from jaxtyping import Array

from calibrax_fn._blocked.blocks import Block
from calibrax_fn._blocked.matrices import batch_pairs
from calibrax_fn._blocked.positives import Positive
from calibrax_fn._contract.types import (
    Distance,
    Embeddings,
    Key,
    Labels,
    Precision,
    Reference,
    Scalar,
    Size,
    Where,
)
from calibrax_fn._geometry.reductions import is_column, row_pick
from calibrax_fn._miners.decorator import miner_function
from calibrax_fn._miners.mined import Mined, MinedIndices
from calibrax_fn._miners.selecting import Choice, lowest, masks_of, per_anchor, per_pair


@miner_function()
def mine_hard_negatives(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: Distance = "euclidean",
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
        nearest = lowest(block.scores, block.negative)
        return lambda _: nearest

    matrix = batch_pairs(emb, labels, where, distance, precision, reference)
    return per_pair(chooser, matrix, max_positives, reference)


@miner_function()
def mine_semihard(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: Distance = "euclidean",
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
            return lowest(d_an, block.negative & (d_an > d_ap) & (d_an < d_ap + margin))

        return choose

    matrix = batch_pairs(emb, labels, where, distance, precision, reference)
    return per_pair(chooser, matrix, max_positives, reference, margin)


@miner_function()
def mine_batch_hard(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: Distance = "euclidean",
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

    def choose(block: Block) -> tuple[Choice, Choice]:
        return lowest(-block.scores, block.positive), lowest(block.scores, block.negative)

    return per_anchor(choose, batch_pairs(emb, labels, where, distance, precision, reference))


@miner_function()
def mine_easy_positive(
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    distance: Distance = "l2",
    negatives: Literal["semihard", "hard", "all"] = "semihard",
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> Mined:
    """For every anchor, its nearest positive, which lets a class keep several clusters.

    With it goes the nearest negative that is farther than that positive (`"semihard"`) or the
    nearest of all (`"hard"`), in one slot per row; or `"all"` negatives, as `MinedPairs`.
    Xuan et al., "Improved Embeddings with Easy Positive Triplet Mining", WACV 2020.

    >>> emb, labels = jnp.array([[0.0], [1.0], [5.0], [7.0]]), jnp.array([0, 0, 0, 1])
    >>> mined = cfn.mine_easy_positive(emb, labels, distance="euclidean")
    >>> mined.anchors[mined.mask].tolist(), mined.positives[mined.mask].tolist()
    ([0, 1], [1, 0])
    """

    def choose(block: Block) -> tuple[Choice, Choice]:
        positive, allowed = lowest(block.scores, block.positive), block.negative
        if negatives == "semihard":
            allowed &= block.scores > row_pick(block.scores, positive[0])[:, None]
        return positive, lowest(block.scores, allowed)

    def with_all(block: Block, _: None) -> tuple[Array, Array]:
        column, found = lowest(block.scores, block.positive)
        return found[:, None] & is_column(column, block.scores.shape[1]), block.negative

    matrix = batch_pairs(emb, labels, where, distance, precision, reference)
    return masks_of(with_all, matrix) if negatives == "all" else per_anchor(choose, matrix)
