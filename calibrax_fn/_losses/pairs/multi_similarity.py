"""The multi-similarity loss."""

from typing import Unpack

import jax.numpy as jnp

from calibrax_fn import custom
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
    given_scores,
    pair_scores,
    reduce_rows,
    softplus,
    split_logsumexp,
)


def _terms(block: Block, alpha: Scalar, beta: Scalar, base: Scalar) -> Terms:
    logits = jnp.where(block.positive, -alpha, beta) * (block.scores - base)
    pull, push = split_logsumexp(logits, block.positive, block.negative)
    return softplus(pull) / alpha + softplus(push) / beta, jnp.maximum(pull, push) != -jnp.inf


@custom.loss(alpha=custom.positive, beta=custom.positive, base=custom.finite)
def multi_similarity_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    alpha: Scalar = 2.0,
    beta: Scalar = 50.0,
    base: Scalar = 0.5,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """Raise the positives above `base` and lower the negatives below it, the hardest most.

        log(1 + Σ_p exp(−alpha · (s_ap − base))) / alpha
        + log(1 + Σ_n exp(beta · (s_an − base))) / beta

    The terms are the anchors that have a pair, and `s` is the cosine similarity. The paper puts
    `mine_multi_similarity` in front of it.

    Wang et al., "Multi-Similarity Loss with General Pair Weighting", CVPR 2019.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        alpha: The inverse temperature for the positives.
        beta: The inverse temperature for the negatives.
        base: The similarity that parts the two.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.multi_similarity_loss(None, jnp.eye(2), jnp.array([0, 0]))), 4)
    0.6566
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(_terms, pairs, reduction, alpha=alpha, beta=beta, base=base)


@custom.loss(alpha=custom.positive, beta=custom.positive, base=custom.finite)
def multi_similarity_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    alpha: Scalar = 2.0,
    beta: Scalar = 50.0,
    base: Scalar = 0.5,
    reduction: Reduction = "mean",
) -> LossValue:
    """`multi_similarity_loss` on similarities that you have computed.

        log(1 + Σ_p exp(−alpha · (s_ap − base))) / alpha
        + log(1 + Σ_n exp(beta · (s_an − base))) / beta

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        alpha: The inverse temperature for the positives.
        beta: The inverse temperature for the negatives.
        base: The similarity that parts the two.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.multi_similarity_from_similarity(None, scores, same)), 4)
    0.4991
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, alpha=alpha, beta=beta, base=base)
