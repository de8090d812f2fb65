"""CosFace, the large margin cosine loss."""

from typing import Unpack

from jaxtyping import Array

from calibrax_fn import custom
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


def cosface_target(cos: Array, margin: Array) -> Array:
    """The score of an example's own class."""
    return cos - margin


@custom.loss()
def cosface_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.35,
    scale: Scalar = 64.0,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> LossValue:
    """Cross-entropy over scaled cosines, with a margin taken off the example's own class.

        cross-entropy of scale · s_c, with s_y − margin in place of s_y

    Averaged over the examples in the batch. `s_c` is the cosine similarity to the proxy of class
    `c`, and `y` the example's own class.

    Wang et al., "CosFace", CVPR 2018.

    Args:
        params: From `init_proxies`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        margin: In units of cosine.
        scale: The inverse temperature.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 1.0]])
    >>> round(float(cfn.cosface_loss(proxies, emb, jnp.array([0]))), 2)
    22.4
    """
    scores = class_scores(params, emb, labels, key, where, **shared)
    return cross_entropy(scores, reduction, scale=scale, target=cosface_target, margin=margin)
