"""AdaFace, whose margin adapts to the norm of each embedding."""

from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn import custom
from calibrax_fn.custom import (
    CrossEntropyOptions,
    Embeddings,
    Frozen,
    Key,
    Labels,
    Proxies,
    Reduction,
    Scalar,
    Size,
    Where,
    class_scores,
    cos_of_sum,
    cross_entropy,
    init_proxies,
    mean_of,
    state_field,
)


class AdaFaceParams(eqx.Module):
    """The parameters of `adaface_loss`.

    Attributes:
        proxies: The classes, which are trained.
        mean, std: Running statistics of the embeddings' norms. They are state, and 0 at first.
    """

    proxies: Proxies | Frozen
    mean: Float[Array, ""] = state_field()
    std: Float[Array, ""] = state_field()


def init_adaface(num_classes: Size, embedding_dim: Size, *, key: Key) -> AdaFaceParams:
    """Random proxies, and statistics that the first batch will set.

    >>> cfn.init_adaface(10, 64, key=jax.random.key(0)).proxies.weight.shape
    (10, 1, 64)
    """
    proxies = init_proxies(num_classes, embedding_dim, key=key)
    return AdaFaceParams(proxies, jnp.zeros(()), jnp.zeros(()))


def _adaface_target(cos: Array, angle: Array, additive: Array) -> Array:
    """`cos(θ + angle) − additive`, with the sum of the angles kept between 0 and π."""
    past_zero, past_pi = (angle < 0) & (cos > jnp.cos(angle)), (angle > 0) & (cos < -jnp.cos(angle))
    return jnp.where(past_zero, 1, jnp.where(past_pi, -1, cos_of_sum(cos, angle))) - additive


def _update_statistics(params: Any, norms: Array, kept: Array, momentum: Any) -> AdaFaceParams:
    """The parameters, with a batch's norms mixed into their statistics."""
    count = kept.sum(dtype=norms.dtype)
    mean = mean_of(jnp.where(kept, norms, 0).sum(), count)
    std = jnp.sqrt(mean_of(jnp.where(kept, jnp.square(norms - mean), 0).sum(), count - 1))
    ema_weight = jnp.where(count > 1, jnp.where(params.mean > 0, momentum, 1), 0)
    mean, std = (
        old + ema_weight * (new - old) for old, new in ((params.mean, mean), (params.std, std))
    )
    return AdaFaceParams(params.proxies, *jax.lax.stop_gradient((mean, std)))


@custom.loss(margin=custom.angle, concentration=custom.non_negative, momentum=custom.fraction)
def adaface_loss(
    params: AdaFaceParams | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.4,
    scale: Scalar = 64.0,
    concentration: Scalar = 0.333,
    momentum: Scalar = 0.01,
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> Any:
    """A margin that stresses hard examples if their quality is high, and easy ones if it is low.

        cross-entropy of scale · s_c, with cos(θ_y − margin · q) − margin · (q + 1) in place of s_y,
        where q = clip(concentration · (‖x‖ − mean) / (std + 0.001), −1, 1)

    Averaged over the examples in the batch. `s_c` is the cosine similarity to the proxy of class
    `c`, and `y` the example's own class. The quality `q` is a constant to the gradient, and the
    angle stays between 0 and π. `mean` and `std` are running statistics of `‖x‖`, this batch
    included. At `q = −1` this is ArcFace, and at `q = 0` CosFace.

    Kim, Jain and Liu, "AdaFace: Quality Adaptive Margin for Face Recognition", CVPR 2022.

    Args:
        params: From `init_adaface`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        margin: In radians for the angle, and in units of cosine for the offset.
        scale: The inverse temperature.
        concentration: The paper's `h`. At a third, nearly all of `q` lies within ±1.
        momentum: The weight of this batch in the running statistics.
        has_aux: Also return `{"params": ...}`, with the new statistics. The trainer carries them
            on.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> params = cfn.AdaFaceParams(cfn.Proxies(jnp.eye(2)[:, None]), jnp.zeros(()), jnp.zeros(()))
    >>> round(float(cfn.adaface_loss(params, jnp.ones((2, 2)), jnp.array([0, 1]))), 2)
    25.6
    """
    plain: Any = params  # `custom.loss` has removed any `freeze` mark.
    scores = class_scores(plain.proxies, emb, labels, key, where, **shared)
    norms = jnp.linalg.norm(jax.lax.stop_gradient(emb), axis=1)
    new = _update_statistics(plain, norms, scores.where, momentum)
    quality = jnp.clip(concentration * (norms - new.mean) / (new.std + 1e-3), -1, 1)
    quality = jax.lax.stop_gradient(quality)
    margins: Any = {"angle": -margin * quality, "additive": margin * (quality + 1)}
    value = cross_entropy(scores, reduction, scale=scale, target=_adaface_target, **margins)
    return (value, {"params": new}) if has_aux else value
