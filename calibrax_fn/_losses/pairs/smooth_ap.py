"""Smooth-AP: average precision with a sigmoid in place of each comparison."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calibrax_fn import custom
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    Positive,
    Reduction,
    Scalar,
    Similarity,
    Size,
    Terms,
    Where,
    given_scores,
    mean_of,
    pair_scores,
    reduce_rows,
    row_sum,
    sum_over_positives,
)


def ranked_above(
    block: Block,
    score: Float[Array, "rows"],
    among: Bool[Array, "rows columns"],
    temperature: Array,
) -> Float[Array, "rows columns"]:
    """How far each of some entries is ranked above its row's `score`, from 0 to 1."""
    gap = (block.scores - score[:, None]) * (1 / temperature)
    return jax.nn.sigmoid(jnp.where(among, gap, -jnp.inf))


def _imprecision(block: Block, positive: Positive, temperature: Array) -> Terms:
    others = (block.positive | block.negative) & ~positive.here
    above = ranked_above(block, positive.score, others, temperature)
    # `R⁻/R`, not `1 − R⁺/R`, which rounds to 0 as the ranking gets good.
    return row_sum(above, block.negative) / (above.sum(1) + 0.5), positive.found


def _terms(block: Block, temperature: Array) -> Terms:
    total, count = sum_over_positives(_imprecision, block, temperature=temperature)
    return mean_of(total, count), count > 0


@custom.loss()
def smooth_ap_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    temperature: Scalar = 0.01,
    chunk_size: Size = 64,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """One minus the smoothed average precision of each anchor's ranking.

        1 − mean_p(R⁺_p / R_p),  where R⁺_p = Σ_{j positive} σ((s_aj − s_ap) / t)

    The terms are the anchors that have a positive. `R⁺_p` includes `p` itself, as `σ(0) = 0.5`, and
    `R_p` is the same sum over positives and negatives. `s` is the cosine similarity.

    Brown et al., "Smooth-AP", ECCV 2020.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        temperature: `t`, the width of the sigmoid `σ` that stands in for a comparison.
        chunk_size: How many anchors are worked on at once. It changes only the rounding.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.smooth_ap_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.5
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(_terms, pairs, reduction, chunk_size=chunk_size, temperature=temperature)


@custom.loss()
def smooth_ap_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    temperature: Scalar = 0.01,
    chunk_size: Size = 64,
    reduction: Reduction = "mean",
) -> LossValue:
    """`smooth_ap_loss` on similarities that you have computed.

        1 − mean_p(R⁺_p / R_p),  where R⁺_p = Σ_{j positive} σ((s_aj − s_ap) / t)

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        temperature: `t`, the width of the sigmoid `σ` that stands in for a comparison.
        chunk_size: How many anchors are worked on at once. It changes only the rounding.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.smooth_ap_from_similarity(None, scores, same)), 4)
    0.6667
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, chunk_size=chunk_size, temperature=temperature)
