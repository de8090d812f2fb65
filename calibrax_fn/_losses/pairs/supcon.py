"""The supervised contrastive loss."""

from typing import Unpack

import jax
import jax.numpy as jnp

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
    mean_of,
    pair_scores,
    reduce_rows,
    row_count,
    row_sum,
)


def softmax_over_pairs(block: Block, temperature: Scalar) -> Terms:
    """For each anchor, the mean cross-entropy of its positives among all its pairs."""
    valid = block.positive | block.negative
    # With the best score at 0, a low temperature cannot cancel a small loss away.
    best = jnp.where(valid, jax.lax.stop_gradient(block.scores), -jnp.inf).max(1, keepdims=True)
    logits = jnp.where(valid, block.scores - best, 0) * (1 / temperature)
    count = row_count(block, block.positive)
    total = jnp.where(count > 0, jnp.exp(jnp.where(valid, logits, -jnp.inf)).sum(1), 1)
    return jnp.log(total) - mean_of(row_sum(logits, block.positive), count), count > 0


@custom.loss()
def supcon_loss(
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
    """Pick out each anchor's positives with a softmax over its cosine similarities `s`.

        mean_p −log(exp(s_ap / t) / Σ_{k≠a} exp(s_ak / t))

    The terms are the anchors that have a positive. This is `ntxent_loss` at the temperature that is
    usual with labels.

    Khosla et al., "Supervised Contrastive Learning", NeurIPS 2020.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        temperature: `t`. Lower values put more weight on the hardest pairs.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.
        **shared: A miner's selection, a reference set and `precision`; see `custom.PairOptions`.

    >>> round(float(cfn.supcon_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.6931
    """
    pairs = pair_scores(emb, labels, where, **shared)
    return reduce_rows(softmax_over_pairs, pairs, reduction, temperature=temperature)


@custom.loss()
def supcon_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    temperature: Scalar = 0.1,
    reduction: Reduction = "mean",
) -> LossValue:
    """`supcon_loss` on similarities that you have computed.

        mean_p −log(exp(s_ap / t) / Σ_{k≠a} exp(s_ak / t))

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        temperature: `t`. Lower values put more weight on the hardest pairs.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.supcon_from_similarity(None, scores, same)), 4)
    1.4076
    """
    pairs = given_scores(similarity, positive_mask, valid_mask)
    return reduce_rows(softmax_over_pairs, pairs, reduction, temperature=temperature)
