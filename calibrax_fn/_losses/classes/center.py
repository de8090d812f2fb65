"""The centre loss."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn.custom import (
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
    init_proxies,
    reduce_terms,
    state_field,
)


class Centers(eqx.Module):
    """The running centre of each class, for `center_loss`. It is state, and gets no gradient."""

    proxies: Proxies = state_field()


def init_centers(num_classes: Size, embedding_dim: Size) -> Centers:
    """Centres at the origin.

    >>> cfn.init_centers(10, 64).proxies.weight.shape
    (10, 1, 64)
    """
    proxies = init_proxies(num_classes, embedding_dim, key=jax.random.key(0))
    return Centers(Proxies(jnp.zeros_like(proxies.weight)))


def _moved(centers: Array, offsets: Array, labels: Array, kept: Array, rate: Any) -> Centers:
    """Every example of a class computes the same new centre, so no scatter has to add them up."""
    same = ((labels[:, None] == labels[None, :]) & kept[None, :]).astype(offsets.dtype)
    steps = jnp.matmul(same, offsets, precision="highest") / (1 + same.sum(1, keepdims=True))
    rows = jnp.where(kept, labels, len(centers))
    new = centers.at[rows].set(centers[labels] + rate * steps, mode="drop")
    return Centers(Proxies(jax.lax.stop_gradient(new)[:, None]))


@custom.loss(rate=custom.fraction)
def center_loss(
    params: Centers | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    rate: Scalar = 0.5,
    has_aux: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
) -> Any:
    """Pull each example towards the running centre of its class.

        ‖x − c_y‖² / 2

    Averaged over the examples in the batch. On its own it would collapse the embeddings, so give it
    a small weight beside `softmax_loss` in a `combined_loss`. After each batch a centre moves by
    `rate · Σ (x − c) / (1 + n)`, over its `n` examples.

    Wen et al., "A Discriminative Feature Learning Approach for Deep Face Recognition", ECCV 2016.

    Args:
        params: From `init_centers`.
        emb, labels: The embeddings, and their classes, numbered from 0.
        key: Not used.
        rate: The paper's `α`: how far the centres move.
        has_aux: Also return `{"params": ...}`, the new centres. The trainer carries them on.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.

    >>> float(cfn.center_loss(cfn.init_centers(2, 2), jnp.array([[3.0, 4.0]]), jnp.array([1])))
    12.5
    """
    plain: Any = params  # `custom.loss` has removed any `freeze` mark.
    scores = class_scores(plain.proxies, emb, labels, key, where)
    centers, labels = jnp.asarray(scores.table.weight)[:, 0], jnp.asarray(labels)
    offsets = jnp.asarray(emb) - centers[labels]
    value = reduce_terms(jnp.square(offsets).sum(1) / 2, reduction, where=scores.where)
    if not has_aux:
        return value
    return value, {"params": _moved(centers, offsets, labels, scores.where, rate)}
