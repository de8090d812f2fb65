"""gSAP: smoothed average precision over all pairs of a batch."""

from typing import Literal, Unpack

import jax.numpy as jnp

from calibrax_fn import custom
from calibrax_fn._losses._kernels.global_ranks import global_ap_loss
from calibrax_fn._losses._kernels.negative_drop import exact_rate
from calibrax_fn.custom import (
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    Scalar,
    Similarity,
    Size,
    Where,
    given_scores,
    pair_scores,
)


@custom.loss(negative_drop_rate=exact_rate)
def gsap_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    temperature: Scalar = 0.001,
    negative_drop_rate: Scalar = 0.9,
    chunk_size: Size = 64,
    where: Where = None,
    reduction: Literal["mean"] = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """One minus the smoothed average precision of all pairs in one list.

        1 − mean_i(R⁺_i / R_i),  where R⁺_i = Σ_{j positive} σ((s_j − s_i) / t)

    This is `smooth_ap_loss` with one ranking of all valid directed pairs, those of anchors without
    positives included, so it trains one threshold to fit every query. It has no second derivative.

    Psomas et al., arXiv:2610.09863.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        temperature: `t`, the width of the sigmoid `σ` that stands in for a comparison.
        negative_drop_rate: Of `n` negatives, the `floor(rate · n)` lowest are dropped. Scores tied
            at the cut share what is left of the quota.
        chunk_size: How many anchors are worked on at once. It changes only the rounding.
        where: The examples that count.
        reduction: Only `"mean"`, since the loss is no sum over examples.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.eye(3), jnp.array([0, 0, 1])
    >>> round(float(cfn.gsap_loss(None, emb, labels, negative_drop_rate=0.5)), 4)
    0.5
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return global_ap_loss(
        pairs.matrix, jnp.asarray(temperature), negative_drop_rate, int(chunk_size)
    )


@custom.loss(negative_drop_rate=exact_rate)
def gsap_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    temperature: Scalar = 0.001,
    negative_drop_rate: Scalar = 0.9,
    chunk_size: Size = 64,
    reduction: Literal["mean"] = "mean",
) -> LossValue:
    """`gsap_loss` on similarities that you have computed.

        1 − mean_i(R⁺_i / R_i),  where R⁺_i = Σ_{j positive} σ((s_j − s_i) / t)

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        temperature: `t`, the width of the sigmoid `σ` that stands in for a comparison.
        negative_drop_rate: Of `n` negatives, the `floor(rate · n)` lowest are dropped. Scores tied
            at the cut share what is left of the quota.
        chunk_size: How many anchors are worked on at once. It changes only the rounding.
        reduction: Only `"mean"`, since the loss is no sum over examples.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.gsap_from_similarity(None, scores, same)), 4)
    0.6667
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return global_ap_loss(
        pairs.matrix, jnp.asarray(temperature), negative_drop_rate, int(chunk_size)
    )
