"""VICReg, which learns from two views with no labels and no negatives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calibrax_fn._contract.options import non_negative, one_of, positive
from calibrax_fn._contract.types import Embeddings, Key, Labels, LossValue, Precision, Scalar, Where
from calibrax_fn._geometry.products import gram
from calibrax_fn._geometry.reductions import mean_of
from calibrax_fn._losses.custom.decorator import loss_function


@loss_function(
    pairwise=False,
    reduction=one_of("mean"),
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
    reduction: str = "mean",
    invariance_weight: Scalar = 25.0,
    variance_weight: Scalar = 25.0,
    covariance_weight: Scalar = 1.0,
    epsilon: Scalar = 1e-4,
    precision: Precision = "highest",
) -> LossValue:
    """Make the views `emb = (first, second)` agree, in dimensions that vary and are not correlated.

    The weighted sum of the mean of `(first − second)²`; the mean over both views' dimensions of
    `max(0, 1 − sqrt(variance + epsilon))`; and the sum of both views' squared covariances between
    different dimensions, divided by `dim`. One row has only the first. `labels` are not used, and
    `reduction` must be `"mean"`. Bardes, Ponce and LeCun, "VICReg", ICLR 2022.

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
