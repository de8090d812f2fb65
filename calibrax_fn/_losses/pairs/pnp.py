"""PNP: penalising the negatives that are ranked before a positive."""

from typing import Any, Literal, Unpack

import jax.numpy as jnp
from jaxtyping import Array

from calibrax_fn import custom
from calibrax_fn._losses.pairs.smooth_ap import ranked_above
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    Positive,
    Reduction,
    Scalar,
    Similarity,
    Terms,
    Where,
    given_scores,
    mean_of,
    pair_scores,
    reduce_rows,
    sum_over_positives,
)

_PENALTIES = {
    "O": lambda r, alpha, b: r,
    "Ds": lambda r, alpha, b: jnp.log1p(r),
    "Dq": lambda r, alpha, b: -jnp.expm1(-alpha * jnp.log1p(r)),
    "Iu": lambda r, alpha, b: (1 + r) * jnp.log1p(r),
    "Ib": lambda r, alpha, b: (b * r - jnp.log1p(b * r)) / b**2,
}


def _terms(block: Block, variant: str, with_anchor: bool, options: tuple[Array, ...]) -> Terms:
    def penalty(block: Block, score: Array, options: tuple[Array, ...]) -> Array:
        ahead = ranked_above(block, score, block.negative, options[0]).sum(1, keepdims=True)
        return _PENALTIES[variant](ahead, *options[1:])[:, 0]

    def of_positive(block: Block, positive: Positive, options: tuple[Array, ...]) -> Terms:
        return penalty(block, positive.score, options), positive.found

    total, count = sum_over_positives(of_positive, block, options=options)
    if with_anchor:
        own = jnp.where(count > 0, penalty(block, jnp.ones_like(count), options), 0)
        return (total + own) / (count + 1), count > 0
    return mean_of(total, count), count > 0


@custom.loss(alpha=custom.positive, b=custom.positive)
def pnp_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    temperature: Scalar = 0.01,
    variant: Literal["O", "Ds", "Dq", "Iu", "Ib"] = "O",
    alpha: Scalar = 1.0,
    b: Scalar = 2.0,
    include_self: bool = True,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """Penalise the negatives that are ranked before a positive.

        mean_p f(R_p),  where R_p = Σ_n σ((s_an − s_ap) / t)

    The terms are the anchors that have a positive. `s` is the cosine similarity.

    Li et al., "Rethinking the Optimization of Average Precision", AAAI 2022.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        temperature: `t`, the width of the sigmoid `σ` that stands in for a comparison.
        variant: Chooses `f`. In this order: `R`, `log(1 + R)`, `1 − (1 + R)^−alpha`,
            `(1 + R) · log(1 + R)` and `(b·R − log(1 + b·R)) / b²`.
        alpha: The exponent of `"Dq"`.
        b: The parameter of `"Ib"`.
        include_self: Within a batch, count the anchor as one of its own positives, at `s = 1`. The
            paper does not.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.pnp_loss(None, jnp.eye(3), jnp.array([0, 0, 1]), include_self=False)), 4)
    0.5
    """
    pairs = pair_scores(emb, labels, where, **shared)
    form: Any = {"variant": variant, "with_anchor": include_self and pairs.square}
    return reduce_rows(_terms, pairs, reduction, options=(temperature, alpha, b), **form)


@custom.loss(alpha=custom.positive, b=custom.positive)
def pnp_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    temperature: Scalar = 0.01,
    variant: Literal["O", "Ds", "Dq", "Iu", "Ib"] = "O",
    alpha: Scalar = 1.0,
    b: Scalar = 2.0,
    reduction: Reduction = "mean",
) -> LossValue:
    """`pnp_loss` on similarities that you have computed.

        mean_p f(R_p),  where R_p = Σ_n σ((s_an − s_ap) / t)

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        temperature: `t`, the width of the sigmoid `σ` that stands in for a comparison.
        variant: Chooses `f`. In this order: `R`, `log(1 + R)`, `1 − (1 + R)^−alpha`,
            `(1 + R) · log(1 + R)` and `(b·R − log(1 + b·R)) / b²`.
        alpha: The exponent of `"Dq"`.
        b: The parameter of `"Ib"`.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.pnp_from_similarity(None, scores, same)), 4)
    1.0
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    form: Any = {"variant": variant, "with_anchor": False}
    return reduce_rows(_terms, pairs, reduction, options=(temperature, alpha, b), **form)
