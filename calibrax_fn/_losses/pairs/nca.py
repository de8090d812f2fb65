"""Neighbourhood components analysis."""

from typing import Unpack

import jax
import jax.numpy as jnp

from calibrax_fn import custom
from calibrax_fn.custom import (
    Block,
    Distance,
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


def _terms(block: Block, scale: Scalar, log: bool) -> Terms:
    same, other = split_logsumexp(block.scores * -scale, block.positive, block.negative)
    counted = same != -jnp.inf
    odds = jnp.where(counted, other - jnp.where(counted, same, 0), -jnp.inf)
    return softplus(odds) if log else jax.nn.sigmoid(odds), counted


@custom.loss()
def nca_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    scale: Scalar = 1.0,
    log: bool = True,
    distance: Distance = "l2_squared",
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """Make it likely that a neighbour, drawn by a softmax over distances, is of the same class.

        −log q,  where q = Σ_p exp(−scale · d_ap) / Σ_{k≠a} exp(−scale · d_ak)

    The terms are the anchors that have a positive. The paper's first objective is
    `log=False, distance="euclidean_squared"`.

    Goldberger et al., "Neighbourhood Components Analysis", NeurIPS 2004.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        scale: The inverse temperature.
        log: If false, a term is `1 − q`.
        distance: How `d` is measured; see `pairwise_distances`.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.nca_loss(None, jnp.eye(3), jnp.array([0, 0, 1]), log=False)), 4)
    0.5
    """
    pairs = pair_scores(emb, labels, where, distance=distance, **shared)
    return reduce_rows(_terms, pairs, reduction, scale=scale, log=log)


@custom.loss()
def nca_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    scale: Scalar = 1.0,
    log: bool = True,
    reduction: Reduction = "mean",
) -> LossValue:
    """`nca_loss` on similarities that you have computed.

        −log q,  where q = Σ_p exp(−scale · d_ap) / Σ_{k≠a} exp(−scale · d_ak)

    The distances `d` are `1 − similarity`.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        scale: The inverse temperature.
        log: If false, a term is `1 − q`.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.nca_from_similarity(None, scores, same)), 4)
    1.1019
    """
    pairs = given_scores(1 - similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, scale=scale, log=log)
