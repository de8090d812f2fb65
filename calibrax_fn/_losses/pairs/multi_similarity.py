"""Losses that weigh an anchor's positives, and its negatives, by how hard each is."""

import jax
import jax.numpy as jnp

from calibrax_fn._blocked.blocks import Block
from calibrax_fn._contract.options import finite, fraction, optional, positive
from calibrax_fn._contract.types import Scalar
from calibrax_fn._geometry.reductions import softplus, split_logsumexp, split_softmax
from calibrax_fn._losses.custom.decorator import Terms
from calibrax_fn._losses.custom.pair_scores import by_rows, pair_loss, twin


@pair_loss(alpha=positive, beta=positive, base=finite)
@by_rows
def multi_similarity_loss(
    block: Block, *, alpha: Scalar = 2.0, beta: Scalar = 50.0, base: Scalar = 0.5
) -> Terms:
    """Raise the positives above `base` and lower the negatives below it, the hardest most.

    Terms are the anchors that have a pair: `log(1 + Σ_p exp(−alpha·(s_ap − base))) / alpha +
    log(1 + Σ_n exp(beta·(s_an − base))) / beta`. The paper puts `mine_multi_similarity` before it.
    Wang et al., "Multi-Similarity Loss with General Pair Weighting", CVPR 2019.

    >>> round(float(cfn.multi_similarity_loss(None, jnp.eye(2), jnp.array([0, 0]))), 4)
    0.6566
    """
    logits = jnp.where(block.positive, -alpha, beta) * (block.scores - base)
    pull, push = split_logsumexp(logits, block.positive, block.negative)
    return softplus(pull) / alpha + softplus(push) / beta, jnp.maximum(pull, push) != -jnp.inf


@pair_loss()
@by_rows
def circle_loss(block: Block, *, margin: Scalar = 0.4, scale: Scalar = 80.0) -> Terms:
    """Move each similarity at a pace that grows with its distance from where it should be.

    Terms are the anchors that have both kinds of pair: `log(1 + Σ_p exp(−scale·w_p·(s_ap − 1 +
    margin)) · Σ_n exp(scale·w_n·(s_an − margin)))`. The weights `w_p = max(0, 1 + margin − s_ap)`
    and `w_n = max(0, s_an + margin)` are constants to the gradient.
    Sun et al., "Circle Loss", CVPR 2020.

    >>> round(float(cfn.circle_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 1)
    54.4
    """
    error = jnp.where(block.positive, 1 - block.scores, block.scores)
    logits = jax.lax.stop_gradient(jax.nn.relu(error + margin)) * (error - margin) * scale
    both = jnp.add(*split_logsumexp(logits, block.positive, block.negative))
    return softplus(both), both != -jnp.inf


@pair_loss(
    "l2",
    any_distance=True,
    boundary=optional(finite),
    pos_scale=finite,
    neg_scale=finite,
    neg_weight=fraction,
)
@by_rows
def ranked_list_loss(
    block: Block,
    *,
    margin: Scalar = 0.4,
    boundary: Scalar | None = None,
    pos_scale: Scalar = 0.0,
    neg_scale: Scalar = 10.0,
    neg_weight: Scalar = 0.5,
) -> Terms:
    """Push negatives past `boundary`, and pull positives in to `margin` short of it, no further.

    Terms are the anchors that have a pair: `1 − neg_weight` times a mean of the positives'
    violations `v = d − (boundary − margin)`, plus `neg_weight` times one of the negatives',
    `v = boundary − d`. Each is over the pairs with `v > 0`, weighted by `exp(pos_scale·v)` or
    `exp(neg_scale·v)`. `boundary` defaults to `1 + margin / 2`.
    Wang et al., "Ranked List Loss for Deep Metric Learning", CVPR 2019.

    >>> round(float(cfn.ranked_list_loss(None, jnp.eye(2), jnp.array([0, 0]))), 4)
    0.3071
    """
    past = block.scores - (1 + margin / 2 if boundary is None else boundary)
    violation = jnp.where(block.positive, past + margin, -past)
    sides = block.positive & (violation > 0), block.negative & (violation > 0)
    logits = jnp.where(block.positive, pos_scale, neg_scale) * violation
    weights, _, totals = split_softmax(logits, *sides)
    shares = weights / jnp.where(block.positive, totals[0][:, None], totals[1][:, None])
    terms = shares * violation * jnp.where(block.positive, 1 - neg_weight, neg_weight)
    return terms.sum(1), (block.positive | block.negative).any(1)


multi_similarity_from_similarity = twin(multi_similarity_loss)
circle_from_similarity = twin(circle_loss)
ranked_list_from_similarity = twin(ranked_list_loss)
