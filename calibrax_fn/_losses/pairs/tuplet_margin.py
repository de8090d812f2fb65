"""The tuplet margin loss."""

import math
from typing import Unpack

from calibrax_fn import custom
from calibrax_fn._losses.pairs.ntxent import against_negatives
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    Reduction,
    Scalar,
    Similarity,
    Terms,
    Where,
    cos_of_sum,
    given_scores,
    pair_scores,
    reduce_rows,
)


def _terms(block: Block, margin: Scalar, scale: Scalar) -> Terms:
    return against_negatives(block, cos_of_sum(block.scores, -margin) * scale, block.scores * scale)


@custom.loss(margin=custom.angle)
def tuplet_margin_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = math.radians(5.73),
    scale: Scalar = 64.0,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """A softmax against the negatives, with slack so that the hardest do not dominate.

        log(1 + Σ_n exp(scale · (s_an − cos(θ_ap − margin))))

    The terms are the positive pairs. `s` is the cosine similarity, and `θ` the angle.

    Yu and Tao, "Deep Metric Learning with Tuplet Margin Loss", ICCV 2019.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        margin: The slack, in radians.
        scale: The inverse temperature.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.tuplet_margin_loss(None, jnp.eye(3), jnp.array([0, 0, 1]), margin=0)), 4)
    0.6931
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(_terms, pairs, reduction, margin=margin, scale=scale)


@custom.loss(margin=custom.angle)
def tuplet_margin_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    margin: Scalar = math.radians(5.73),
    scale: Scalar = 64.0,
    reduction: Reduction = "mean",
) -> LossValue:
    """`tuplet_margin_loss` on similarities that you have computed.

        log(1 + Σ_n exp(scale · (s_an − cos(θ_ap − margin))))

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        margin: The slack, in radians.
        scale: The inverse temperature.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.tuplet_margin_from_similarity(None, scores, same)), 4)
    1.6851
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, margin=margin, scale=scale)
