"""The cross-entropy that most losses over classes share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked.blocks import ScoreMatrix, fold_blocks
from calibrax_fn._contract.placement import free_axes
from calibrax_fn._contract.types import LossValue, Reduction, Scalar
from calibrax_fn._geometry.distances import SIMILARITY
from calibrax_fn._geometry.masks import members
from calibrax_fn._geometry.reductions import (
    logaddexp,
    reduce_terms,
    row_logsumexp,
    row_sum,
    softplus,
)
from calibrax_fn._losses._kernels.class_matrices import (
    ClassBlock,
    Scoring,
    against_classes,
    runs_of_classes,
)
from calibrax_fn._losses.custom.class_scores import ClassScores
from calibrax_fn._losses.custom.reducing import Terms, reduce_rows, refuse_traced_closure

# Past this many centres the table is walked, and not the batch. The gradient then takes a fourth
# product, since no row's softmax is known before the last class, but all work stays in cache.
_MOST_CENTRES_AT_ONCE = 2**17


class _Summary(NamedTuple):
    """All that a row's term needs to know of its scores."""

    own: Float[Array, "rows"]
    log_others: Float[Array, "rows"]  # `log Σ exp` of the other classes' logits.
    others: Float[Array, "rows"]  # Their sum.


def cross_entropy(
    scores: ClassScores,
    reduction: Reduction = "mean",
    *,
    scale: Any = 1.0,
    target: Callable[..., Array] = lambda own: own,
    softness: Scalar | None = None,
    include_own: bool = True,
    offset: Any = 0.0,
    **options: Any,
) -> LossValue:
    """Cross-entropy over `scale · score`, with a margin on the score of each row's own class.

    Memory is that of one block of rows, however many classes there are.

    Args:
        scores: From `class_scores`.
        reduction: `"mean"` or `"sum"` over the examples, or `"none"` for each.
        scale: A number, or one for each row.
        target: `target(own, **options)` replaces `own`, the scores of the rows' own classes.
        softness: A class scores the softmax-weighted mean of its centres, at this temperature.
            By default it scores its best centre.
        include_own: Whether the own class is in the softmax's denominator.
        offset: Added to each example's loss.
        **options: For `target`: numbers, or arrays with one entry for each row.

    >>> scores = custom.class_scores(cfn.Proxies(jnp.eye(2)[:, None]), jnp.eye(2), jnp.arange(2))
    >>> def lowered(own, margin):
    ...     return own - margin
    >>> round(float(custom.cross_entropy(scores, target=lowered, margin=jnp.ones(2))), 4)
    0.6931
    """
    refuse_traced_closure(target)
    params, emb, labels, where, _, distance, precision, smoothing, weight = scores
    for name, value in (options | {"scale": scale}).items():
        if getattr(value, "shape", ()) not in ((), (len(emb),)):
            raise ValueError(
                f"`{name}` has shape {value.shape}, but must be a scalar or have an entry for each "
                f"of the {len(emb)} rows. For one value per class, use `custom.per_row`."
            )
    rows, scoring = members(labels, where), Scoring(distance or SIMILARITY, precision, softness)
    classes, *centres, _ = params.weight.shape

    def term(row: _Summary, scale: Any, weight: Any, smoothing: Any, options: Any) -> Array:
        own = scale * target(row.own, **options)
        # `log(1 + Σ_others / own)`: the margin touches one score per row, and a small loss keeps
        # its digits.
        odds = row.log_others - own
        value = softplus(odds) if include_own else jnp.where(odds == -jnp.inf, 0, odds)
        if smoothing is not None:
            value += smoothing * ((classes - 1) * own - row.others) / classes
        return weight * value

    def terms(block: ClassBlock, given: tuple[Any, ...], offset: Any) -> Terms:
        scale, *rest = jax.tree.map(lambda x: x[block.anchors] if jnp.ndim(x) else x, given)
        values = term(_summary(block, scale), scale, *rest) + offset
        return jnp.where(block.kept, values, 0), block.kept

    given = scale, weight, smoothing, options
    if classes * math.prod(centres) <= _MOST_CENTRES_AT_ONCE or free_axes() or not len(emb):
        matrix = against_classes(params, emb, rows, scoring)
        return reduce_rows(terms, matrix, reduction, given=given, offset=offset)
    whole = _summary_of_runs(runs_of_classes(params, emb, rows, scoring), scale, emb.dtype)
    return reduce_terms(term(whole, *given) + offset, reduction, where=rows.kept)


def _summary(block: ClassBlock, scale: Any) -> _Summary:
    logits = jnp.reshape(scale, (-1, 1)) * block.scores
    return _Summary(block.own, row_logsumexp(logits, block.others), row_sum(logits, block.others))


def _summary_of_runs(runs: ScoreMatrix, scale: Any, dtype: Any) -> _Summary:
    def step(so_far: _Summary, block: Any, scale: Any) -> _Summary:
        own, log_others, others = _summary(block, scale)
        log_others = logaddexp(so_far.log_others, log_others)
        return _Summary(so_far.own + own, log_others, so_far.others + others)

    zeros = jnp.zeros(runs.shape[1], dtype)
    on_devices = fold_blocks(step, _Summary(zeros, zeros - jnp.inf, zeros), runs, scale, None)
    return jax.tree.map(lambda x: x[0], on_devices)
