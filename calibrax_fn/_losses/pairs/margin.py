"""The margin loss, which learns the boundary between positives and negatives."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._losses._kernels.triplet_counts import all_triplets
from calibrax_fn._losses.params.containers import Boundary
from calibrax_fn._losses.params.marks import unfreeze
from calibrax_fn._miners.mined import MinedIndices
from calibrax_fn.custom import (
    Block,
    Distance,
    Embeddings,
    Frozen,
    Key,
    Labels,
    PairMask,
    PairOptions,
    Reduction,
    Scalar,
    Similarity,
    TermsAndRatios,
    Where,
    given_scores,
    pair_scores,
    per_row,
    reduce_rows,
)


def _terms(
    block: Block, beta: Array, margin: Array, nu: Array, per_pair: bool, mined: MinedIndices | None
) -> TermsAndRatios:
    beta = beta[block.anchors][:, None] if beta.ndim else beta
    sign = jnp.where(block.positive, 1, -1).astype(beta.dtype)
    hinge = jax.nn.relu(sign * (block.scores - beta) + margin)
    if per_pair:
        hinges = (block.positive | block.negative).astype(hinge.dtype)
    else:
        hinges = jnp.abs(all_triplets(block, mined).weights)
    active = jnp.where(hinge > 0, hinges, 0)
    times, share = hinges if per_pair else active, (active.sum(1), hinges.sum(1))
    return (times * (hinge + nu * beta)).sum(1), times.sum(1), {"active": share}


@custom.loss(nu=custom.finite)
def margin_loss(
    params: Boundary | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.2,
    nu: Scalar = 0.0,
    per_pair: bool = False,
    distance: Distance = "l2",
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """Keep positives `margin` inside a learned boundary `β`, and negatives `margin` outside it.

        max(0, d_ap − β + margin)  and  max(0, β − d_an + margin)

    Each triplet has these two hinges. The terms are those that are positive, each plus `nu · β`.
    The paper puts `mine_distance_weighted` in front of it.

    Wu et al., "Sampling Matters in Deep Embedding Learning", ICCV 2017.

    Args:
        params: From `init_boundary`.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        margin: The gap on either side of the boundary.
        nu: The penalty on the boundary.
        per_pair: Make every pair one term, satisfied or not, as in the paper.
        distance: How `d` is measured; see `pairwise_distances`.
        has_aux: Also return `{"active": ...}`, the share of hinges that are positive.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.margin_loss(cfn.init_boundary(), jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.4142
    """
    pairs = pair_scores(emb, labels, where, distance=distance, **shared)
    options: Any = {"margin": margin, "nu": nu, "per_pair": per_pair, "mined": pairs.triplets}
    boundary = unfreeze(params).beta
    beta = per_row(boundary, labels, boundary.size)
    return reduce_rows(_terms, pairs, reduction, has_aux=has_aux, beta=beta, **options)


@custom.loss(nu=custom.finite)
def margin_from_similarity(
    params: Boundary | Frozen,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    margin: Scalar = 0.2,
    nu: Scalar = 0.0,
    per_pair: bool = False,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`margin_loss` on similarities that you have computed.

        max(0, d_ap − β + margin)  and  max(0, β − d_an + margin)

    The distances `d` are `1 − similarity`.

    Args:
        params: From `init_boundary`.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        margin: The gap on either side of the boundary.
        nu: The penalty on the boundary.
        per_pair: Make every pair one term, satisfied or not, as in the paper.
        has_aux: Also return `{"active": ...}`, the share of hinges that are positive.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> params = cfn.init_boundary()
    >>> round(float(cfn.margin_from_similarity(params, scores, same)), 4)
    1.0
    """
    beta = unfreeze(params).beta
    if beta.ndim:
        raise ValueError(
            "A boundary for each class needs labels, and a similarity matrix has none."
        )
    pairs = given_scores(1 - similarity, positive_mask, valid_mask)
    options: Any = {"margin": margin, "nu": nu, "per_pair": per_pair, "mined": None}
    return reduce_rows(_terms, pairs, reduction, has_aux=has_aux, beta=beta, **options)
