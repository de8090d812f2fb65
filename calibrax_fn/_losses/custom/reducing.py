"""From a formula over one block of scores to a loss over the whole matrix."""

from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked import positives
from calibrax_fn._blocked.blocks import Block, ScoreMatrix, map_blocks, sum_blocks
from calibrax_fn._blocked.positives import Positive
from calibrax_fn._contract.options import CHECKS, is_traced
from calibrax_fn._contract.types import LossValue, Reduction, Size
from calibrax_fn._geometry.reductions import mean_of
from calibrax_fn._geometry.vectors import working_dtype
from calibrax_fn._losses._kernels.triplet_counts import all_triplets
from calibrax_fn._losses.custom.pair_scores import PairScores
from calibrax_fn._miners.mined import MinedIndices, negatives_with

# For each row of a block: the sum of its terms, and how many they are.
Terms: TypeAlias = tuple[Float[Array, "rows"], Array]
# After those, metrics to report: for each name, every row's share of a numerator and a denominator.
TermsAndRatios: TypeAlias = tuple[Float[Array, "rows"], Array, dict[str, tuple[Array, Array]]]


def reduce_rows(
    formula: Callable[..., Terms | TermsAndRatios],
    scores: PairScores | ScoreMatrix,
    reduction: Reduction = "mean",
    *,
    chunk_size: Size | None = None,
    has_aux: bool = False,
    **hyperparameters: Any,
) -> Any:
    """The loss whose terms `formula` gives, one block of anchors at a time.

    The gradient is formed while each block is in cache, so memory is that of one block.

    Args:
        formula: `formula(block, **hyperparameters)` returns, for each row of the `Block`, the sum
            of its terms and their number. A row with no terms is left out. A third result,
            `{name: (numerators, denominators)}`, defines metrics.
        scores: From `pair_scores` or `given_scores`.
        reduction: `"mean"` or `"sum"` over all terms, or `"none"` for each anchor's sum.
        chunk_size: The most rows in a block. By default, as many as stay in cache.
        has_aux: Return `(value, metrics)`.
        **hyperparameters: All that `formula` needs. It may not close over traced values.

    >>> def pull(block):
    ...     return custom.row_sum(block.scores, block.positive), block.positive.sum(1)
    >>> pairs = custom.pair_scores(jnp.eye(3), jnp.array([0, 0, 1]), distance="l2_squared")
    >>> float(custom.reduce_rows(pull, pairs))
    2.0
    """
    CHECKS["reduction"]("reduction", reduction)
    refuse_traced_closure(formula)
    matrix = scores.matrix if isinstance(scores, PairScores) else scores
    traced, static = eqx.partition(hyperparameters, eqx.is_array)
    most = None if chunk_size is None else int(chunk_size)

    def terms(block: Block, traced: dict[str, Any]) -> tuple[Array, Any]:
        totals, counts, ratios = _checked(formula(block, **eqx.combine(traced, static)), block)
        return jnp.where(counts > 0, totals, 0), (counts, ratios if has_aux else {})

    if 0 in matrix.shape:
        value, ratios = no_terms(matrix, reduction), {}
    elif reduction == "none":
        value, (_, ratios) = map_blocks(terms, matrix, traced, most)
        ratios = jax.tree.map(lambda x: x.sum(dtype=value.dtype), ratios)
    else:
        total, (count, ratios) = sum_blocks(terms, matrix, traced, most)
        value = total if reduction == "sum" else mean_of(total, count)
    return (value, {name: mean_of(*pair) for name, pair in ratios.items()}) if has_aux else value


