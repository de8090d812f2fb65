"""Pair losses in which a learned proxy stands in for each class."""

import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn._blocked.blocks import Block
from calibrax_fn._contract.options import one_of
from calibrax_fn._contract.types import LossValue, Scalar
from calibrax_fn._geometry.reductions import mean_of, softplus, split_logsumexp
from calibrax_fn._losses._kernels.class_matrices import classes_against
from calibrax_fn._losses.custom.class_scores import Labelled, class_loss
from calibrax_fn._losses.custom.cross_entropy import cross_entropy
from calibrax_fn._losses.custom.decorator import Terms, reduce_rows
from calibrax_fn._losses.params.containers import Proxies
from calibrax_fn._losses.params.marks import Frozen


@class_loss(None, is_cross_entropy=False)
def proxy_nca_loss(
    batch: Labelled,
    params: Proxies | Frozen,
    *,
    scale: Scalar = 1.0,
    distance: str = "l2",
    include_positive: bool = False,
) -> LossValue:
    """Bring each row nearer to its own proxy than to the others.

    Terms are the rows: `−log(exp(−scale·d_y) / Σ_{c≠y} exp(−scale·d_c))`, which can be negative.
    `include_positive=True` adds class `y` to the sum. Movshovitz-Attias et al., "No Fuss Distance
    Metric Learning Using Proxies", ICCV 2017; Teh et al., "ProxyNCA++", ECCV 2020.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.proxy_nca_loss(proxies, emb, jnp.array([0]))), 4)
    -1.4142
    """
    return cross_entropy(batch, params, -scale, measure=distance, include_own=include_positive)


@class_loss(is_cross_entropy=False, reduction=one_of("mean"))
def proxy_anchor_loss(
    batch: Labelled, params: Proxies | Frozen, *, margin: Scalar = 0.1, scale: Scalar = 32.0
) -> LossValue:
    """Let each proxy pull in the rows of its class and push away the rest, hardest first.

    The mean over the proxies present in the batch of `log(1 + Σ_pos exp(−scale(s − margin)))`, plus
    the mean over all proxies of `log(1 + Σ_neg exp(scale(s + margin)))`. It has no per-row terms,
    so `reduction` must be `"mean"`. Kim et al., "Proxy Anchor Loss", CVPR 2020.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[1.0, 0.0]])
    >>> round(float(cfn.proxy_anchor_loss(proxies, emb, jnp.array([0]))), 4)
    1.62
    """
    emb, labels, where, _, precision, *_ = batch
    cosines = classes_against(params, emb, labels, where, precision)
    classes = cosines.shape[0]

    def terms(block: Block, margin: Array, scale: Array, present: Array) -> Terms:
        logits = scale * (jnp.where(block.positive, -block.scores, block.scores) + margin)
        pull, push = map(softplus, split_logsumexp(logits, block.positive, block.negative))
        return mean_of(pull, present) + push / classes, jnp.zeros_like(pull)

    seen = jnp.where(True if where is None else where, labels, classes)
    present = jnp.zeros(classes, emb.dtype).at[seen].set(1, mode="drop").sum()
    return reduce_rows(terms, cosines, "sum", margin=margin, scale=scale, present=present)
