"""The contrastive loss."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp

from calibrax_fn import custom
from calibrax_fn.custom import (
    Block,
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


def _terms(block: Block, margin: Scalar, share: float) -> TermsAndRatios:
    d, valid = block.scores, block.positive | block.negative
    gap, count = jnp.where(block.positive, d, jax.nn.relu(margin - d)), row_count(block, valid)
    active = row_count(block, valid & (gap > 0)), count
    return share * row_sum(jnp.square(gap), valid), share * count, {"active": active}


@custom.loss()
def contrastive_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 1.0,
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """Pull each class together, and push other classes out to `margin`.

        d² for a positive pair,  max(0, margin − d)² for a negative one

    The terms are the unordered pairs, and `d` is the Euclidean distance between raw embeddings.
    With `reduction="none"` a pair gives half to each of its rows.

    Hadsell, Chopra and LeCun, CVPR 2006.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        margin: The distance beyond which a negative pair costs nothing.
        has_aux: Also return `{"active": ...}`, the share of pairs whose term is not zero.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.array([[0.0], [2.0], [2.5]]), jnp.array([0, 0, 1])
    >>> float(cfn.contrastive_loss(None, emb, labels, reduction="sum"))
    4.25
    """
    pairs = pair_scores(emb, labels, where, distance="euclidean", unordered=True, **shared)
    # Within a batch each pair appears twice.
    share = 0.5 if pairs.square else 1.0
    return reduce_rows(_terms, pairs, reduction, has_aux=has_aux, margin=margin, share=share)


@custom.loss()
def contrastive_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    margin: Scalar = 1.0,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`contrastive_loss` on similarities that you have computed.

        d² for a positive pair,  max(0, margin − d)² for a negative one

    The distances `d` are `1 − similarity`, and every valid entry is a term.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        margin: The distance beyond which a negative pair costs nothing.
        has_aux: Also return `{"active": ...}`, the share of pairs whose term is not zero.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.contrastive_from_similarity(None, scores, same)), 4)
    0.3
    """
    pairs = given_scores(1 - similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, has_aux=has_aux, margin=margin, share=1.0)
