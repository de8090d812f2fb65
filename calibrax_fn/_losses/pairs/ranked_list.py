"""The ranked list loss."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._geometry.reductions import split_softmax
from calibrax_fn.custom import (
    Block,
    Distance,
    Embeddings,
    Key,
    Labels,
    PairMask,
    PairOptions,
    Reduction,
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


@jax.custom_jvp
def _sum_of_softmax_means(values: Array, logits: Array, positive: Array, negative: Array) -> Array:
    """Each row's softmax-weighted mean of its positives' values, plus that of its negatives'."""
    return (_shares(logits, positive, negative) * values).sum(1)


@_sum_of_softmax_means.defjvp
def _sum_of_softmax_means_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Autodiff through the softmax would hold more arrays of the block's size.
    values, logits, positive, negative = primals
    shares = _shares(logits, positive, negative)
    pull, push = (row_sum(shares * values, side) for side in (positive, negative))
    centred = values - jnp.where(positive, pull[:, None], push[:, None])
    return pull + push, (shares * (tangents[0] + centred * tangents[1])).sum(1)


def _shares(logits: Array, positive: Array, negative: Array) -> Array:
    weights, _, totals = split_softmax(logits, positive, negative)
    return weights / jnp.where(positive, totals[0][:, None], totals[1][:, None])


def _terms(
    block: Block, margin: Scalar, boundary: Any, scales: tuple[Scalar, Scalar], neg_weight: Scalar
) -> TermsAndRatios:
    past = block.scores - (1 + margin / 2 if boundary is None else boundary)
    violation = jnp.where(block.positive, past + margin, -past)
    sides = block.positive & (violation > 0), block.negative & (violation > 0)
    logits = jnp.where(block.positive, *scales) * violation
    side_weights = jnp.where(block.positive, 1 - neg_weight, neg_weight)
    terms = _sum_of_softmax_means(side_weights * violation, logits, *sides)
    valid = block.positive | block.negative
    active = row_count(block, sides[0] | sides[1]), row_count(block, valid)
    return terms, valid.any(1), {"active": active}


@custom.loss(
    boundary=custom.finite,
    pos_scale=custom.finite,
    neg_scale=custom.finite,
    neg_weight=custom.fraction,
)
def ranked_list_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.4,
    boundary: Scalar | None = None,
    pos_scale: Scalar = 0.0,
    neg_scale: Scalar = 10.0,
    neg_weight: Scalar = 0.5,
    distance: Distance = "l2",
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """Push negatives past `boundary`, and pull positives to `margin` inside it, but no further.

        (1 − neg_weight) · mean_p(d_ap − boundary + margin)
        + neg_weight · mean_n(boundary − d_an)

    The terms are the anchors that have a pair. Each mean is over the violations `v` that are
    positive, weighted by `exp(pos_scale · v)` or `exp(neg_scale · v)`.

    Wang et al., "Ranked List Loss for Deep Metric Learning", CVPR 2019.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        margin: The gap between positives and negatives.
        boundary: By default, `1 + margin / 2`.
        pos_scale: How much more the harder positives weigh.
        neg_scale: How much more the harder negatives weigh.
        neg_weight: The negatives' share of the loss.
        distance: How `d` is measured; see `pairwise_distances`.
        has_aux: Also return `{"active": ...}`, the share of pairs with a violation.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.ranked_list_loss(None, jnp.eye(2), jnp.array([0, 0]))), 4)
    0.3071
    """
    pairs = pair_scores(emb, labels, where, distance=distance, **shared)
    options: Any = {"margin": margin, "boundary": boundary, "scales": (pos_scale, neg_scale)}
    return reduce_rows(_terms, pairs, reduction, has_aux=has_aux, neg_weight=neg_weight, **options)


@custom.loss(
    boundary=custom.finite,
    pos_scale=custom.finite,
    neg_scale=custom.finite,
    neg_weight=custom.fraction,
)
def ranked_list_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    margin: Scalar = 0.4,
    boundary: Scalar | None = None,
    pos_scale: Scalar = 0.0,
    neg_scale: Scalar = 10.0,
    neg_weight: Scalar = 0.5,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`ranked_list_loss` on similarities that you have computed.

        (1 − neg_weight) · mean_p(d_ap − boundary + margin)
        + neg_weight · mean_n(boundary − d_an)

    The distances `d` are `1 − similarity`.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        margin: The gap between positives and negatives.
        boundary: By default, `1 + margin / 2`.
        pos_scale: How much more the harder positives weigh.
        neg_scale: How much more the harder negatives weigh.
        neg_weight: The negatives' share of the loss.
        has_aux: Also return `{"active": ...}`, the share of pairs with a violation.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.ranked_list_from_similarity(None, scores, same)), 4)
    0.4381
    """
    pairs = given_scores(1 - similarity, positive_mask, valid_mask)
    options: Any = {"margin": margin, "boundary": boundary, "scales": (pos_scale, neg_scale)}
    return reduce_rows(_terms, pairs, reduction, has_aux=has_aux, neg_weight=neg_weight, **options)
