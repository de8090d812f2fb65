"""Losses with one term for each pair: the contrastive hinge and the sigmoid loss."""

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
from calibrax_fn.geometry.matrices import batch_pairs, folds_in_half, given_scores, half_of_pairs
from calibrax_fn.geometry.reductions import row_sum, softplus
from calibrax_fn.losses.entry import Terms, loss_function, reduce_rows
from calibrax_fn.losses.freezing import Frozen
from calibrax_fn.losses.params import LogitScale
from calibrax_fn.miners.mined import MinedIndices, only_mined


def _contrastive(block: Block, margin: Array, share: float = 1.0) -> Terms:
    d, valid = block.scores, block.positive | block.negative
    gap = jnp.where(block.positive, d, jax.nn.relu(margin - d))
    return share * row_sum(jnp.square(gap), valid), share * valid.sum(1, dtype=d.dtype)


@loss_function(distance="euclidean")
def contrastive_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    margin: Scalar = 1.0,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """Pull a class together, and push other classes out to `margin`.

    Terms are the unordered pairs: `d²` for the same class, else `max(0, margin − d)²`, where `d` is
    Euclidean on the raw vectors. With `reduction="none"` a pair gives half to each of its rows.
    Hadsell, Chopra and LeCun, CVPR 2006.

    >>> emb, labels = jnp.array([[0.0], [2.0], [2.5]]), jnp.array([0, 0, 1])
    >>> float(cfn.contrastive_loss(None, emb, labels, reduction="sum"))
    4.25
    """
    pairs = batch_pairs(emb, labels, where, "euclidean", precision, reference)
    unordered = reference.get("ref_emb") is None
    pairs = only_mined(pairs, mined, unordered=unordered)
    return reduce_rows(
        _contrastive, pairs, reduction, margin=margin, share=0.5 if unordered else 1.0
    )


@loss_function()
def contrastive_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
    margin: Scalar = 1.0,
) -> LossValue:
    """`contrastive_loss` on the distances `1 − similarity`, with a term for each valid entry.

    >>> similarity, positive = jnp.array([[0.5, 0.5]]), jnp.array([[True, False]])
    >>> float(cfn.contrastive_from_similarity(None, similarity, positive))
    0.25
    """
    pairs = given_scores(1 - similarity, positive_mask, valid_mask)
    return reduce_rows(_contrastive, pairs, reduction, margin=margin)


def _siglip(block: Block, params: LogitScale) -> Terms:
    params = params if params.learnable else jax.lax.stop_gradient(params)
    logits = jnp.exp(params.log_scale) * block.scores + params.bias
    valid = block.positive | block.negative
    return row_sum(softplus(jnp.where(block.positive, -logits, logits)), valid), valid.any(1)


@loss_function(distance="cosine")
def siglip_loss(
    params: LogitScale | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """Classify every pair as same or different, with a learned scale and bias.

    Terms are the queries that have a valid pair: the sum over its pairs of
    `softplus(∓(exp(log_scale)·s + bias))`, minus for a positive. A batch without positives still
    trains. Zhai et al., "Sigmoid Loss for Language Image Pre-Training", ICCV 2023.

    >>> emb, labels = jnp.array([[1.0, 0.0], [1.0, 0.0]]), jnp.array([0, 0])
    >>> round(float(cfn.siglip_loss(cfn.init_logit_scale(), emb, labels)), 4)
    0.6931
    """
    if reduction != "none" and mined is None and folds_in_half(emb, reference):
        parts = half_of_pairs(emb, labels, where, SIMILARITY, precision)
        total = sum(
            times * reduce_rows(_siglip, part, "sum", params=params) for times, part in parts
        )
        queries = jnp.sum(len(emb) if where is None else where, dtype=emb.dtype)
        return jnp.asarray(total) / (jnp.maximum(queries, 1) if reduction == "mean" else 1)
    pairs = only_mined(batch_pairs(emb, labels, where, SIMILARITY, precision, reference), mined)
    return reduce_rows(_siglip, pairs, reduction, params=params)


@loss_function()
def siglip_from_similarity(
    params: LogitScale | Frozen,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
) -> LossValue:
    """`siglip_loss` with the rows of `similarity` as queries.

    >>> params, matches = cfn.init_logit_scale(), jnp.eye(2, dtype=bool)
    >>> round(float(cfn.siglip_from_similarity(params, jnp.eye(2), matches)), 4)
    0.6932
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_siglip, pairs, reduction, params=params)
