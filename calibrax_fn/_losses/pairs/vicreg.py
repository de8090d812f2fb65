"""VICReg, which learns from two views with no labels and no negatives."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calibrax_fn import custom
from calibrax_fn._contract.options import non_negative, positive
from calibrax_fn._contract.types import Embeddings, Key, Labels, LossValue, Precision, Scalar, Where
from calibrax_fn._geometry.products import gram
from calibrax_fn._geometry.reductions import mean_of


@custom.loss(
    invariance_weight=non_negative,
    variance_weight=non_negative,
    covariance_weight=non_negative,
    epsilon=positive,
)
def vicreg_loss(
    params: None,
    emb: tuple[Embeddings, Embeddings] | list[Embeddings],
    labels: Labels | None = None,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: Literal["mean"] = "mean",
    invariance_weight: Scalar = 25.0,
    variance_weight: Scalar = 25.0,
    covariance_weight: Scalar = 1.0,
    epsilon: Scalar = 1e-4,
    precision: Precision = "highest",
) -> LossValue:
    """Make two views agree, in dimensions that vary and are not correlated.

        invariance_weight · mean((first − second)²)
        + variance_weight · mean(max(0, 1 − sqrt(variance + epsilon)))
        + covariance_weight · Σ_{i≠j} covariance_ij² / dim

    The second mean is over the dimensions of both views, and the sum is over both views. A batch of
    one example has only the first part.

    Bardes, Ponce and LeCun, "VICReg", ICLR 2022.

    Args:
        params: `None`: this loss learns nothing.
        emb: `(first, second)`, two embeddings of each example.
        labels, key: Not used.
        where: The examples that count.
        reduction: Only `"mean"`, since the loss is no sum over examples.
        invariance_weight, variance_weight, covariance_weight: The weights of the three parts.
        epsilon: Keeps the gradient of the root finite.
        precision: Of the matrix products.

    >>> view = jnp.array([[1.0, 1.0], [-1.0, -1.0]])
    >>> round(float(cfn.vicreg_loss(None, (view, view))), 4)
    8.0
    """
    if len(emb) != 2:
        raise ValueError(f"`emb` must be two views, but has {len(emb)}.")
    first, second = map(jnp.asarray, emb)
    kept = jnp.ones(len(first), bool) if where is None else jnp.asarray(where)
    count = kept.sum(dtype=first.dtype)
    value = mean_of(jnp.square(first - second).mean(1).sum(), count) * invariance_weight
    for view in (first, second):
        variance, correlated = _moments(view, kept, count, precision)
        narrow = jax.nn.relu(1 - jnp.sqrt(variance + epsilon)).mean()
        spread = variance_weight * narrow / 2 + covariance_weight * correlated / len(variance)
        value += jnp.where(count > 1, spread, 0)
    return value


def _moments(
    view: Float[Array, "batch dim"], kept: Bool[Array, "batch"], count: Array, precision: Precision
) -> tuple[Float[Array, "dim"], Float[Array, ""]]:
    """The variances, and the sum of the squared covariances."""
    centred = jnp.where(kept[:, None], view - mean_of(view.sum(0, keepdims=True), count), 0)
    variance = mean_of(jnp.square(centred).sum(0), count - 1)
    if len(view) < view.shape[1]:
        # `XᵀX` and `XXᵀ` have the same sum of squares, and here the second is the smaller.
        products = mean_of(gram(centred, precision), count - 1)
        return variance, jnp.square(products).sum() - jnp.square(variance).sum()
    covariance = mean_of(gram(centred.T, precision), count - 1)
    return variance, jnp.square(jnp.where(jnp.eye(len(variance), dtype=bool), 0, covariance)).sum()
