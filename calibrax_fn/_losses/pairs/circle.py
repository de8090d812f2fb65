"""The circle loss."""

from typing import Unpack

import jax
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


def _terms(block: Block, margin: Scalar, scale: Scalar) -> Terms:
    error = jnp.where(block.positive, 1 - block.scores, block.scores)
    logits = jax.lax.stop_gradient(jax.nn.relu(error + margin)) * (error - margin) * scale
    both = jnp.add(*split_logsumexp(logits, block.positive, block.negative))
    return softplus(both), both != -jnp.inf


@custom.loss()
def circle_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.4,
    scale: Scalar = 80.0,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """Move each similarity at a pace that grows with its distance from where it should be.

        log(1 + Σ_p exp(−scale · w_p · (s_ap − 1 + margin))
              · Σ_n exp(scale · w_n · (s_an − margin)))

    The terms are the anchors that have both a positive and a negative. The weights
    `w_p = max(0, 1 + margin − s_ap)` and `w_n = max(0, s_an + margin)` are constants to the
    gradient.

    Sun et al., "Circle Loss", CVPR 2020.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        margin: Positives should rise above `1 − margin`, and negatives fall below `margin`.
        scale: The inverse temperature.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.circle_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 1)
    54.4
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(_terms, pairs, reduction, margin=margin, scale=scale)


@custom.loss()
def circle_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    margin: Scalar = 0.4,
    scale: Scalar = 80.0,
    reduction: Reduction = "mean",
) -> LossValue:
    """`circle_loss` on similarities that you have computed.

        log(1 + Σ_p exp(−scale · w_p · (s_ap − 1 + margin))
              · Σ_n exp(scale · w_n · (s_an − margin)))

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        margin: Positives should rise above `1 − margin`, and negatives fall below `margin`.
        scale: The inverse temperature.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.circle_from_similarity(None, scores, same)), 4)
    26.4
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, margin=margin, scale=scale)
