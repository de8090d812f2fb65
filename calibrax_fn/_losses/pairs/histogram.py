"""The histogram loss."""

from typing import Literal, Unpack

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calibrax_fn import custom
from calibrax_fn._blocked.blocks import map_blocks
from calibrax_fn._blocked.histograms import split_histograms
from calibrax_fn._losses.custom.reducing import no_terms
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    PairScores,
    Similarity,
    Size,
    Where,
    given_scores,
    mean_of,
    pair_scores,
)


def pair_histograms(block: Block, num_bins: Size) -> tuple[Float[Array, "rows nodes"], ...]:
    """Of the positives and of the negatives, from a similarity of 1 down to −1."""
    valid, side = (
        (block.positive | block.negative).astype(jnp.int32),
        block.negative.astype(jnp.int32),
    )
    positions = (1 - block.scores) * (int(num_bins) / 2)
    return split_histograms(positions, valid, side, int(num_bins) + 1, valid.shape[1])


def _overlap(pairs: PairScores, num_bins: Size, all_pairs: bool) -> LossValue:
    if 0 in pairs.matrix.shape:
        return no_terms(pairs.matrix, "mean")

    def of_rows(block: Block, paired: Bool[Array, "batch"] | None) -> tuple[Array, ...]:
        if paired is not None:
            either = paired[block.anchors][:, None] | paired[None, :]
            block = block._replace(negative=block.negative & either)
        return pair_histograms(block, num_bins)

    paired = None
    if pairs.square and not all_pairs:
        paired = map_blocks(lambda block, _: block.positive.any(1), pairs.matrix, None)
    histograms = map_blocks(of_rows, pairs.matrix, paired)
    positive, negative = (mean_of(h.sum(0), h.sum()) for h in histograms)
    return (positive * jnp.cumsum(negative)).sum()


@custom.loss()
def histogram_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    num_bins: Size = 100,
    all_pairs: bool = False,
    where: Where = None,
    reduction: Literal["mean"] = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """The chance that a random negative pair is at least as similar as a random positive one.

        Σ_r h⁻_r · Σ_{q≤r} h⁺_q

    `h⁺` and `h⁻` are the histograms of the cosine similarities of all positive and all negative
    pairs.

    Ustinova and Lempitsky, "Learning Deep Embeddings with Histogram Loss", NeurIPS 2016.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        num_bins: The histograms have one node more than this, from a similarity of −1 to 1.
        all_pairs: Keep the pairs of two examples that both lack a positive, as the paper does.
        where: The examples that count.
        reduction: Only `"mean"`, since the loss is no sum over examples.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.histogram_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    1.0
    """
    pairs = pair_scores(emb, labels, where, unordered=True, **shared)
    return _overlap(pairs, num_bins, all_pairs)


@custom.loss()
def histogram_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    num_bins: Size = 100,
    reduction: Literal["mean"] = "mean",
) -> LossValue:
    """`histogram_loss` on similarities that you have computed.

        Σ_r h⁻_r · Σ_{q≤r} h⁺_q

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        num_bins: The histograms have one node more than this, from a similarity of −1 to 1.
        reduction: Only `"mean"`, since the loss is no sum over examples.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.histogram_from_similarity(None, scores, same)), 4)
    0.5
    """
    return _overlap(given_scores(similarity, positive_mask, valid_mask), num_bins, all_pairs=True)
