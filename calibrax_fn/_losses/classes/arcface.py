"""ArcFace, the additive angular margin loss."""

from typing import Unpack

import jax.numpy as jnp
from jaxtyping import Array, Real

from calibrax_fn import custom
from calibrax_fn._contract.types import AnyArray
from calibrax_fn.custom import (
    CrossEntropyOptions,
    Embeddings,
    Frozen,
    Key,
    Labels,
    LossValue,
    Proxies,
    Reduction,
    Scalar,
    Where,
    class_scores,
    cos_of_sum,
    cross_entropy,
    per_row,
)


def _arcface_target(cos: Array, margin: Array) -> Array:
    return jnp.where(
        cos >= -jnp.cos(margin), cos_of_sum(cos, margin), cos - margin * jnp.sin(margin)
    )


@custom.loss(margin=custom.angle)
def arcface_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar | Real[AnyArray, "classes"] = 0.5,
    scale: Scalar = 64.0,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> LossValue:
    """Cross-entropy over scaled cosines, with a margin added to the own class's angle.

        cross-entropy of scale · s_c, with cos(θ_y + margin) in place of s_y = cos θ_y

    Averaged over the examples in the batch. `s_c` is the cosine similarity to the proxy of class
    `c`, and `y` the example's own class. Past `θ_y = π − margin` the target is
    `cos θ_y − margin · sin(margin)`, so that it keeps falling. A class with several centres scores
    its best one.

    Deng et al., "ArcFace", CVPR 2019.

    Args:
        params: From `init_proxies`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        margin: In radians: one value, or one for each class.
        scale: The inverse temperature.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 1.0]])
    >>> round(float(cfn.arcface_loss(proxies, emb, jnp.array([0]))), 2)
    27.24
    """
    scores = class_scores(params, emb, labels, key, where, **shared)
    margin = per_row(margin, labels, scores.num_classes, name="margin")
    return cross_entropy(scores, reduction, scale=scale, target=_arcface_target, margin=margin)


@custom.loss(margin=custom.angle)
def subcenter_arcface_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar | Real[AnyArray, "classes"] = 0.5,
    scale: Scalar = 64.0,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> LossValue:
    """`arcface_loss` with several centres for each class, of which the nearest counts.

        cross-entropy of scale · s_c, with cos(θ_y + margin) in place of s_y = cos θ_y

    Averaged over the examples in the batch. The spare centres take up mislabelled examples, which
    `find_mislabelled` then names.

    Deng et al., "Sub-center ArcFace", ECCV 2020.

    Args:
        params: From `init_subcenters`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        margin: In radians: one value, or one for each class.
        scale: The inverse temperature.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> proxies = cfn.Proxies(jnp.array([[[1.0, 0.0], [-1.0, 0.0]], [[0.0, 1.0], [0.0, -1.0]]]))
    >>> round(float(cfn.subcenter_arcface_loss(proxies, -jnp.ones((1, 2)), jnp.array([0]))), 2)
    27.24
    """
    scores = class_scores(params, emb, labels, key, where, **shared)
    margin = per_row(margin, labels, scores.num_classes, name="margin")
    return cross_entropy(scores, reduction, scale=scale, target=_arcface_target, margin=margin)
