"""Ranks with a sigmoid in place of each comparison: per query, or over all pairs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calibrax_fn._blocked.blocks import Block, row_count
from calibrax_fn._blocked.positives import Positive, sum_over_positives
from calibrax_fn._contract.options import one_of, positive
from calibrax_fn._contract.types import LossValue, Scalar, Size
from calibrax_fn._geometry.reductions import mean_of, row_sum
from calibrax_fn._losses._kernels.global_ranks import global_ap_loss
from calibrax_fn._losses._kernels.negative_drop import exact_rate
from calibrax_fn._losses.custom.decorator import Terms, reduce_rows
from calibrax_fn._losses.custom.pair_scores import Pairs, pair_loss, twin


def _above(
    block: Block,
    score: Float[Array, "rows"],
    among: Bool[Array, "rows columns"],
    temperature: Array,
) -> Float[Array, "rows columns"]:
    """How far each of some entries is ranked above its row's `score`, from 0 to 1."""
    gap = (block.scores - score[:, None]) * (1 / temperature)
    return jax.nn.sigmoid(jnp.where(among, gap, -jnp.inf))


@pair_loss()
def smooth_ap_loss(pairs: Pairs, *, temperature: Scalar = 0.01, chunk_size: Size = 64) -> LossValue:
    """One minus the smoothed average precision of each query.

    Terms are the queries that have a positive: `1 − mean_i(R⁺_i / R_i)` over its positives `i`.
    `R⁺_i = Σ_j σ((s_j − s_i)/t)` over its positives, `i` itself included as `σ(0) = 0.5`, and `R_i`
    is that sum over positives and negatives. `chunk_size` queries are worked on at once.
    Brown et al., "Smooth-AP", ECCV 2020.

    >>> round(float(cfn.smooth_ap_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.5
    """

    def imprecision(block: Block, positive: Positive, temperature: Array) -> Array:
        others = (block.positive | block.negative) & ~positive.here
        above = _above(block, positive.score, others, temperature)
        # `R⁻/R`, not `1 − R⁺/R`, which rounds to 0 as the ranking gets good.
        return row_sum(above, block.negative) / (above.sum(1) + 0.5)

    def terms(block: Block, temperature: Array) -> Terms:
        count = row_count(block, block.positive)
        return mean_of(sum_over_positives(imprecision, block, temperature), count), count > 0

    return reduce_rows(terms, pairs.matrix, pairs.reduction, chunk_size, temperature=temperature)


@pair_loss(reduction=one_of("mean"), negative_drop_rate=exact_rate)
def gsap_loss(
    pairs: Pairs,
    *,
    temperature: Scalar = 0.001,
    negative_drop_rate: Scalar = 0.9,
    chunk_size: Size = 64,
) -> LossValue:
    """One minus the smoothed average precision of all pairs in one list, so one threshold fits all.

    The expression of `smooth_ap_loss`, over all valid directed pairs, those of queries without
    positives included. Of `n` negatives the `floor(negative_drop_rate · n)` lowest are dropped;
    scores tied at the cut share what is left of the quota. It has no per-row terms, so `reduction`
    must be `"mean"`, and no second derivative. Psomas et al., arXiv:2610.09863.

    >>> emb, labels = jnp.eye(3), jnp.array([0, 0, 1])
    >>> round(float(cfn.gsap_loss(None, emb, labels, negative_drop_rate=0.5)), 4)
    0.5
    """
    return global_ap_loss(
        pairs.matrix, jnp.asarray(temperature), negative_drop_rate, int(chunk_size)
    )


_PNP_VARIANTS = {
    "O": lambda r, alpha, b: r,
    "Ds": lambda r, alpha, b: jnp.log1p(r),
    "Dq": lambda r, alpha, b: -jnp.expm1(-alpha * jnp.log1p(r)),
    "Iu": lambda r, alpha, b: (1 + r) * jnp.log1p(r),
    "Ib": lambda r, alpha, b: (b * r - jnp.log1p(b * r)) / b**2,
}


@pair_loss(variant=one_of(*_PNP_VARIANTS), alpha=positive, b=positive)
def pnp_loss(
    pairs: Pairs,
    *,
    temperature: Scalar = 0.01,
    variant: str = "O",
    alpha: Scalar = 1.0,
    b: Scalar = 2.0,
    include_self: bool = True,
) -> LossValue:
    """Penalise the negatives that are ranked before a positive.

    Terms are the queries that have a positive: the mean over its positives `i` of `f(R)`, where
    `R = Σ_n σ((s_n − s_i)/t)`. `variant` chooses `f`: `"O"` is `R`, `"Ds"` `log(1 + R)`, `"Dq"`
    `1 − (1 + R)^−alpha`, `"Iu"` `(1 + R)·log(1 + R)` and `"Ib"` `(b·R − log(1 + b·R)) / b²`. Within
    a batch the query is one of its own positives, at `s = 1`, unless `include_self=False`, as in
    the paper. Li et al., "Rethinking the Optimization of Average Precision", AAAI 2022.

    >>> round(float(cfn.pnp_loss(None, jnp.eye(3), jnp.array([0, 0, 1]), include_self=False)), 4)
    0.5
    """

    def penalty(block: Block, score: Array, options: tuple[Array, ...]) -> Array:
        ahead = _above(block, score, block.negative, options[0]).sum(1, keepdims=True)
        return _PNP_VARIANTS[variant](ahead, *options[1:])[:, 0]

    def terms(block: Block, options: tuple[Array, ...]) -> Terms:
        count = row_count(block, block.positive)
        total = sum_over_positives(lambda block, p, o: penalty(block, p.score, o), block, options)
        if include_self and pairs.within:
            own = jnp.where(count > 0, penalty(block, jnp.ones_like(count), options), 0)
            return (total + own) / (count + 1), count > 0
        return mean_of(total, count), count > 0

    return reduce_rows(terms, pairs.matrix, pairs.reduction, options=(temperature, alpha, b))


smooth_ap_from_similarity = twin(smooth_ap_loss)
gsap_from_similarity = twin(gsap_loss)
pnp_from_similarity = twin(pnp_loss, include_self=False)
