"""Cross-entropy over classes, plain or with a margin on the row's own class."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from calibrax_fn._contract.options import angle
from calibrax_fn._contract.types import (
    AnyArray,
    Embeddings,
    Key,
    Labels,
    LossValue,
    Precision,
    Scalar,
    Where,
)
from calibrax_fn.geometry.distances import SIMILARITY, safe_sqrt
from calibrax_fn.geometry.reductions import row_logsumexp, row_pick, softplus
from calibrax_fn.losses.classes import ClassBlock, against_classes
from calibrax_fn.losses.entry import Terms, loss_function, reduce_rows
from calibrax_fn.losses.freezing import Frozen, unfreeze
from calibrax_fn.losses.params import LinearHead, Proxies
from calibrax_fn.miners.mined import MinedIndices


def _cross_entropy(block: ClassBlock, own: Float[Array, "rows"], scale: Array | float) -> Terms:
    # `log(1 + Σ_others / own)`: the margin touches one score per row, and a small loss keeps its
    # digits. A masked row has no others, so it gives 0.
    others = row_logsumexp(scale * block.scores, block.others)
    return softplus(others - scale * own), block.kept


def _softmax(block: ClassBlock) -> Terms:
    return _cross_entropy(block, block.own, 1.0)


def _cosface(block: ClassBlock, margin: Array, scale: Array) -> Terms:
    return _cross_entropy(block, block.own - margin, scale)


def _arcface(block: ClassBlock, margin: Array, scale: Array) -> Terms:
    if margin.ndim:
        margin = row_pick(jnp.broadcast_to(margin, block.scores.shape), block.labels)
    cos = block.own
    rotated = cos * jnp.cos(margin) - safe_sqrt((1 - cos) * (1 + cos)) * jnp.sin(margin)
    own = jnp.where(cos >= -jnp.cos(margin), rotated, cos - margin * jnp.sin(margin))
    return _cross_entropy(block, own, scale)


@loss_function(distance="euclidean", pairwise=False)
def softmax_loss(
    params: LinearHead | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    sample_rate: Scalar = 1.0,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
) -> LossValue:
    """Cross-entropy of one dense layer, with bias, on the raw vectors. Terms are the rows.

    >>> head = cfn.LinearHead(jnp.eye(2), jnp.zeros(2))
    >>> round(float(cfn.softmax_loss(head, jnp.ones((1, 2)), jnp.array([0]))), 4)
    0.6931
    """
    logits = against_classes(params, emb, labels, where, SIMILARITY, precision)
    return reduce_rows(_softmax, logits, reduction)


@loss_function(distance="cosine", pairwise=False)
def cosface_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    margin: Scalar = 0.35,
    scale: Scalar = 64.0,
    sample_rate: Scalar = 1.0,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
) -> LossValue:
    """Cross-entropy over `scale·s`, with `s − margin` for the row's own class.

    Terms are the rows. Wang et al., "CosFace", CVPR 2018.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 1.0]])
    >>> round(float(cfn.cosface_loss(proxies, emb, jnp.array([0]))), 2)
    22.4
    """
    cosines = against_classes(params, emb, labels, where, SIMILARITY, precision)
    return reduce_rows(_cosface, cosines, reduction, margin=margin, scale=scale)


@loss_function(distance="cosine", pairwise=False, margin=angle)
def arcface_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    margin: Scalar | Real[AnyArray, "classes"] = 0.5,
    scale: Scalar = 64.0,
    sample_rate: Scalar = 1.0,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
) -> LossValue:
    """Cross-entropy over `scale·s`, with `cos(θ + margin)` for the row's own class.

    Past `θ = π − margin` that becomes `cos θ − margin·sin(margin)`, so it keeps falling. `margin`
    is in radians, and may be one value per class. Terms are the rows. A class with several centres
    scores its best one. Deng et al., "ArcFace", CVPR 2019.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 1.0]])
    >>> round(float(cfn.arcface_loss(proxies, emb, jnp.array([0]))), 2)
    27.24
    """
    classes = len(unfreeze(params).weight)
    if jnp.shape(margin) not in ((), (classes,)):
        raise ValueError(
            f"`margin` has {jnp.size(margin)} values, but there are {classes} classes."
        )
    cosines = against_classes(params, emb, labels, where, SIMILARITY, precision)
    return reduce_rows(_arcface, cosines, reduction, margin=margin, scale=scale)


@loss_function(distance="cosine", pairwise=False, margin=angle)
def subcenter_arcface_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    margin: Scalar | Real[AnyArray, "classes"] = 0.5,
    scale: Scalar = 64.0,
    sample_rate: Scalar = 1.0,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
) -> LossValue:
    """`arcface_loss` on the proxies of `init_subcenters`, where a class scores its best centre.

    The spare centres take up mislabelled examples. Deng et al., "Sub-center ArcFace", ECCV 2020.

    >>> proxies = cfn.Proxies(jnp.array([[[1.0, 0.0], [-1.0, 0.0]], [[0.0, 1.0], [0.0, -1.0]]]))
    >>> round(float(cfn.subcenter_arcface_loss(proxies, -jnp.ones((1, 2)), jnp.array([0]))), 2)
    27.24
    """
    return arcface_loss(
        params,
        emb,
        labels,
        where=where,
        reduction=reduction,
        margin=margin,
        scale=scale,
        precision=precision,
    )
