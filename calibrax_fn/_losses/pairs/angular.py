"""The angular loss, which needs the similarities of the positive as well as the anchor's."""

import math
from typing import Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._blocked.positives import sum_over_positives_sharing
from calibrax_fn._contract.options import number
from calibrax_fn._contract.types import Precision
from calibrax_fn._geometry.products import inner_products
from calibrax_fn._geometry.reductions import lookup
from calibrax_fn._geometry.vectors import normalize
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairOptions,
    Positive,
    Reduction,
    Scalar,
    Terms,
    Where,
    pair_scores,
    reduce_rows,
    row_count,
    row_logsumexp,
    softplus,
)

_acute = number(
    "in radians, not degrees: at least 0 and below π/2", lambda x: (x >= 0) & (x < math.pi / 2)
)


def _terms(
    block: Block, rows: Array, columns: Array, tan2: Array, precision: Precision, by_row: bool
) -> Terms:
    def term(block: Block, positive: Positive, shared: tuple[Array, ...]) -> Array:
        a, columns, tan2 = shared
        p = lookup(columns, positive.column)
        logits = inner_products(4 * tan2 * (a + p), columns, precision)
        return softplus(row_logsumexp(logits, block.negative) - 2 * (1 + tan2) * (a * p).sum(1))

    total = sum_over_positives_sharing(term, block, (rows[block.anchors], columns, tan2), by_row)
    count = row_count(block, block.positive)
    # Unless it is by row, the total is the whole block's, and one anchor with terms reports it.
    return total if by_row else jnp.where(jnp.arange(len(count)) == count.argmax(), total, 0), count


@custom.loss(alpha=_acute)
def angular_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    alpha: Scalar = math.radians(40),
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """Bound the angle under which any negative sees a positive pair.

        log(1 + Σ_n exp(4 tan²α · (s_an + s_pn) − 2 (1 + tan²α) · s_ap))

    The terms are the ordered positive pairs, and `s` is the cosine similarity. One matrix of scores
    does not define it, so it has no `_from_similarity` form.

    Wang et al., "Deep Metric Learning with Angular Loss", ICCV 2017.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        alpha: The bound `α`, in radians.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.angular_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.6931
    """
    masks = jax.lax.stop_gradient(pair_scores(emb, labels, where, **shared).matrix)
    rows, others = normalize(emb), shared.get("ref_emb")
    return reduce_rows(
        _terms,
        masks,
        reduction,
        rows=rows,
        columns=rows if others is None else normalize(others),
        tan2=jnp.tan(alpha) ** 2,
        precision=shared.get("precision", "highest"),
        by_row=reduction == "none",
    )
