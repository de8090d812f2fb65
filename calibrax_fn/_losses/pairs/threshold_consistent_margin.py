"""The threshold-consistent margin loss."""

from typing import Any, Literal, Unpack

import jax.numpy as jnp

from calibrax_fn import custom
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    PairMask,
    PairOptions,
    PairScores,
    Scalar,
    Similarity,
    TermsAndRatios,
    Where,
    given_scores,
    pair_scores,
    reduce_rows,
    row_count,
    row_sum,
)


def _hard_pairs(block: Block, margins: tuple[Scalar, Scalar], positive: bool) -> TermsAndRatios:
    """The terms of the positives or of the negatives, and the active share of both."""
    excess = jnp.where(block.positive, margins[0] - block.scores, block.scores - margins[1])
    valid = block.positive | block.negative
    hard = (block.positive if positive else block.negative) & (excess >= 0)
    active = row_count(block, valid & (excess >= 0)), row_count(block, valid)
    return row_sum(excess, hard), row_count(block, hard), {"active": active}


def _both_sides(
    pairs: PairScores, margins: tuple[Scalar, Scalar], weights: tuple[Scalar, Scalar], has_aux: bool
) -> Any:
    pull, aux = reduce_rows(_hard_pairs, pairs, has_aux=True, margins=margins, positive=True)
    push = reduce_rows(_hard_pairs, pairs, margins=margins, positive=False)
    value = pull * weights[0] + push * weights[1]
    return (value, aux) if has_aux else value


@custom.loss(pos_weight=custom.non_negative, neg_weight=custom.non_negative)
def threshold_consistent_margin_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    pos_margin: Scalar = 0.9,
    neg_margin: Scalar = 0.5,
    pos_weight: Scalar = 1.0,
    neg_weight: Scalar = 1.0,
    has_aux: bool = False,
    where: Where = None,
    reduction: Literal["mean"] = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """Hold all classes to the same two similarities, so that one threshold suits them all.

        pos_weight · mean(pos_margin − s) + neg_weight · mean(s − neg_margin)

    The first mean is over the positive pairs at or below `pos_margin`, and the second over the
    negative pairs at or above `neg_margin`. `s` is the cosine similarity. It is a regulariser, for
    `combined_loss`.

    Zhang et al., "Threshold-Consistent Margin Loss for Open-World Deep Metric Learning", ICLR 2024.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        pos_margin: The similarity that positive pairs should reach.
        neg_margin: The similarity that negative pairs should stay below.
        pos_weight: The weight of the first mean.
        neg_weight: The weight of the second.
        has_aux: Also return `{"active": ...}`, the share of pairs that miss their margin.
        where: The examples that count.
        reduction: Only `"mean"`, since the loss is no sum over examples.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.threshold_consistent_margin_loss(None, jnp.eye(2), jnp.array([0, 0]))), 4)
    0.9
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return _both_sides(pairs, (pos_margin, neg_margin), (pos_weight, neg_weight), has_aux)


@custom.loss(pos_weight=custom.non_negative, neg_weight=custom.non_negative)
def threshold_consistent_margin_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    pos_margin: Scalar = 0.9,
    neg_margin: Scalar = 0.5,
    pos_weight: Scalar = 1.0,
    neg_weight: Scalar = 1.0,
    has_aux: bool = False,
    reduction: Literal["mean"] = "mean",
) -> Any:
    """`threshold_consistent_margin_loss` on similarities that you have computed.

        pos_weight · mean(pos_margin − s) + neg_weight · mean(s − neg_margin)

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        pos_margin: The similarity that positive pairs should reach.
        neg_margin: The similarity that negative pairs should stay below.
        pos_weight: The weight of the first mean.
        neg_weight: The weight of the second.
        has_aux: Also return `{"active": ...}`, the share of pairs that miss their margin.
        reduction: Only `"mean"`, since the loss is no sum over examples.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.threshold_consistent_margin_from_similarity(None, scores, same)), 4)
    0.4
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return _both_sides(pairs, (pos_margin, neg_margin), (pos_weight, neg_weight), has_aux)
