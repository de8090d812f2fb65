"""The decoupled contrastive loss."""

from typing import Unpack

from calibrax_fn import custom
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    PairOptions,
    Reduction,
    Scalar,
    Similarity,
    Terms,
    Where,
    given_scores,
    pair_scores,
    reduce_rows,
    row_count,
    row_logsumexp,
    row_sum,
)


def _terms(block: Block, temperature: Scalar) -> Terms:
    logits = block.scores * (1 / temperature)
    counted = block.positive & block.negative.any(1, keepdims=True)
    negatives = row_logsumexp(logits, block.negative)
    return row_sum(negatives[:, None] - logits, counted), row_count(block, counted)


@custom.loss()
def decoupled_contrastive_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    temperature: Scalar = 0.1,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """NT-Xent with the positive left out of its denominator, which helps small batches.

        −s_ap / t + log Σ_n exp(s_an / t)

    The terms are the positive pairs whose anchor has a negative, and can be below zero. `s` is the
    cosine similarity. Inside `two_view_loss` it is the paper's DCL.

    Yeh et al., "Decoupled Contrastive Learning", ECCV 2022.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        temperature: `t`. Lower values put more weight on the hardest pairs.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.array([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), jnp.array([0, 0, 1])
    >>> float(cfn.decoupled_contrastive_loss(None, emb, labels))
    -10.0
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(_terms, pairs, reduction, temperature=temperature)


@custom.loss()
def decoupled_contrastive_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    temperature: Scalar = 0.1,
    reduction: Reduction = "mean",
) -> LossValue:
    """`decoupled_contrastive_loss` on similarities that you have computed.

        −s_ap / t + log Σ_n exp(s_an / t)

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        temperature: `t`. Lower values put more weight on the hardest pairs.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.decoupled_contrastive_from_similarity(None, scores, same)), 4)
    1.1269
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(_terms, pairs, reduction, temperature=temperature)
