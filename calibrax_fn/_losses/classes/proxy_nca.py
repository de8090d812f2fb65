"""Proxy-NCA."""

from typing import Unpack

from calibrax_fn import custom
from calibrax_fn.custom import (
    ClassOptions,
    Distance,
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


@custom.loss()
def proxy_nca_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    scale: Scalar = 1.0,
    distance: Distance = "l2",
    include_positive: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[ClassOptions],
) -> LossValue:
    """Bring each example nearer to its own proxy than to the others.

        −log(exp(−scale · d_y) / Σ_{c≠y} exp(−scale · d_c))

    Averaged over the examples in the batch. `d_c` is the distance to the proxy of class `c`, and
    `y` the example's own class. The loss can be below zero.

    Movshovitz-Attias et al., "No Fuss Distance Metric Learning Using Proxies", ICCV 2017; Teh et
    al., "ProxyNCA++", ECCV 2020.

    Args:
        params: From `init_proxies`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        scale: The inverse temperature.
        distance: How `d` is measured; see `pairwise_distances`.
        include_positive: Add class `y` to the denominator, as ProxyNCA++ does.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `sample_rate`, a miner's selection and `precision`; see `custom.ClassOptions`.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.proxy_nca_loss(proxies, emb, jnp.array([0]))), 4)
    -1.4142
    """
    scores = class_scores(params, emb, labels, key, where, distance=distance, **shared)
    return cross_entropy(scores, reduction, scale=-scale, include_own=include_positive)
