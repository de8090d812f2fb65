"""FastAP: average precision from histograms."""

from typing import Unpack

import jax.numpy as jnp

from calibrax_fn import custom
from calibrax_fn._losses.pairs.histogram import pair_histograms
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    Reduction,
    Similarity,
    Size,
    Terms,
    Where,
    given_scores,
    mean_of,
    pair_scores,
    reduce_rows,
    row_count,
)


def _terms(block: Block, num_bins: Size) -> Terms:
    positive, negative = pair_histograms(block, num_bins)
    wrong, ranked = jnp.cumsum(negative, 1), jnp.cumsum(positive + negative, 1)
    count = row_count(block, block.positive)
    return mean_of((positive * wrong / jnp.where(ranked > 0, ranked, 1)).sum(1), count), count > 0


@custom.loss()
def fast_ap_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    num_bins: Size = 10,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """One minus each anchor's average precision, with its ranking cut into bins.

        1 − Σ_r (h⁺_r · H⁺_r / H_r) / Σ_r h⁺_r

    The terms are the anchors that have a positive. `h` are the histograms of an anchor's cosine
    similarities, from 1 down, and `H` their running sums.

    Cakir et al., "Deep Metric Learning to Rank", CVPR 2019.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        num_bins: The histograms have one node more than this, from a similarity of −1 to 1.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.fast_ap_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.5
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(_terms, pairs, reduction, num_bins=num_bins)


@custom.loss()
def fast_ap_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    num_bins: Size = 10,
    reduction: Reduction = "mean",
) -> LossValue:
    """`fast_ap_loss` on similarities that you have computed.

        1 − Σ_r (h⁺_r · H⁺_r / H_r) / Σ_r h⁺_r

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        num_bins: The histograms have one node more than this, from a similarity of −1 to 1.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.fast_ap_from_similarity(None, scores, same)), 4)
    0.6
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, num_bins=num_bins)
