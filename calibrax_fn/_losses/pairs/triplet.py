"""The triplet hinge, hard or soft."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn._blocked.blocks import Block
from calibrax_fn._blocked.positives import Positive, sum_over_positives
from calibrax_fn._contract.options import one_of
from calibrax_fn._contract.types import LossValue, Scalar
from calibrax_fn._geometry.reductions import softplus
from calibrax_fn._losses._kernels.triplet_counts import all_triplets, count_triplets
from calibrax_fn._losses.custom.decorator import Terms, reduce_rows
from calibrax_fn._losses.custom.pair_scores import Pairs, pair_loss, twin
from calibrax_fn._miners.mined import MinedIndices, negatives_with


def _selects(mining: str, d_ap: Array, d_an: Array, margin: Array) -> Array:
    active = d_an < d_ap + margin
    if mining in ("hard", "semihard"):
        active &= d_an <= d_ap if mining == "hard" else d_an > d_ap
    return active


def _hinge(block: Block, margin: Array, mining: str, mined: MinedIndices | None) -> Terms:
    """With `mining="every"`, satisfied triplets are terms too."""
    fixed = jax.lax.stop_gradient(margin)
    weights, active = count_triplets(
        functools.partial(_selects, mining, margin=fixed), block, mined
    )
    count = all_triplets(block, mined).total if mining == "every" else active
    return (weights * block.scores).sum(1) + active * margin, count


def _soft_hinge(block: Block, margin: Array, mining: str, mined: MinedIndices | None) -> Terms:
    every = mining in ("every", "all")

    def term(block: Block, positive: Positive, options: tuple[Array, MinedIndices | None]) -> Array:
        (margin, mined), d_ap = options, positive.score[:, None]
        times = negatives_with(block, positive, mined).astype(d_ap.dtype)
        times = (
            times if every else jnp.where(_selects(mining, d_ap, block.scores, margin), times, 0)
        )
        return (times * softplus(d_ap - block.scores + margin)).sum(1)

    count = all_triplets(block, mined).total if every else _hinge(block, margin, mining, mined)[1]
    return sum_over_positives(term, block, (margin, mined)), count


def _triplets(pairs: Pairs, margin: Scalar, mining: str, soft: bool) -> LossValue:
    options = {"margin": margin, "mining": mining, "mined": pairs.triplets}
    return reduce_rows(_soft_hinge if soft else _hinge, pairs.matrix, pairs.reduction, **options)


@pair_loss("euclidean")
def triplet_margin_loss(pairs: Pairs, *, margin: Scalar = 0.2, soft: bool = False) -> LossValue:
    """Keep every negative `margin` farther from the anchor than every positive.

    Terms are all valid triplets, satisfied ones included: `max(0, d_ap − d_an + margin)`, where `d`
    is Euclidean on the raw vectors. `soft=True` has `softplus` for the hinge.
    Weinberger and Saul, JMLR 2009; Hermans et al., "In Defense of the Triplet Loss", 2017.

    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0]]), jnp.array([0, 0, 1])
    >>> float(cfn.triplet_margin_loss(None, emb, labels, margin=0.5))
    0.75
    """
    return _triplets(pairs, margin, "every", soft)


@pair_loss("l2_squared", any_distance=True, mining=one_of("all", "hard", "semihard"))
def triplet_loss(
    pairs: Pairs, *, margin: Scalar = 0.2, mining: str = "semihard", soft: bool = False
) -> LossValue:
    """The triplet hinge, averaged over the triplets that still violate it.

    Terms are the triplets where `d_ap − d_an + margin` is positive: `"all"` of them, the `"hard"`
    ones (`d_an ≤ d_ap`) or the `"semihard"` ones (`d_an > d_ap`). `mined` replaces `mining`.
    `soft=True` has `softplus` for the hinge. No triplet satisfies that, so `"all"` is then every
    triplet; the other two stay as they are. Schroff et al., "FaceNet", CVPR 2015.

    >>> emb, labels = jnp.array([[0.0], [2.0], [3.0]]), jnp.array([0, 0, 1])
    >>> float(cfn.triplet_loss(None, emb, labels, margin=0.5, mining="all", distance="euclidean"))
    1.5
    """
    return _triplets(pairs, margin, mining if pairs.mined is None else "all", soft)


# Only differences of distances enter, and negating a score does not round it.
triplet_margin_from_similarity = twin(triplet_margin_loss, jnp.negative)
triplet_from_similarity = twin(triplet_loss, jnp.negative)
