"""Losses on the histograms of the positive and the negative similarities."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calibrax_fn._blocked.blocks import Block, map_blocks, row_count
from calibrax_fn._blocked.histograms import split_histograms
from calibrax_fn._contract.options import one_of
from calibrax_fn._contract.types import LossValue, Size
from calibrax_fn._geometry.reductions import mean_of
from calibrax_fn._losses.custom.decorator import Terms, no_terms
from calibrax_fn._losses.custom.pair_scores import Pairs, by_rows, pair_loss, twin


def _histograms(block: Block, num_bins: Size) -> tuple[Float[Array, "rows nodes"], ...]:
    """Of the positives and of the negatives, from a similarity of 1 down to −1."""
    valid, side = (
        (block.positive | block.negative).astype(jnp.int32),
        block.negative.astype(jnp.int32),
    )
    positions = (1 - block.scores) * (int(num_bins) / 2)
    return split_histograms(positions, valid, side, int(num_bins) + 1, valid.shape[1])


@pair_loss(unordered=True, reduction=one_of("mean"))
def histogram_loss(pairs: Pairs, *, num_bins: Size = 100, all_pairs: bool = False) -> LossValue:
    """The chance that a random negative pair is at least as similar as a random positive one.

    `Σ_r h⁻_r · Σ_{q≤r} h⁺_q`, where the two histograms of cosines have `num_bins + 1` nodes from −1
    to 1. Within a batch, a pair of two rows that both lack a positive is left out, unless
    `all_pairs=True`, as in the paper. `reduction` must be `"mean"`.
    Ustinova and Lempitsky, "Learning Deep Embeddings with Histogram Loss", NeurIPS 2016.

    >>> round(float(cfn.histogram_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    1.0
    """
    if 0 in pairs.matrix.shape:
        return no_terms(pairs.matrix, "mean")

    def of_rows(block: Block, paired: Bool[Array, "batch"] | None) -> tuple[Array, ...]:
        if paired is not None:
            either = paired[block.anchors][:, None] | paired[None, :]
            block = block._replace(negative=block.negative & either)
        return _histograms(block, num_bins)

    paired = None
    if pairs.within and not all_pairs:
        paired = map_blocks(lambda block, _: block.positive.any(1), pairs.matrix, None)
    positive, negative = (
        mean_of(h.sum(0), h.sum()) for h in map_blocks(of_rows, pairs.matrix, paired)
    )
    return (positive * jnp.cumsum(negative)).sum()


@pair_loss()
@by_rows
def fast_ap_loss(block: Block, *, num_bins: Size = 10) -> Terms:
    """One minus each query's average precision, with its ranking cut into bins.

    Terms are the queries that have a positive: `1 − Σ_r h⁺_r·H⁺_r / H_r / Σ_r h⁺_r`. The histograms
    `h` have `num_bins + 1` nodes from a cosine of 1 to one of −1, and `H` are their running sums.
    Cakir et al., "Deep Metric Learning to Rank", CVPR 2019.

    >>> round(float(cfn.fast_ap_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.5
    """
    positive, negative = _histograms(block, num_bins)
    wrong, ranked = jnp.cumsum(negative, 1), jnp.cumsum(positive + negative, 1)
    count = row_count(block, block.positive)
    return mean_of((positive * wrong / jnp.where(ranked > 0, ranked, 1)).sum(1), count), count > 0


histogram_from_similarity = twin(histogram_loss, all_pairs=True)
fast_ap_from_similarity = twin(fast_ap_loss)
