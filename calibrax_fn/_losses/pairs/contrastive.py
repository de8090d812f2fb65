"""Losses with one term for each pair."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn._blocked.blocks import Block, row_count
from calibrax_fn._blocked.matrices import half_of_pairs, worth_folding
from calibrax_fn._contract.options import non_negative, one_of
from calibrax_fn._contract.types import LossValue, Scalar
from calibrax_fn._geometry.distances import SIMILARITY
from calibrax_fn._geometry.reductions import row_sum, softplus
from calibrax_fn._losses.custom.decorator import Terms, reduce_rows
from calibrax_fn._losses.custom.pair_scores import Pairs, pair_loss, twin
from calibrax_fn._losses.params.containers import LogitScale
from calibrax_fn._losses.params.marks import Frozen


@pair_loss("euclidean", unordered=True)
def contrastive_loss(pairs: Pairs, *, margin: Scalar = 1.0) -> LossValue:
    """Pull a class together, and push other classes out to `margin`.

    Terms are the unordered pairs: `d²` for the same class, else `max(0, margin − d)²`, where `d` is
    Euclidean on the raw vectors. With `reduction="none"` a pair gives half to each of its rows.
    Hadsell, Chopra and LeCun, CVPR 2006.

    >>> emb, labels = jnp.array([[0.0], [2.0], [2.5]]), jnp.array([0, 0, 1])
    >>> float(cfn.contrastive_loss(None, emb, labels, reduction="sum"))
    4.25
    """
    share = 0.5 if pairs.within else 1.0

    def terms(block: Block, margin: Array) -> Terms:
        d, valid = block.scores, block.positive | block.negative
        gap = jnp.where(block.positive, d, jax.nn.relu(margin - d))
        return share * row_sum(jnp.square(gap), valid), share * row_count(block, valid)

    return reduce_rows(terms, pairs.matrix, pairs.reduction, margin=margin)


@pair_loss()
def siglip_loss(pairs: Pairs, params: LogitScale | Frozen) -> LossValue:
    """Classify every pair as same or different, with a learned scale and bias.

    Terms are the queries that have a valid pair: the sum over its pairs of
    `softplus(∓(exp(log_scale)·s + bias))`, minus for a positive. A batch without positives still
    trains. Zhai et al., "Sigmoid Loss for Language Image Pre-Training", ICCV 2023.

    >>> emb, labels = jnp.array([[1.0, 0.0], [1.0, 0.0]]), jnp.array([0, 0])
    >>> round(float(cfn.siglip_loss(cfn.init_logit_scale(), emb, labels)), 4)
    0.6931
    """

    def terms(block: Block, params: LogitScale) -> Terms:
        logits = jnp.exp(params.log_scale) * block.scores + params.bias
        valid = block.positive | block.negative
        return row_sum(softplus(jnp.where(block.positive, -logits, logits)), valid), valid.any(1)

    symmetric = pairs.within and pairs.mined is None and pairs.reduction != "none"
    if pairs.batch is None or not (symmetric and worth_folding(pairs.matrix)):
        return reduce_rows(terms, pairs.matrix, pairs.reduction, params=params)
    emb, labels, where, precision, _ = pairs.batch
    parts = half_of_pairs(emb, labels, where, SIMILARITY, precision)
    total = sum(times * reduce_rows(terms, part, "sum", params=params) for times, part in parts)
    queries = jnp.sum(len(emb) if where is None else where, dtype=emb.dtype)
    return jnp.asarray(total) / (jnp.maximum(queries, 1) if pairs.reduction == "mean" else 1)


@pair_loss(reduction=one_of("mean"), pos_weight=non_negative, neg_weight=non_negative)
def threshold_consistent_margin_loss(
    pairs: Pairs,
    *,
    pos_margin: Scalar = 0.9,
    neg_margin: Scalar = 0.5,
    pos_weight: Scalar = 1.0,
    neg_weight: Scalar = 1.0,
) -> LossValue:
    """Hold all classes to the same two cosines, so that one threshold suits them all.

    `pos_weight` times the mean of `pos_margin − s` over the positive pairs at or below that margin,
    plus `neg_weight` times the mean of `s − neg_margin` over the negative pairs at or above theirs.
    It is a regulariser, to be combined with another loss. `reduction` must be `"mean"`.
    Zhang et al., "Threshold-Consistent Margin Loss for Open-World Deep Metric Learning", ICLR 2024.

    >>> round(float(cfn.threshold_consistent_margin_loss(None, jnp.eye(2), jnp.array([0, 0]))), 4)
    0.9
    """

    def hard_pairs(block: Block, margin: Array, positive: bool) -> Terms:
        excess = margin - block.scores if positive else block.scores - margin
        hard = (block.positive if positive else block.negative) & (excess >= 0)
        return row_sum(excess, hard), row_count(block, hard)

    pull = reduce_rows(hard_pairs, pairs.matrix, "mean", margin=pos_margin, positive=True)
    push = reduce_rows(hard_pairs, pairs.matrix, "mean", margin=neg_margin, positive=False)
    return pull * pos_weight + push * neg_weight


contrastive_from_similarity = twin(contrastive_loss)
siglip_from_similarity = twin(siglip_loss)
threshold_consistent_margin_from_similarity = twin(threshold_consistent_margin_loss)
