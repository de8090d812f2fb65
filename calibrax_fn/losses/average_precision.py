"""Average precision with a sigmoid in place of each comparison: per query, or over all pairs."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn._contract.options import one_of
from calibrax_fn._contract.types import (
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    Precision,
    Reference,
    Scalar,
    Similarity,
    Size,
    Where,
)
from calibrax_fn.geometry.blocks import Block
from calibrax_fn.geometry.distances import SIMILARITY
from calibrax_fn.geometry.matrices import batch_pairs, given_scores
from calibrax_fn.geometry.positives import Positive, sum_over_positives
from calibrax_fn.geometry.reductions import mean_of, row_sum
from calibrax_fn.losses.entry import Terms, loss_function, reduce_rows
from calibrax_fn.losses.global_ranks import global_ap_loss
from calibrax_fn.losses.negative_drop import exact_rate
from calibrax_fn.miners.mined import MinedIndices, only_mined


def _imprecision(block: Block, positive: Positive, temperature: Array) -> Array:
    gap = (block.scores - positive.score[:, None]) * (1 / temperature)
    others = (block.positive | block.negative) & ~positive.here
    above = jax.nn.sigmoid(jnp.where(others, gap, -jnp.inf))
    # `R⁻/R`, not `1 − R⁺/R`, which rounds to 0 as the ranking gets good.
    return row_sum(above, block.negative) / (above.sum(1) + 0.5)


def _smooth_ap(block: Block, temperature: Array) -> Terms:
    count = block.positive.sum(1, dtype=block.scores.dtype)
    return mean_of(sum_over_positives(_imprecision, block, temperature), count), count > 0


@loss_function(distance="cosine")
def smooth_ap_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    temperature: Scalar = 0.01,
    chunk_size: Size = 64,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """One minus the smoothed average precision of each query.

    Terms are the queries that have a positive: `1 − mean_i(R⁺_i / R_i)` over its positives `i`.
    `R⁺_i = Σ_j σ((s_j − s_i)/t)` over its positives, `i` itself included as `σ(0) = 0.5`, and `R_i`
    is that sum over positives and negatives. `chunk_size` queries are worked on at once.
    Brown et al., "Smooth-AP", ECCV 2020.

    >>> round(float(cfn.smooth_ap_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.5
    """
    pairs = only_mined(batch_pairs(emb, labels, where, SIMILARITY, precision, reference), mined)
    return reduce_rows(_smooth_ap, pairs, reduction, chunk_size, temperature=temperature)


@loss_function()
def smooth_ap_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
    temperature: Scalar = 0.01,
    chunk_size: Size = 64,
) -> LossValue:
    """`smooth_ap_loss` with the rows of `similarity` as queries.

    >>> similarity, positive = jnp.array([[0.0, 1.0]]), jnp.array([[True, False]])
    >>> round(float(cfn.smooth_ap_from_similarity(None, similarity, positive)), 4)
    0.6667
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_smooth_ap, pairs, reduction, chunk_size, temperature=temperature)


@loss_function(distance="cosine", reduction=one_of("mean"), negative_drop_rate=exact_rate)
def gsap_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    temperature: Scalar = 0.001,
    negative_drop_rate: Scalar = 0.9,
    chunk_size: Size = 64,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """One minus the smoothed average precision of all pairs in one list, so one threshold fits all.

    The expression of `smooth_ap_loss`, over all valid directed pairs, those of queries without
    positives included. Of `n` negatives the `floor(negative_drop_rate · n)` lowest are dropped;
    scores tied at the cut share what is left of the quota. It has no per-row terms, so `reduction`
    must be `"mean"`, and no second derivative. Psomas et al., arXiv:2610.09863.

    >>> emb, labels = jnp.eye(3), jnp.array([0, 0, 1])
    >>> round(float(cfn.gsap_loss(None, emb, labels, negative_drop_rate=0.5)), 4)
    0.5
    """
    pairs = only_mined(batch_pairs(emb, labels, where, SIMILARITY, precision, reference), mined)
    return global_ap_loss(pairs, jnp.asarray(temperature), negative_drop_rate, int(chunk_size))


@loss_function(reduction=one_of("mean"), negative_drop_rate=exact_rate)
def gsap_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
    temperature: Scalar = 0.001,
    negative_drop_rate: Scalar = 0.9,
    chunk_size: Size = 64,
) -> LossValue:
    """`gsap_loss` over the valid entries of `similarity`.

    >>> similarity, positive = jnp.array([[0.0, 1.0]]), jnp.array([[True, False]])
    >>> round(float(cfn.gsap_from_similarity(None, similarity, positive)), 4)
    0.6667
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return global_ap_loss(pairs, jnp.asarray(temperature), negative_drop_rate, int(chunk_size))
