"""The angular loss, which needs the similarities of the positive as well as the anchor's."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn._blocked.blocks import Block, row_count
from calibrax_fn._blocked.positives import Positive, sum_over_positives_sharing
from calibrax_fn._contract.options import number
from calibrax_fn._contract.types import LossValue, Scalar
from calibrax_fn._geometry.products import inner_products
from calibrax_fn._geometry.reductions import lookup, row_logsumexp, softplus
from calibrax_fn._geometry.vectors import normalize
from calibrax_fn._losses.custom.decorator import Terms, reduce_rows
from calibrax_fn._losses.custom.pair_scores import Pairs, pair_loss

_acute = number(
    "in radians, not degrees: at least 0 and below π/2", lambda x: (x >= 0) & (x < math.pi / 2)
)


@pair_loss(alpha=_acute)
def angular_loss(pairs: Pairs, *, alpha: Scalar = math.radians(40)) -> LossValue:
    """Bound the angle under which any negative sees a positive pair, by `alpha` radians.

    Terms are the ordered positive pairs:
    `log(1 + Σ_n exp(4·tan²α·(s_an + s_pn) − 2·(1 + tan²α)·s_ap))`. One matrix of scores does not
    define it, so it has no twin. Wang et al., "Deep Metric Learning with Angular Loss", ICCV 2017.

    >>> round(float(cfn.angular_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.6931
    """
    assert pairs.batch is not None
    emb, _, _, precision, reference = pairs.batch

    def term(block: Block, positive: Positive, shared: tuple[Array, ...]) -> Array:
        a, columns, tan2 = shared
        p = lookup(columns, positive.column)
        negatives = row_logsumexp(
            inner_products(4 * tan2 * (a + p), columns, precision), block.negative
        )
        return softplus(negatives - 2 * (1 + tan2) * (a * p).sum(1))

    def terms(block: Block, rows: Array, columns: Array, tan2: Array) -> Terms:
        shared, by_row = (rows[block.anchors], columns, tan2), pairs.reduction == "none"
        return sum_over_positives_sharing(term, block, shared, by_row), row_count(
            block, block.positive
        )

    rows, others = normalize(emb), reference.get("ref_emb")
    points = {"rows": rows, "columns": rows if others is None else normalize(others)}
    masks = jax.lax.stop_gradient(pairs.matrix)
    return reduce_rows(terms, masks, pairs.reduction, tan2=jnp.tan(alpha) ** 2, **points)
