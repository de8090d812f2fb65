"""The triplet hinge.

Once it is known which hinges are active, their sum is linear: `Σ_j w_j·d_j + count·margin`, where
`w_j` counts the active triplets with `j` as positive, less those with `j` as negative. Only that
counting needs a loop, and it has no derivative.
"""

import functools
from typing import Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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
    Where,
)
from calibrax_fn.geometry.blocks import Block
from calibrax_fn.geometry.matrices import batch_pairs, given_scores
from calibrax_fn.geometry.positives import Positive, fold_positives
from calibrax_fn.losses.entry import Terms, loss_function, reduce_rows
from calibrax_fn.miners.mined import MinedIndices, fold_triplets

# The weights `w`, then for each row the number of active triplets and of all triplets.
_Counts = tuple[Float[Array, "rows columns"], Float[Array, "rows"], Float[Array, "rows"]]

_mining = one_of("all", "hard", "semihard")


def _count_all(block: Block, margin: Array, mining: str) -> _Counts:
    d_an = jnp.where(block.negative, block.scores, jnp.inf)

    def step(carry: tuple[Array, Array], positive: Positive) -> tuple[Array, Array]:
        weights, count = carry
        d_ap = jnp.where(positive.found, positive.score, -jnp.inf)[:, None]
        active = d_an < d_ap + margin
        if mining in ("hard", "semihard"):
            active &= d_an <= d_ap if mining == "hard" else d_an > d_ap
        active = active.astype(d_an.dtype)
        found = active.sum(1)
        return jnp.where(positive.here, found[:, None], weights - active), count + found

    weights, count = fold_positives(step, (jnp.zeros_like(d_an), jnp.zeros_like(d_an[:, 0])), block)
    # Counted as floats: the triplets of a batch of 4096 can overflow int32.
    every = block.positive.sum(1, dtype=d_an.dtype) * block.negative.sum(1, dtype=d_an.dtype)
    return weights, count, every


def _count_mined(block: Block, margin: Array, mined: MinedIndices) -> _Counts:
    d = block.scores

    # Sums of whole numbers are exact, so the order in which a device scatters them is immaterial.
    def step(counts: _Counts, rows: Array, p: Array, n: Array) -> _Counts:
        weights, count, every = counts
        active = (d[rows, n] < d[rows, p] + margin).astype(d.dtype)
        weights = weights.at[rows, p].add(active, mode="drop").at[rows, n].add(-active, mode="drop")
        return weights, count.at[rows].add(active, mode="drop"), every.at[rows].add(1, mode="drop")

    zeros = jnp.zeros_like(d[:, 0])
    return fold_triplets(step, (jnp.zeros_like(d), zeros, zeros), block, mined)


def _hinge(mining: str, block: Block, margin: Array, mined: MinedIndices | None = None) -> Terms:
    """With `mining="every"`, satisfied triplets are terms too."""
    fixed = jax.lax.stop_gradient((block, margin))
    weights, active, every = (
        _count_all(*fixed, mining) if mined is None else _count_mined(*fixed, mined)
    )
    return (weights * block.scores).sum(1) + active * margin, every if mining == "every" else active


@loss_function(distance="euclidean")
def triplet_margin_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    margin: Scalar = 0.2,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """Keep every negative `margin` farther from the anchor than every positive.

    Terms are all valid triplets, satisfied ones included: `max(0, d_ap − d_an + margin)`, where `d`
    is Euclidean on the raw vectors. Weinberger and Saul, JMLR 2009.

    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0]]), jnp.array([0, 0, 1])
    >>> float(cfn.triplet_margin_loss(None, emb, labels, margin=0.5))
    0.75
    """
    pairs = batch_pairs(emb, labels, where, "euclidean", precision, reference)
    hinge = functools.partial(_hinge, "every")
    return reduce_rows(hinge, pairs, reduction, margin=margin, mined=mined)


@loss_function(mining=_mining)
def triplet_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    margin: Scalar = 0.2,
    mining: str = "semihard",
    distance: str = "l2_squared",
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
    **reference: Unpack[Reference],
) -> LossValue:
    """The triplet hinge, averaged over the triplets that still violate it.

    Terms are the triplets where `d_ap − d_an + margin` is positive: `"all"` of them, the `"hard"`
    ones (`d_an ≤ d_ap`) or the `"semihard"` ones (`d_an > d_ap`). `mined` replaces `mining`.
    Schroff et al., "FaceNet", CVPR 2015.

    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0]]), jnp.array([0, 0, 1])
    >>> float(cfn.triplet_loss(None, emb, labels, margin=0.5, mining="all", distance="euclidean"))
    1.5
    """
    pairs = batch_pairs(emb, labels, where, distance, precision, reference)
    hinge = functools.partial(_hinge, mining)
    return reduce_rows(hinge, pairs, reduction, margin=margin, mined=mined)


@loss_function()
def triplet_margin_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
    margin: Scalar = 0.2,
) -> LossValue:
    """`triplet_margin_loss` with the hinge `max(0, s_an − s_ap + margin)`.

    >>> similarity, positive = jnp.array([[1.0, 1.0, 0.0]]), jnp.array([[True, False, False]])
    >>> float(cfn.triplet_margin_from_similarity(None, similarity, positive, margin=0.5))
    0.25
    """
    pairs = given_scores(-similarity, positive_mask, valid_mask)
    return reduce_rows(functools.partial(_hinge, "every"), pairs, reduction, margin=margin)


@loss_function(mining=_mining)
def triplet_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: str = "mean",
    margin: Scalar = 0.2,
    mining: str = "semihard",
) -> LossValue:
    """`triplet_loss` with the hinge `max(0, s_an − s_ap + margin)`.

    >>> similarity, positive = jnp.array([[1.0, 0.75, 0.0]]), jnp.array([[True, False, False]])
    >>> float(cfn.triplet_from_similarity(None, similarity, positive, margin=0.5))
    0.25
    """
    pairs = given_scores(-similarity, positive_mask, valid_mask)
    return reduce_rows(functools.partial(_hinge, mining), pairs, reduction, margin=margin)
