"""Softmax over an anchor's pairs: NT-Xent, also known as InfoNCE and SupCon."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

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
    Where,
)
from calibrax_fn.geometry.blocks import Block
from calibrax_fn.geometry.distances import SIMILARITY
from calibrax_fn.geometry.matrices import batch_pairs, given_scores
from calibrax_fn.geometry.reductions import mean_of, row_logsumexp, row_sum, softplus
from calibrax_fn.losses.entry import Terms, loss_function, reduce_rows
from calibrax_fn.miners.mined import MinedIndices, only_mined


def _per_anchor(block: Block, temperature: Array) -> Terms:
    valid = block.positive | block.negative
    # With the best score at 0, a low temperature cannot cancel a small loss away.
    best = jnp.where(valid, jax.lax.stop_gradient(block.scores), -jnp.inf).max(1, keepdims=True)
    logits = jnp.where(valid, block.scores - best, 0) / temperature
    count = block.positive.sum(1, dtype=logits.dtype)
    total = jnp.where(count > 0, row_sum(jnp.exp(logits), valid), 1)
    return jnp.log(total) - mean_of(row_sum(logits, block.positive), count), count > 0


def _per_pair(block: Block, temperature: Array) -> Terms:
    logits = block.scores / temperature
    negatives = row_logsumexp(logits, block.negative)
    return row_sum(softplus(negatives[:, None] - logits), block.positive), block.positive.sum(1)


@loss_function(distance="cosine")
def ntxent_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    temperature: Scalar = 0.5,
    negatives_only: bool = False,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """Pick an anchor's positives out of the batch with a softmax over cosine similarities.

    Terms are the anchors that have a positive: the mean over its positives `p` of
    `−log(exp(s_ap/t) / Σ_{k≠a} exp(s_ak/t))`. With `negatives_only=True` the denominator is that
    one positive plus the negatives, and the terms are the positive pairs.
    Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", ICML 2020.

    >>> emb, labels = jnp.array([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), jnp.array([0, 0, 1])
    >>> round(float(cfn.ntxent_loss(None, emb, labels)), 4)
    0.1269
    """
    pairs = only_mined(batch_pairs(emb, labels, where, SIMILARITY, precision, reference), mined)
    formula = _per_pair if negatives_only else _per_anchor
    return reduce_rows(formula, pairs, reduction, temperature=temperature)


@loss_function(distance="cosine")
def supcon_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    temperature: Scalar = 0.1,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """The default form of `ntxent_loss`, at the temperature that is usual with labels.

    Khosla et al., "Supervised Contrastive Learning", NeurIPS 2020.

    >>> round(float(cfn.supcon_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.6931
    """
    pairs = only_mined(batch_pairs(emb, labels, where, SIMILARITY, precision, reference), mined)
    return reduce_rows(_per_anchor, pairs, reduction, temperature=temperature)


@loss_function()
def ntxent_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
    temperature: Scalar = 0.5,
    negatives_only: bool = False,
) -> LossValue:
    """`ntxent_loss` with the rows of `similarity` as anchors. The diagonal is kept.

    >>> round(float(cfn.ntxent_from_similarity(None, jnp.eye(2), jnp.eye(2, dtype=bool))), 4)
    0.1269
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    formula = _per_pair if negatives_only else _per_anchor
    return reduce_rows(formula, pairs, reduction, temperature=temperature)


@loss_function()
def supcon_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
    temperature: Scalar = 0.1,
) -> LossValue:
    """`supcon_loss` with the rows of `similarity` as anchors. The diagonal is kept.

    >>> round(float(cfn.supcon_from_similarity(None, jnp.ones((2, 2)), jnp.eye(2, dtype=bool))), 4)
    0.6931
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_per_anchor, pairs, reduction, temperature=temperature)
