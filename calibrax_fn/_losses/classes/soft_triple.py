"""The SoftTriple loss."""

from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._contract.options import unless_zero
from calibrax_fn._geometry.distances import safe_sqrt
from calibrax_fn._geometry.vectors import normalize
from calibrax_fn._losses.classes.cosface import cosface_target
from calibrax_fn.custom import (
    ClassScores,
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
    cross_entropy,
)


def _spread(scores: ClassScores) -> Array:
    """Half the mean distance between two unit centres of one class."""
    centres, (classes, count, _) = normalize(scores.table.weight), scores.table.weight.shape
    cos = jnp.einsum("ckd,cld->ckl", centres, centres, precision=scores.precision)
    apart = safe_sqrt(jnp.where(jnp.tri(count, k=-1, dtype=bool)[None], 2 - 2 * cos, 0))
    return apart.sum() / max(classes * count * (count - 1), 1)


@custom.loss(center_weight=unless_zero(custom.non_negative))
def soft_triple_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.01,
    scale: Scalar = 20.0,
    temperature: Scalar = 0.1,
    center_weight: Scalar = 0.0,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> LossValue:
    """`cosface_loss` where each class scores a softmax-weighted mean over its centres.

        cross-entropy of scale · S_c, with S_y − margin in place of S_y,
        where S_c = Σ_k softmax(s_ck / t) · s_ck

    Averaged over the examples in the batch. `s_ck` is the cosine similarity to centre `k` of class
    `c`.

    Qian et al., "SoftTriple Loss", ICCV 2019.

    Args:
        params: From `init_proxies(..., sub_centers=10)`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        margin: In units of cosine.
        scale: The inverse temperature.
        temperature: `t`.
        center_weight: The weight of a regulariser that merges spare centres: half the mean distance
            between two unit centres of one class. The paper has 0.2.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> proxies, emb = cfn.Proxies(jnp.eye(4).reshape(2, 2, 4)), jnp.ones((1, 4))
    >>> round(float(cfn.soft_triple_loss(proxies, emb, jnp.array([0]))), 4)
    0.7981
    """
    scores = class_scores(params, emb, labels, key, where, **shared)
    offset = 0.0 if center_weight is None else center_weight * _spread(scores)
    options: Any = {"softness": temperature, "offset": offset, "margin": margin}
    return cross_entropy(scores, reduction, scale=scale, target=cosface_target, **options)
