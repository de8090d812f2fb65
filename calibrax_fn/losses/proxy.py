"""Pair losses in which a learned proxy stands in for each class."""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn._contract.options import one_of
from calibrax_fn._contract.types import Embeddings, Key, Labels, LossValue, Precision, Scalar, Where
from calibrax_fn.geometry.blocks import Block
from calibrax_fn.geometry.reductions import mean_of, row_logsumexp, softplus
from calibrax_fn.losses.classes import ClassBlock, against_classes, classes_against
from calibrax_fn.losses.entry import Terms, loss_function, reduce_rows
from calibrax_fn.losses.freezing import Frozen
from calibrax_fn.losses.params import Proxies
from calibrax_fn.miners.mined import MinedIndices


def _proxy_nca(include_positive: bool, block: ClassBlock, scale: Array) -> Terms:
    odds = row_logsumexp(-scale * block.scores, block.others) + scale * block.own
    counted = odds != -jnp.inf
    return softplus(odds) if include_positive else jnp.where(counted, odds, 0), counted


@loss_function(pairwise=False)
def proxy_nca_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    scale: Scalar = 1.0,
    distance: str = "l2",
    include_positive: bool = False,
    sample_rate: Scalar = 1.0,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
) -> LossValue:
    """Bring each row nearer to its own proxy than to the others.

    Terms are the rows: `−log(exp(−scale·d_y) / Σ_{c≠y} exp(−scale·d_c))`, which can be negative.
    `include_positive=True` adds class `y` to the sum. Movshovitz-Attias et al., "No Fuss Distance
    Metric Learning Using Proxies", ICCV 2017; Teh et al., "ProxyNCA++", ECCV 2020.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.proxy_nca_loss(proxies, emb, jnp.array([0]))), 4)
    -1.4142
    """
    distances = against_classes(params, emb, labels, where, distance, precision)
    formula = functools.partial(_proxy_nca, include_positive)
    return reduce_rows(formula, distances, reduction, scale=scale)


def _proxy_anchor(block: Block, margin: Array, scale: Array, present: Array, classes: int) -> Terms:
    pull = softplus(row_logsumexp(-scale * (block.scores - margin), block.positive))
    push = softplus(row_logsumexp(scale * (block.scores + margin), block.negative))
    return mean_of(pull, present) + push / classes, jnp.zeros_like(pull)


@loss_function(distance="cosine", pairwise=False, reduction=one_of("mean"))
def proxy_anchor_loss(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    where: Where = None,
    reduction: str = "mean",
    margin: Scalar = 0.1,
    scale: Scalar = 32.0,
    sample_rate: Scalar = 1.0,
    mined: MinedIndices | None = None,
    precision: Precision = "highest",
) -> LossValue:
    """Let each proxy pull in the rows of its class and push away the rest, hardest first.

    The mean over the proxies present in the batch of `log(1 + Σ_pos exp(−scale(s − margin)))`, plus
    the mean over all proxies of `log(1 + Σ_neg exp(scale(s + margin)))`. It has no per-row terms,
    so `reduction` must be `"mean"`. Kim et al., "Proxy Anchor Loss", CVPR 2020.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.proxy_anchor_loss(proxies, emb, jnp.array([0]))), 4)
    1.62
    """
    cosines = classes_against(params, emb, labels, where, precision)
    classes = cosines.shape[0]
    seen = jnp.where(True if where is None else where, labels, classes)
    present = jnp.zeros(classes, emb.dtype).at[seen].set(1, mode="drop").sum()
    formula = functools.partial(_proxy_anchor, classes=classes)
    return reduce_rows(formula, cosines, "sum", margin=margin, scale=scale, present=present)
