"""The lifted structure losses: a hinge on smooth maxima in place of the hardest pairs."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked.blocks import Block, ScoreMatrix, fold_blocks, map_blocks, row_count
from calibrax_fn._contract.types import LossValue, Scalar
from calibrax_fn._geometry.reductions import logaddexp, row_logsumexp, row_sum, split_logsumexp
from calibrax_fn._losses.custom.decorator import Terms, no_terms, reduce_rows
from calibrax_fn._losses.custom.pair_scores import Pairs, by_rows, pair_loss, twin


@pair_loss("l2", any_distance=True, unordered=True)
def lifted_structure_loss(
    pairs: Pairs, *, pos_margin: Scalar = 0.0, neg_margin: Scalar = 1.0
) -> LossValue:
    """Keep a positive pair closer than either of its rows is to any negative.

    Terms are the ordered positive pairs: `max(0, J)² / 2`, where `J = d_ap − pos_margin +
    log(Σ_n exp(neg_margin − d_an) + Σ_n exp(neg_margin − d_pn))`. Between two sets, the negatives
    of `p` are those of its column. The paper has `distance="euclidean"`.
    Song et al., "Deep Metric Learning via Lifted Structured Feature Embedding", CVPR 2016.

    >>> round(float(cfn.lifted_structure_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    1.4334
    """
    if 0 in pairs.matrix.shape:
        return no_terms(pairs.matrix, pairs.reduction)

    def nearness(block: Block, _: None) -> Array:
        return row_logsumexp(-block.scores, block.negative)

    def terms(block: Block, of_rows: Array, of_columns: Array, margin: Array) -> Terms:
        nearest = logaddexp(of_rows[block.anchors][:, None], of_columns[None, :])
        hinge = jax.nn.relu(block.scores + nearest + margin)
        return row_sum(jnp.square(hinge), block.positive) / 2, row_count(block, block.positive)

    of_rows = map_blocks(nearness, pairs.matrix, None)
    of_columns = of_rows if pairs.within else _column_nearness(pairs.matrix, of_rows.dtype)
    ends = {"of_rows": of_rows, "of_columns": of_columns}
    return reduce_rows(terms, pairs.matrix, pairs.reduction, margin=neg_margin - pos_margin, **ends)


def _column_nearness(matrix: ScoreMatrix, dtype: Any) -> Float[Array, "columns"]:
    def step(so_far: Array, block: Block, _: None) -> Array:
        return logaddexp(so_far, row_logsumexp(-block.scores.T, block.negative.T))

    each = fold_blocks(step, jnp.full(matrix.shape[1], -jnp.inf, dtype), matrix, None, None).T
    return row_logsumexp(each, each != -jnp.inf)


@pair_loss("l2", any_distance=True)
@by_rows
def generalized_lifted_structure_loss(
    block: Block, *, pos_margin: Scalar = 0.0, neg_margin: Scalar = 1.0
) -> Terms:
    """Keep all of an anchor's positives closer than all of its negatives.

    Terms are the anchors that have both kinds of pair: `max(0, log Σ_p exp(d_ap − pos_margin) +
    log Σ_n exp(neg_margin − d_an))`. The paper has `distance="euclidean"`.
    Hermans et al., "In Defense of the Triplet Loss for Person Re-Identification", 2017.

    >>> emb, labels = jnp.eye(3), jnp.array([0, 0, 1])
    >>> round(float(cfn.generalized_lifted_structure_loss(None, emb, labels)), 4)
    1.0
    """
    logits = jnp.where(block.positive, block.scores, -block.scores)
    both = jnp.add(*split_logsumexp(logits, block.positive, block.negative))
    return jax.nn.relu(both + neg_margin - pos_margin), both != -jnp.inf


lifted_structure_from_similarity = twin(lifted_structure_loss)
generalized_lifted_structure_from_similarity = twin(generalized_lifted_structure_loss)
