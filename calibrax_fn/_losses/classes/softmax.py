"""Cross-entropy over classes, plain or with a margin on the row's own class."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Real

from calibrax_fn._contract.options import angle, factor, non_negative, unless_zero
from calibrax_fn._contract.types import AnyArray, LossValue, Scalar
from calibrax_fn._geometry.distances import cos_of_sum, safe_sqrt, sine
from calibrax_fn._geometry.vectors import normalize
from calibrax_fn._losses.custom.class_scores import Labelled, class_loss, of_own_class
from calibrax_fn._losses.custom.cross_entropy import cross_entropy
from calibrax_fn._losses.params.containers import LinearHead, Proxies
from calibrax_fn._losses.params.marks import Frozen, unfreeze


def _lowered(cos: Array, margin: Array) -> Array:
    return cos - margin


def _rotated(cos: Array, margin: Array) -> Array:
    return jnp.where(
        cos >= -jnp.cos(margin), cos_of_sum(cos, margin), cos - margin * jnp.sin(margin)
    )


def _multiplied(cos: Array, margin: Array, annealing: Array) -> Array:
    turned = margin * jnp.arctan2(sine(cos), cos)
    k = jnp.floor(jax.lax.stop_gradient(turned) / jnp.pi)
    return (jnp.cos(turned - k * jnp.pi) - 2 * k + annealing * cos) / (1 + annealing)


@class_loss("euclidean")
def softmax_loss(batch: Labelled, params: LinearHead | Frozen) -> LossValue:
    """Cross-entropy of one dense layer, with bias, on the raw vectors. Terms are the rows.

    >>> head = cfn.LinearHead(jnp.eye(2), jnp.zeros(2))
    >>> round(float(cfn.softmax_loss(head, jnp.ones((1, 2)), jnp.array([0]))), 4)
    0.6931
    """
    return cross_entropy(batch, params)


@class_loss()
def normalized_softmax_loss(
    batch: Labelled, params: Proxies | Frozen, *, temperature: Scalar = 0.05
) -> LossValue:
    """Cross-entropy over `s / temperature`. Terms are the rows.

    Zhai and Wu, "Classification is a Strong Baseline for Deep Metric Learning", BMVC 2019.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.normalized_softmax_loss(proxies, emb, jnp.array([1]))), 2)
    20.0
    """
    return cross_entropy(batch, params, 1 / temperature)


@class_loss()
def cosface_loss(
    batch: Labelled, params: Proxies | Frozen, *, margin: Scalar = 0.35, scale: Scalar = 64.0
) -> LossValue:
    """Cross-entropy over `scale·s`, with `s − margin` for the row's own class.

    Terms are the rows. Wang et al., "CosFace", CVPR 2018.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 1.0]])
    >>> round(float(cfn.cosface_loss(proxies, emb, jnp.array([0]))), 2)
    22.4
    """
    return cross_entropy(batch, params, scale, _lowered, margin=margin)


@class_loss(margin=angle)
def arcface_loss(
    batch: Labelled,
    params: Proxies | Frozen,
    *,
    margin: Scalar | Real[AnyArray, "classes"] = 0.5,
    scale: Scalar = 64.0,
) -> LossValue:
    """Cross-entropy over `scale·s`, with `cos(θ + margin)` for the row's own class.

    Past `θ = π − margin` that becomes `cos θ − margin·sin(margin)`, so it keeps falling. `margin`
    is in radians, and may be one value per class. Terms are the rows. A class with several centres
    scores its best one. Deng et al., "ArcFace", CVPR 2019.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 1.0]])
    >>> round(float(cfn.arcface_loss(proxies, emb, jnp.array([0]))), 2)
    27.24
    """
    return cross_entropy(batch, params, scale, _rotated, margin=of_own_class(margin, batch))


@class_loss(margin=angle)
def subcenter_arcface_loss(
    batch: Labelled,
    params: Proxies | Frozen,
    *,
    margin: Scalar | Real[AnyArray, "classes"] = 0.5,
    scale: Scalar = 64.0,
) -> LossValue:
    """`arcface_loss` on the proxies of `init_subcenters`, where a class scores its best centre.

    The spare centres take up mislabelled examples, which `find_mislabelled` then names.
    Deng et al., "Sub-center ArcFace", ECCV 2020.

    >>> proxies = cfn.Proxies(jnp.array([[[1.0, 0.0], [-1.0, 0.0]], [[0.0, 1.0], [0.0, -1.0]]]))
    >>> round(float(cfn.subcenter_arcface_loss(proxies, -jnp.ones((1, 2)), jnp.array([0]))), 2)
    27.24
    """
    return cross_entropy(batch, params, scale, _rotated, margin=of_own_class(margin, batch))


@class_loss(margin=factor, annealing=non_negative)
def sphereface_loss(
    batch: Labelled,
    params: Proxies | Frozen,
    *,
    margin: Scalar = 4.0,
    scale: Scalar = 1.0,
    annealing: Scalar = 0.0,
) -> LossValue:
    """Cross-entropy over `scale·‖x‖·s`, with the angle to the row's own class times `margin`.

    That class has `(ψ + annealing·cos θ) / (1 + annealing)`, where `ψ = (−1)^k·cos(margin·θ) − 2k`
    and `k = floor(margin·θ / π)`. The paper lets `annealing` fall to 5 from a large value, without
    which the embeddings tend to shrink to zero. Terms are the rows.
    Liu et al., "SphereFace", CVPR 2017.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.sphereface_loss(proxies, emb, jnp.array([1]))), 2)
    4.02
    """
    scale = scale * (batch.emb * normalize(batch.emb)).sum(1)
    return cross_entropy(batch, params, scale, _multiplied, margin=margin, annealing=annealing)


@class_loss(center_weight=unless_zero(non_negative))
def soft_triple_loss(
    batch: Labelled,
    params: Proxies | Frozen,
    *,
    margin: Scalar = 0.01,
    scale: Scalar = 20.0,
    temperature: Scalar = 0.1,
    center_weight: Scalar = 0.0,
) -> LossValue:
    """`cosface_loss` where a class scores `Σ_k softmax(s_k / temperature)·s_k` over its centres.

    It is meant for `init_proxies(..., sub_centers=10)`. Terms are the rows. The paper adds to each,
    with `center_weight=0.2`, half the mean distance between two unit centres of one class, which
    merges those that are not needed. Qian et al., "SoftTriple Loss", ICCV 2019.

    >>> proxies, emb = cfn.Proxies(jnp.eye(4).reshape(2, 2, 4)), jnp.ones((1, 4))
    >>> round(float(cfn.soft_triple_loss(proxies, emb, jnp.array([0]))), 4)
    0.7981
    """
    offset = 0.0 if center_weight is None else center_weight * _spread(unfreeze(params), batch)
    return cross_entropy(
        batch, params, scale, _lowered, softness=temperature, offset=offset, margin=margin
    )


def _spread(proxies: Proxies, batch: Labelled) -> Array:
    centres, (classes, count, _) = normalize(proxies.weight), proxies.weight.shape
    cos = jnp.einsum("ckd,cld->ckl", centres, centres, precision=batch.precision)
    apart = safe_sqrt(jnp.where(jnp.tri(count, k=-1, dtype=bool)[None], 2 - 2 * cos, 0))
    return apart.sum() / max(classes * count * (count - 1), 1)
