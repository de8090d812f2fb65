"""Cross-entropy over classes, with no margin."""

from typing import Unpack

from calibrax_fn import custom
from calibrax_fn._losses.params.containers import LinearHead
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


@custom.loss()
def softmax_loss(
    params: LinearHead | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> LossValue:
    """Cross-entropy of one dense layer, with bias, on the raw embeddings.

        −log softmax(weight · x + bias)_y

    Averaged over the examples in the batch. `y` is the example's own class.

    Args:
        params: From `init_linear_head`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> head = cfn.LinearHead(jnp.eye(2), jnp.zeros(2))
    >>> round(float(cfn.softmax_loss(head, jnp.ones((1, 2)), jnp.array([0]))), 4)
    0.6931
    """
    return cross_entropy(class_scores(params, emb, labels, key, where, **shared), reduction)


@custom.loss()
def normalized_softmax_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    temperature: Scalar = 0.05,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[CrossEntropyOptions],
) -> LossValue:
    """Cross-entropy over the cosine similarities to a proxy for each class.

        −log(exp(s_y / t) / Σ_c exp(s_c / t))

    Averaged over the examples in the batch. `s_c` is the cosine similarity to the proxy of class
    `c`, and `y` the example's own class.

    Zhai and Wu, "Classification is a Strong Baseline for Deep Metric Learning", BMVC 2019.

    Args:
        params: From `init_proxies`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        temperature: `t`.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: `label_smoothing`, `class_weights`, `sample_rate` and more; see
            `custom.CrossEntropyOptions`.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.normalized_softmax_loss(proxies, emb, jnp.array([1]))), 2)
    20.0
    """
    scores = class_scores(params, emb, labels, key, where, **shared)
    return cross_entropy(scores, reduction, scale=1 / temperature)
