"""The sigmoid loss of SigLIP."""

from typing import Unpack

import jax.numpy as jnp

from calibrax_fn import custom
from calibrax_fn._blocked.matrices import half_of_pairs, worth_folding
from calibrax_fn._geometry.distances import SIMILARITY
from calibrax_fn._losses.params.containers import LogitScale
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Frozen,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    Reduction,
    Similarity,
    Terms,
    Where,
    given_scores,
    pair_scores,
    reduce_rows,
    row_sum,
    softplus,
)


def _terms(block: Block, params: LogitScale) -> Terms:
    logits = jnp.exp(params.log_scale) * block.scores + params.bias
    valid = block.positive | block.negative
    return row_sum(softplus(jnp.where(block.positive, -logits, logits)), valid), valid.any(1)


@custom.loss()
def siglip_loss(
    params: LogitScale | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """Classify every pair as same or different, with a learned scale and bias.

        Σ_p softplus(−z_ap) + Σ_n softplus(z_an),  where z = exp(log_scale) · s + bias

    The terms are the anchors that have a valid pair, and `s` is the cosine similarity. A batch
    without positives still trains.

    Zhai et al., "Sigmoid Loss for Language Image Pre-Training", ICCV 2023.

    Args:
        params: From `init_logit_scale`.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.array([[1.0, 0.0], [1.0, 0.0]]), jnp.array([0, 0])
    >>> round(float(cfn.siglip_loss(cfn.init_logit_scale(), emb, labels)), 4)
    0.6931
    """
    pairs = pair_scores(emb, labels, where, **shared)
    symmetric = pairs.square and pairs.mined is None and reduction != "none"
    if not (symmetric and worth_folding(pairs.matrix)):
        return reduce_rows(_terms, pairs, reduction, params=params)
    # The matrix is symmetric, so one of its quarters need not be computed.
    parts = half_of_pairs(emb, labels, where, SIMILARITY, shared.get("precision", "highest"))
    total = sum(times * reduce_rows(_terms, part, "sum", params=params) for times, part in parts)
    anchors = jnp.sum(len(emb) if where is None else where, dtype=emb.dtype)
    return jnp.asarray(total) / (jnp.maximum(anchors, 1) if reduction == "mean" else 1)


@custom.loss()
def siglip_from_similarity(
    params: LogitScale | Frozen,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: Reduction = "mean",
) -> LossValue:
    """`siglip_loss` on similarities that you have computed.

        Σ_p softplus(−z_ap) + Σ_n softplus(z_an),  where z = exp(log_scale) · s + bias

    Args:
        params: From `init_logit_scale`.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> params = cfn.init_logit_scale()
    >>> round(float(cfn.siglip_from_similarity(params, scores, same)), 4)
    4.0735
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, params=params)
