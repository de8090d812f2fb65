"""NT-Xent, also known as InfoNCE."""

from typing import Unpack

from jaxtyping import Array, Float

from calibrax_fn import custom
from calibrax_fn._losses.pairs.supcon import softmax_over_pairs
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
    softplus,
)


def against_negatives(
    block: Block,
    as_positive: Float[Array, "rows columns"],
    as_negative: Float[Array, "rows columns"],
) -> Terms:
    """A term for each positive pair: the cross-entropy of its logit among the row's negatives'."""
    negatives = row_logsumexp(as_negative, block.negative)
    terms = softplus(negatives[:, None] - as_positive)
    return row_sum(terms, block.positive), row_count(block, block.positive)


def _terms(block: Block, temperature: Scalar, negatives_only: bool) -> Terms:
    if not negatives_only:
        return softmax_over_pairs(block, temperature)
    logits = block.scores * (1 / temperature)
    return against_negatives(block, logits, logits)


@custom.loss()
def ntxent_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    temperature: Scalar = 0.5,
    negatives_only: bool = False,
    where: Where = None,
    reduction: Reduction = "mean",
    **shared: Unpack[PairOptions],
) -> LossValue:
    """Normalised temperature-scaled cross-entropy over cosine similarities `s`.

        mean_p −log(exp(s_ap / t) / Σ_{k≠a} exp(s_ak / t))

    The terms are the anchors that have a positive.

    Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", ICML 2020.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        temperature: `t`. Lower values put more weight on the hardest pairs.
        negatives_only: Leave the other positives out of the denominator. The terms are then the
            positive pairs.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> emb, labels = jnp.array([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), jnp.array([0, 0, 1])
    >>> round(float(cfn.ntxent_loss(None, emb, labels)), 4)
    0.1269
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(
        _terms, pairs, reduction, temperature=temperature, negatives_only=negatives_only
    )


@custom.loss()
def ntxent_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    temperature: Scalar = 0.5,
    negatives_only: bool = False,
    reduction: Reduction = "mean",
) -> LossValue:
    """`ntxent_loss` on similarities that you have computed.

        mean_p −log(exp(s_ap / t) / Σ_{k≠a} exp(s_ak / t))

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        temperature: `t`. Lower values put more weight on the hardest pairs.
        negatives_only: Leave the other positives out of the denominator. The terms are then the
            positive pairs.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.ntxent_from_similarity(None, scores, same)), 4)
    1.1119
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(
        _terms, pairs, reduction, temperature=temperature, negatives_only=negatives_only
    )