def reduce_positives(
    formula: Callable[..., Terms],
    scores: PairScores,
    reduction: Reduction = "mean",
    *,
    has_aux: bool = False,
    **hyperparameters: Any,
) -> Any:
    """The loss whose terms set each positive against its anchor's row, as triplet losses do.

    It loops over every anchor's first positive, then its second, and so on. So it needs no array of
    `batch³` triplets, and its time grows with the largest class in the batch.

    Args:
        formula: `formula(block, positive, **hyperparameters)` returns, for each row, the sum of the
            terms of that `Positive` and their number. Behind a miner of triplets, `block.negative`
            holds only the negatives that were selected with this positive.
        scores, reduction: As for `reduce_rows`.
        has_aux: Return `(value, {"active": ...})`, with the number of terms as a share of all
            triplets.
        **hyperparameters: Numbers, flags and strings. A traced number arrives as a column.

    >>> def closer(block, positive):
    ...     return (block.negative & (block.scores > positive.score[:, None])).sum(1) * 1.0, 1
    >>> pairs = custom.pair_scores(jnp.array([[1, 0], [0, 1], [1, 1]]), jnp.array([0, 0, 1]))
    >>> float(custom.reduce_positives(closer, pairs))
    1.0
    """
    refuse_traced_closure(formula)

    def of_positive(block: Block, positive: Positive, mined: Any, given: Any) -> Terms:
        if mined is not None:
            block = block._replace(negative=negatives_with(block, positive, mined) > 0)
        return formula(block, positive, **given)

    def terms(block: Block, mined: MinedIndices | None, given: Any) -> TermsAndRatios:
        totals, counts = sum_over_positives(of_positive, block, mined=mined, given=given)
        return totals, counts, {"active": (counts, all_triplets(block, mined).total)}

    options: Any = {"mined": scores.triplets, "given": hyperparameters}
    return reduce_rows(terms, scores, reduction, has_aux=has_aux, **options)


def sum_over_positives(
    formula: Callable[..., Terms], block: Block, **hyperparameters: Any
) -> Terms:
    """The loop of `reduce_positives` on one block, for a formula that goes on to use the sums.

    >>> def mean_positive(block):
    ...     total, count = custom.sum_over_positives(lambda block, p: (p.score, 1), block)
    ...     return custom.mean_of(total, count), count > 0
    >>> pairs = custom.pair_scores(jnp.ones((3, 1)), jnp.array([0, 0, 1]))
    >>> float(custom.reduce_rows(mean_positive, pairs))
    1.0
    """
    traced, static = eqx.partition(hyperparameters, eqx.is_array)

    def terms(block: Block, positive: Positive, traced: Any) -> Terms:
        return _checked(formula(block, positive, **eqx.combine(traced, static)), block)[:2]

    return positives.sum_over_positives(terms, block, traced)


def _checked(result: Any, block: Block) -> TermsAndRatios:
    """A formula's result. Anything else could be unpacked too, and give a wrong loss."""
    rows, parts = len(block.scores), result if isinstance(result, tuple | list) else [result]
    shapes = [jnp.shape(part) for part in parts[:2]]
    if shapes not in ([(rows,), (rows,)], [(rows,), ()]):
        raise ValueError(
            f"The formula must return `(sums, counts)`, each with an entry for all {rows} anchors "
            f"of its block, but returned {' and '.join(f'shape {shape}' for shape in shapes)}."
        )
    counts = jnp.broadcast_to(parts[1], rows).astype(parts[0].dtype)
    return parts[0], counts, parts[2] if len(parts) > 2 else {}


def no_terms(matrix: ScoreMatrix, reduction: Reduction) -> LossValue:
    """The loss of an empty matrix."""
    dtype = working_dtype(*filter(eqx.is_inexact_array, jax.tree.leaves(matrix)))
    return jnp.zeros(matrix.shape[0] if reduction == "none" else (), dtype)


def refuse_traced_closure(formula: Callable[..., Any]) -> None:
    """Refuse a formula that closes over a tracer.

    It would work while one block holds the batch, and fail only at a larger size.
    """
    cells = getattr(formula, "__closure__", None) or ()
    for index, cell in enumerate(cells):
        if is_traced(cell.cell_contents):
            name = formula.__code__.co_freevars[index]
            raise ValueError(
                f"The formula closes over the traced value `{name}`. Make it an argument of the "
                f"formula, and pass it on as `{name}={name}`."
            )
