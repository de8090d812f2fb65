"""The lifted structure losses: a hinge on smooth maxima in place of the hardest pairs."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn import custom
from calibrax_fn._blocked.blocks import ScoreMatrix, fold_blocks, map_blocks
from calibrax_fn._geometry.reductions import logaddexp
from calibrax_fn.custom import (
    Block,
    Distance,
    Embeddings,
    Key,
    Labels,
    PairMask,
    PairOptions,
    PairScores,
    Reduction,
    Scalar,
    Similarity,
    TermsAndRatios,
    Where,
    given_scores,
    pair_scores,
    reduce_rows,
    row_count,
    row_logsumexp,
    row_sum,
    split_logsumexp,
)


def _row_nearness(block: Block, _: None) -> Float[Array, "rows"]:
    return row_logsumexp(-block.scores, block.negative)


def _column_nearness(matrix: ScoreMatrix, dtype: Any) -> Float[Array, "columns"]:
    def step(so_far: Array, block: Block, _: None) -> Array:
        return logaddexp(so_far, row_logsumexp(-block.scores.T, block.negative.T))

    each = fold_blocks(step, jnp.full(matrix.shape[1], -jnp.inf, dtype), matrix, None, None).T
    return row_logsumexp(each, each != -jnp.inf)


def _terms(block: Block, of_rows: Array, of_columns: Array, margin: Array) -> TermsAndRatios:
    nearest = logaddexp(of_rows[block.anchors][:, None], of_columns[None, :])
    hinge, count = jax.nn.relu(block.scores + nearest + margin), row_count(block, block.positive)
    active = row_count(block, block.positive & (hinge > 0)), count
    return row_sum(jnp.square(hinge), block.positive) / 2, count, {"active": active}


def _lifted(pairs: PairScores, reduction: Reduction, margin: Any, has_aux: bool) -> Any:
    """A first pass finds how near each row and column is to its negatives."""
    ends: Any = {}
    if 0 not in pairs.matrix.shape:
        rows = map_blocks(_row_nearness, pairs.matrix, None)
        columns = rows if pairs.square else _column_nearness(pairs.matrix, rows.dtype)
        ends = {"of_rows": rows, "of_columns": columns}
    return reduce_rows(_terms, pairs, reduction, has_aux=has_aux, margin=margin, **ends)


def _generalized_terms(block: Block, margin: Scalar) -> TermsAndRatios:
    logits = jnp.where(block.positive, block.scores, -block.scores)
    both = jnp.add(*split_logsumexp(logits, block.positive, block.negative))
    hinge, counted = jax.nn.relu(both + margin), both != -jnp.inf
    return hinge, counted, {"active": (hinge > 0, counted)}


@custom.loss()
def lifted_structure_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    pos_margin: Scalar = 0.0,
    neg_margin: Scalar = 1.0,
    distance: Distance = "l2",
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """Keep each positive pair closer than either of its ends is to any negative.

        max(0, J)² / 2,  where
        J = d_ap − pos_margin + log(Σ_n exp(neg_margin − d_an) + Σ_n exp(neg_margin − d_pn))

    The terms are the ordered positive pairs. Between two sets, the negatives of `p` are those of
    its column. The paper has `distance="euclidean"`.

    Song et al., "Deep Metric Learning via Lifted Structured Feature Embedding", CVPR 2016.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        pos_margin: The distance that positives may keep.
        neg_margin: The distance that negatives should reach.
        distance: How `d` is measured; see `pairwise_distances`.
        has_aux: Also return `{"active": ...}`, the share of terms whose hinge is positive.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.lifted_structure_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    1.4334
    """
    pairs = pair_scores(emb, labels, where, distance=distance, unordered=True, **shared)
    return _lifted(pairs, reduction, neg_margin - pos_margin, has_aux)


@custom.loss()
def lifted_structure_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    pos_margin: Scalar = 0.0,
    neg_margin: Scalar = 1.0,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`lifted_structure_loss` on similarities that you have computed.

        max(0, J)² / 2,  where
        J = d_ap − pos_margin + log(Σ_n exp(neg_margin − d_an) + Σ_n exp(neg_margin − d_pn))

    The distances `d` are `1 − similarity`.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        pos_margin: The distance that positives may keep.
        neg_margin: The distance that negatives should reach.
        has_aux: Also return `{"active": ...}`, the share of terms whose hinge is positive.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.lifted_structure_from_similarity(None, scores, same)), 4)
    1.4418
    """
    pairs = given_scores(1 - similarity, positive_mask, valid_mask)
    return _lifted(pairs, reduction, neg_margin - pos_margin, has_aux)


@custom.loss()
def generalized_lifted_structure_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    pos_margin: Scalar = 0.0,
    neg_margin: Scalar = 1.0,
    distance: Distance = "l2",
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """Keep all of an anchor's positives closer than all of its negatives.

        max(0, log Σ_p exp(d_ap − pos_margin) + log Σ_n exp(neg_margin − d_an))

    The terms are the anchors that have both a positive and a negative. The paper has
    `distance="euclidean"`.

    Hermans et al., "In Defense of the Triplet Loss for Person Re-Identification", 2017.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        pos_margin: The distance that positives may keep.
        neg_margin: The distance that negatives should reach.
        distance: How `d` is measured; see `pairwise_distances`.
        has_aux: Also return `{"active": ...}`, the share of terms whose hinge is positive.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.eye(3), jnp.array([0, 0, 1])
    >>> round(float(cfn.generalized_lifted_structure_loss(None, emb, labels)), 4)
    1.0
    """
    pairs = pair_scores(emb, labels, where, distance=distance, **shared)
    margin = neg_margin - pos_margin
    return reduce_rows(_generalized_terms, pairs, reduction, has_aux=has_aux, margin=margin)


@custom.loss()
def generalized_lifted_structure_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    pos_margin: Scalar = 0.0,
    neg_margin: Scalar = 1.0,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`generalized_lifted_structure_loss` on similarities that you have computed.

        max(0, log Σ_p exp(d_ap − pos_margin) + log Σ_n exp(neg_margin − d_an))

    The distances `d` are `1 − similarity`.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        pos_margin: The distance that positives may keep.
        neg_margin: The distance that negatives should reach.
        has_aux: Also return `{"active": ...}`, the share of terms whose hinge is positive.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.generalized_lifted_structure_from_similarity(None, scores, same)), 4)
    1.6981
    """
    pairs = given_scores(1 - similarity, positive_mask, valid_mask)
    margin = neg_margin - pos_margin
    return reduce_rows(_generalized_terms, pairs, reduction, has_aux=has_aux, margin=margin)
