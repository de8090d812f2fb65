"""The dynamic soft margin loss, which weighs triplets by a running histogram."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn import custom
from calibrax_fn._blocked.blocks import map_blocks
from calibrax_fn._blocked.histograms import row_histograms
from calibrax_fn._blocked.positives import fold_positives
from calibrax_fn._losses._kernels.triplet_counts import all_triplets, weigh_triplets
from calibrax_fn._losses.params.containers import RunningHistogram
from calibrax_fn._miners.mined import MinedIndices, negatives_with
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Frozen,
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
    Where,
    given_scores,
    mean_of,
    pair_scores,
    reduce_rows,
)


def _position(x: Array, limit: Array, nodes: int) -> Array:
    return (x + limit) * ((nodes - 1) / (2 * limit))


def _histogram_of_triplets(pairs: PairScores, limit: Any, nodes: int) -> Float[Array, "nodes"]:
    def of_rows(block: Block, options: tuple[Array, MinedIndices | None]) -> Array:
        limit, mined = options
        most = block.scores.shape[1] if mined is None else max(mined.mask.size, 1)

        def step(mass: Array, positive: Positive) -> Array:
            positions = _position(positive.score[:, None] - block.scores, limit, nodes)
            return mass + row_histograms(
                positions, negatives_with(block, positive, mined), nodes, most
            )

        return fold_positives(step, jnp.zeros((len(block.scores), nodes), limit.dtype), block)

    if 0 in pairs.matrix.shape:
        return jnp.zeros(nodes, limit.dtype)
    return map_blocks(of_rows, jax.lax.stop_gradient(pairs.matrix), (limit, pairs.triplets)).sum(0)


def _terms(block: Block, below: Array, limit: Array, mined: MinedIndices | None) -> Terms:
    def weigh(d_ap: Array, d_an: Array) -> Array:
        node = _position(d_ap - d_an, limit, len(below)).astype(jnp.int32)
        return below.at[node].get(mode="clip", wrap_negative_indices=False)

    weights, _ = weigh_triplets(weigh, block, mined)
    return (weights * block.scores).sum(1), all_triplets(block, mined).total


def _weighted(
    pairs: PairScores, params: Any, reduction: Reduction, momentum: Any, limit: Any, has_aux: bool
) -> Any:
    old, momentum, limit = jax.lax.stop_gradient((params.mass, momentum, limit))
    seen = _histogram_of_triplets(pairs, limit, len(old))
    share = jnp.where(seen.sum() > 0, jnp.where(old.sum() > 0, momentum, 1), 0)
    mass = old + share * (mean_of(seen, seen.sum()) - old)
    below = jnp.cumsum(mass)
    value = reduce_rows(_terms, pairs, reduction, below=below, limit=limit, mined=pairs.triplets)
    return (value, {"params": RunningHistogram(mass)}) if has_aux else value


@custom.loss(momentum=custom.fraction, limit=custom.positive)
def dynamic_soft_margin_loss(
    params: RunningHistogram | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    momentum: Scalar = 0.01,
    limit: Scalar = 2.0,
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> Any:
    """Weigh each triplet by the share of recent triplets that were easier. It has no margin.

        F(x) · x,  where x = d_ap − d_an

    The terms are all triplets, and can be below zero. `d` is the distance between unit embeddings.
    `F` is the cumulative histogram of `x`, this batch included, and is a constant to the gradient.
    The paper puts `mine_hard_negatives` in front of it.

    Zhang and Rusinkiewicz, "Learning Local Descriptors with a CDF-Based Dynamic Soft Margin", ICCV
    2019.

    Args:
        params: From `init_running_histogram`.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        momentum: The weight of this batch in the running histogram.
        limit: The histogram spans `±limit`.
        has_aux: Also return `{"params": ...}`, the new histogram. The trainer carries it on.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.array([[1.0], [-1.0], [1.0]]), jnp.array([0, 0, 1])
    >>> round(float(cfn.dynamic_soft_margin_loss(cfn.init_running_histogram(), emb, labels)), 4)
    1.0
    """
    pairs = pair_scores(emb, labels, where, distance="l2", **shared)
    return _weighted(pairs, params, reduction, momentum, limit, has_aux)


@custom.loss(momentum=custom.fraction, limit=custom.positive)
def dynamic_soft_margin_from_similarity(
    params: RunningHistogram | Frozen,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    momentum: Scalar = 0.01,
    limit: Scalar = 2.0,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Any:
    """`dynamic_soft_margin_loss` on similarities that you have computed.

        F(x) · x,  where x = d_ap − d_an

    The distances `d` are `1 − similarity`.

    Args:
        params: From `init_running_histogram`.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        momentum: The weight of this batch in the running histogram.
        limit: The histogram spans `±limit`.
        has_aux: Also return `{"params": ...}`, the new histogram. The trainer carries it on.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> params = cfn.init_running_histogram()
    >>> round(float(cfn.dynamic_soft_margin_from_similarity(params, scores, same)), 4)
    -0.0
    """
    pairs = given_scores(-similarity, positive_mask, valid_mask)
    return _weighted(pairs, params, reduction, momentum, limit, has_aux)
