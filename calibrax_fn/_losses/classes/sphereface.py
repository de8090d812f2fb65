"""SphereFace, the multiplicative angular margin loss."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._contract.options import factor
from calibrax_fn._geometry.distances import sine
from calibrax_fn._geometry.vectors import normalize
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
    cross_entropy,
)


def _sphereface_target(cos: Array, margin: Array, annealing: Array) -> Array:
    turned = margin * jnp.arctan2(sine(cos), cos)
    k = jnp.floor(jax.lax.stop_gradient(turned) / jnp.pi)
    return (jnp.cos(turned - k * jnp.pi) - 2 * k + annealing * cos) / (1 + annealing)


@custom.loss(margin=factor, annealing=custom.non_negative)
def sphereface_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 4.0,
    scale: Scalar = 1.0,
    annealing: Scalar = 0.0,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> LossValue:
    """Cross-entropy with the angle to the example's own class multiplied by `margin`.

        cross-entropy of scale · ‖x‖ · s_c,
        with (ψ + annealing · s_y) / (1 + annealing) in place of s_y

    Averaged over the examples in the batch. `s_c` is the cosine similarity to the proxy of class
    `c`, and `y` the example's own class. `ψ = (−1)^k · cos(margin · θ_y) − 2k`, where
    `k = floor(margin · θ_y / π)`.

    Liu et al., "SphereFace", CVPR 2017.

    Args:
        params: From `init_proxies`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        margin: The factor on the angle, at least 1.
        scale: A factor on all logits.
        annealing: How much of the plain cosine is mixed in. The paper lets it fall to 5 from a
            large value, as `scheduled_loss` can. Without it the embeddings tend to shrink to zero.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.sphereface_loss(proxies, emb, jnp.array([1]))), 2)
    4.02
    """
    scores = class_scores(params, emb, labels, key, where, **shared)
    scale = scale * (emb * normalize(emb)).sum(1)
    options: Any = {"margin": margin, "annealing": annealing}
    return cross_entropy(scores, reduction, scale=scale, target=_sphereface_target, **options)
