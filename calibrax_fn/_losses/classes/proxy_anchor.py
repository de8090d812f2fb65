"""The proxy anchor loss."""

from typing import Any, Literal, Unpack

import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._losses._kernels.class_matrices import classes_against
from calibrax_fn.custom import (
    Block,
    ClassOptions,
    Embeddings,
    Frozen,
    Key,
    Labels,
    LossValue,
    Proxies,
    Scalar,
    Terms,
    Where,
    class_scores,
    mean_of,
    reduce_rows,
    softplus,
    split_logsumexp,
)


def _terms(block: Block, margin: Array, scale: Array, present: Array, classes: int) -> Terms:
    """The rows of the block are proxies, and its columns the examples."""
    logits = scale * (jnp.where(block.positive, -block.scores, block.scores) + margin)
    pull, push = map(softplus, split_logsumexp(logits, block.positive, block.negative))
    return mean_of(pull, present) + push / classes, jnp.ones_like(pull)


@custom.loss()
def proxy_anchor_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    margin: Scalar = 0.1,
    scale: Scalar = 32.0,
    where: Where = None,
    reduction: Literal["mean"] = "mean",
    **shared: Unpack[ClassOptions],
) -> LossValue:
    """Let each proxy pull in the examples of its class and push away the rest, hardest first.

        mean_{c in batch} log(1 + Σ_p exp(−scale · (s_cp − margin)))
        + mean_c log(1 + Σ_n exp(scale · (s_cn + margin)))

    `s` is the cosine similarity between the proxy of class `c` and an example. The first mean is
    over the classes in the batch, and the second over all classes.

    Kim et al., "Proxy Anchor Loss", CVPR 2020.

    Args:
        params: From `init_proxies`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Needed only with `sample_rate`.
        margin: In units of cosine.
        scale: The inverse temperature.
        where: The examples that count.
        reduction: Only `"mean"`, since the loss is no sum over examples.
        **shared: `sample_rate`, a miner's selection and `precision`; see `custom.ClassOptions`.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.proxy_anchor_loss(proxies, emb, jnp.array([0]))), 4)
    1.62
    """
    scores = class_scores(params, emb, labels, key, where, **shared)
    table: Any = scores.table
    cosines = classes_against(table, emb, scores.labels, scores.where, scores.precision)
    classes = len(table.weight)
    seen = jnp.where(scores.where, scores.labels, classes)
    present = jnp.zeros(classes, emb.dtype).at[seen].set(1, mode="drop").sum()
    options: Any = {"margin": margin, "scale": scale, "present": present, "classes": classes}
    return reduce_rows(_terms, cosines, "sum", **options)
