"""Triplet losses that adapt their own margin: by learning it, or from a running histogram."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked.blocks import Block, map_blocks
from calibrax_fn._blocked.histograms import row_histograms
from calibrax_fn._blocked.positives import Positive, fold_positives
from calibrax_fn._contract.options import finite, fraction, positive
from calibrax_fn._contract.types import LossValue, Scalar
from calibrax_fn._geometry.reductions import lookup, mean_of
from calibrax_fn._losses._kernels.triplet_counts import all_triplets, weigh_triplets
from calibrax_fn._losses.custom.decorator import Terms, reduce_rows
from calibrax_fn._losses.custom.pair_scores import Pairs, pair_loss, twin
from calibrax_fn._losses.params.containers import Boundary, RunningHistogram
from calibrax_fn._losses.params.marks import Frozen, unfreeze
from calibrax_fn._losses.transforms.calling import NEW_PARAMS
from calibrax_fn._miners.mined import MinedIndices, negatives_with


@pair_loss("l2", any_distance=True, nu=finite)
def margin_loss(
    pairs: Pairs,
    params: Boundary | Frozen,
    *,
    margin: Scalar = 0.2,
    nu: Scalar = 0.0,
    per_pair: bool = False,
) -> LossValue:
    """Keep positives `margin` inside a learned boundary `β`, and negatives `margin` outside it.

    Each triplet has the hinges `max(0, d_ap − β + margin)` and `max(0, β − d_an + margin)`. Terms
    are those that are positive, each plus `nu·β`. With `per_pair=True`, as in the paper, every pair
    is one term, satisfied or not. The paper puts `mine_distance_weighted` before it.
    Wu et al., "Sampling Matters in Deep Embedding Learning", ICCV 2017.

    >>> round(float(cfn.margin_loss(cfn.init_boundary(), jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.4142
    """
    beta = unfreeze(params).beta
    if beta.ndim:
        if pairs.batch is None:
            raise ValueError("A boundary for each class needs labels, and a twin has none.")
        beta = lookup(beta, pairs.batch.labels)

    def terms(block: Block, beta: Array, margin: Array, nu: Array, mined: Any) -> Terms:
        beta = beta[block.anchors][:, None] if beta.ndim else beta
        hinge = jax.nn.relu(
            jnp.where(block.positive, 1, -1).astype(beta.dtype) * (block.scores - beta) + margin
        )
        if per_pair:
            times = (block.positive | block.negative).astype(hinge.dtype)
        else:
            times = jnp.where(hinge > 0, jnp.abs(all_triplets(block, mined).weights), 0)
        return (times * (hinge + nu * beta)).sum(1), times.sum(1)

    options = {"beta": beta, "margin": margin, "nu": nu, "mined": pairs.triplets}
    return reduce_rows(terms, pairs.matrix, pairs.reduction, **options)


@pair_loss("l2", momentum=fraction, limit=positive)
def dynamic_soft_margin_loss(
    pairs: Pairs,
    params: RunningHistogram | Frozen,
    *,
    momentum: Scalar = 0.01,
    limit: Scalar = 2.0,
    has_aux: bool = False,
) -> Any:
    """Weigh each triplet by the share of recent triplets that were easier, with no margin to tune.

    Terms are all triplets: `F(x)·x` for `x = d_ap − d_an` on unit vectors, so it can be negative.
    `F` is the cumulative histogram of `x` over `±limit`, a constant to the gradient, after this
    batch has been mixed in with weight `momentum`. With `has_aux=True` the new histogram comes back
    in `aux["params"]`; the trainer carries it on. The paper puts `mine_hard_negatives` before it.
    Zhang and Rusinkiewicz, "Learning Local Descriptors with a CDF-Based Dynamic Soft Margin",
    ICCV 2019.

    >>> emb, labels = jnp.array([[1.0], [-1.0], [1.0]]), jnp.array([0, 0, 1])
    >>> round(float(cfn.dynamic_soft_margin_loss(cfn.init_running_histogram(), emb, labels)), 4)
    1.0
    """
    old, momentum, limit = jax.lax.stop_gradient((unfreeze(params).mass, momentum, limit))
    seen = _histogram_of_triplets(pairs, limit, len(old))
    share = jnp.where(seen.sum() > 0, jnp.where(old.sum() > 0, momentum, 1), 0)
    mass = old + share * (mean_of(seen, seen.sum()) - old)

    def terms(block: Block, below: Array, limit: Array, mined: MinedIndices | None) -> Terms:
        def weigh(d_ap: Array, d_an: Array) -> Array:
            node = _position(d_ap - d_an, limit, len(below)).astype(jnp.int32)
            return below.at[node].get(mode="clip", wrap_negative_indices=False)

        weights, _ = weigh_triplets(weigh, block, mined)
        return (weights * block.scores).sum(1), all_triplets(block, mined).total

    options = {"below": jnp.cumsum(mass), "limit": limit, "mined": pairs.triplets}
    value = reduce_rows(terms, pairs.matrix, pairs.reduction, **options)
    renewed = RunningHistogram(jnp.where(jnp.isfinite(value).all(), mass, old))
    return (value, {NEW_PARAMS: renewed}) if has_aux else value


def _position(x: Array, limit: Array, nodes: int) -> Array:
    return (x + limit) * ((nodes - 1) / (2 * limit))


def _histogram_of_triplets(pairs: Pairs, limit: Any, nodes: int) -> Float[Array, "nodes"]:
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


margin_from_similarity = twin(margin_loss)
dynamic_soft_margin_from_similarity = twin(dynamic_soft_margin_loss, jnp.negative)
