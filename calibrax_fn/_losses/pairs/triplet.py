"""The triplet losses.

`custom.reduce_positives` would give the same values. These use two shortcuts: the hinge is linear
on the active triplets, so counting those is enough, and a triplet that a miner selects twice counts
twice.
"""

import functools
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._losses._kernels.triplet_counts import all_triplets, count_triplets
from calibrax_fn._miners.mined import MinedIndices, negatives_with
from calibrax_fn.custom import (
    Block,
    Distance,
    Embeddings,
    Key,
    Labels,
    PairMask,
    PairOptions,
    PairScores,
    Positive,
    Reduction,
    Scalar,
    Similarity,
    Terms,
    TermsAndRatios,
    Where,
    given_scores,
    pair_scores,
    reduce_rows,
    softplus,
    sum_over_positives,
)


def _selects(mining: str, d_ap: Array, d_an: Array, margin: Array) -> Array:
    active = d_an < d_ap + margin
    if mining in ("hard", "semihard"):
        active &= d_an <= d_ap if mining == "hard" else d_an > d_ap
    return active


def _hinge(block: Block, margin: Array, mining: str, mined: MinedIndices | None) -> TermsAndRatios:
    """With `mining="with_satisfied"`, triplets whose hinge is zero are terms too."""
    selects = functools.partial(_selects, mining, margin=jax.lax.stop_gradient(margin))
    weights, active = count_triplets(selects, block, mined)
    triplets = all_triplets(block, mined).total
    # A pair's weight is how many active triplets have it as the positive, less as the negative.
    total = (weights * block.scores).sum(1) + active * margin
    return total, triplets if mining == "with_satisfied" else active, {"active": (active, triplets)}


def _soft_hinge(block: Block, margin: Array, mining: str, mined: MinedIndices | None) -> Terms:
    def term(block: Block, positive: Positive, margin: Array, mined: MinedIndices | None) -> Terms:
        d_ap = positive.score[:, None]
        times = negatives_with(block, positive, mined).astype(d_ap.dtype)
        if mining in ("hard", "semihard"):
            times = jnp.where(_selects(mining, d_ap, block.scores, margin), times, 0)
        return (times * softplus(d_ap - block.scores + margin)).sum(1), times.sum(1)

    total, count = sum_over_positives(term, block, margin=margin, mined=mined)
    # Where every triplet is a term, their number is known, and the loop need not count them.
    return total, count if mining in ("hard", "semihard") else all_triplets(block, mined).total


def _triplets(
    pairs: PairScores, reduction: Reduction, margin: Scalar, mining: str, soft: bool, has_aux: bool
) -> Any:
    options: Any = {"margin": margin, "mining": mining, "mined": pairs.triplets}
    return reduce_rows(
        _soft_hinge if soft else _hinge, pairs, reduction, has_aux=has_aux, **options
    )


@custom.loss()
def triplet_margin_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.2,
    soft: bool = False,
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """The triplet hinge, averaged over all triplets.

        max(0, d_ap − d_an + margin)

    The terms are all valid triplets, satisfied ones included. `d` is the Euclidean distance between
    raw embeddings.

    Weinberger and Saul, JMLR 2009; Hermans et al., "In Defense of the Triplet Loss", 2017.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        margin: How much farther than each positive every negative should be.
        soft: Use `softplus` in place of the hinge.
        has_aux: Also return `{"active": ...}`, the share of triplets that violate the margin. A
            soft hinge has none to report.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0]]), jnp.array([0, 0, 1])
    >>> float(cfn.triplet_margin_loss(None, emb, labels, margin=0.5))
    0.75
    """
    pairs = pair_scores(emb, labels, where, distance="euclidean", **shared)
    return _triplets(pairs, reduction, margin, "with_satisfied", soft, has_aux)


@custom.loss()
def triplet_margin_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    margin: Scalar = 0.2,
    soft: bool = False,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`triplet_margin_loss` on similarities that you have computed.

        max(0, d_ap − d_an + margin)

    The distances `d` are `1 − similarity`.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        margin: How much farther than each positive every negative should be.
        soft: Use `softplus` in place of the hinge.
        has_aux: Also return `{"active": ...}`, the share of triplets that violate the margin. A
            soft hinge has none to report.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.triplet_margin_from_similarity(None, scores, same)), 4)
    0.2
    """
    # Only differences of distances enter, and negating a score does not round it.
    pairs = given_scores(-similarity, positive_mask, valid_mask)
    return _triplets(pairs, reduction, margin, "with_satisfied", soft, has_aux)


@custom.loss()
def triplet_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.2,
    mining: Literal["all", "hard", "semihard"] = "semihard",
    soft: bool = False,
    distance: Distance = "l2_squared",
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """The triplet hinge, averaged over the triplets that violate it.

        max(0, d_ap − d_an + margin)

    The terms are the triplets whose hinge is positive, and that `mining` selects. A miner replaces
    `mining`.

    Schroff et al., "FaceNet", CVPR 2015.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        margin: How much farther than each positive every negative should be.
        mining: All such triplets, the hard ones (`d_an ≤ d_ap`) or the semihard ones
            (`d_an > d_ap`).
        soft: Use `softplus` in place of the hinge. That is never zero, so `"all"` is then
            every triplet.
        distance: How `d` is measured; see `pairwise_distances`.
        has_aux: Also return `{"active": ...}`, the share of all triplets that are terms. A soft
            hinge has none to report.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0]]), jnp.array([0, 0, 1])
    >>> float(cfn.triplet_loss(None, emb, labels, margin=0.5, mining="all", distance="euclidean"))
    1.5
    """
    pairs = pair_scores(emb, labels, where, distance=distance, **shared)
    mining = mining if pairs.mined is None else "all"
    return _triplets(pairs, reduction, margin, mining, soft, has_aux)


@custom.loss()
def triplet_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    margin: Scalar = 0.2,
    mining: Literal["all", "hard", "semihard"] = "semihard",
    soft: bool = False,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`triplet_loss` on similarities that you have computed.

        max(0, d_ap − d_an + margin)

    The distances `d` are `1 − similarity`.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        margin: How much farther than each positive every negative should be.
        mining: All such triplets, the hard ones (`d_an ≤ d_ap`) or the semihard ones
            (`d_an > d_ap`).
        soft: Use `softplus` in place of the hinge. That is never zero, so `"all"` is then
            every triplet.
        has_aux: Also return `{"active": ...}`, the share of all triplets that are terms. A soft
            hinge has none to report.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.triplet_from_similarity(None, scores, same)), 4)
    0.1
    """
    pairs = given_scores(-similarity, positive_mask, valid_mask)
    return _triplets(pairs, reduction, margin, mining, soft, has_aux)
