"""The N-pair loss, which takes one pair from each class."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from calibrax_fn import custom
from calibrax_fn._blocked.blocks import map_blocks
from calibrax_fn._blocked.matrices import batch_pairs
from calibrax_fn._contract.types import Precision, Reference
from calibrax_fn._geometry.distances import PRODUCT, SIMILARITY, to_points
from calibrax_fn._geometry.reductions import first_true, row_pick
from calibrax_fn._losses.custom.reducing import no_terms
from calibrax_fn._losses.pairs.ntxent import against_negatives
from calibrax_fn._miners.mined import Mined
from calibrax_fn.custom import (
    Block,
    Embeddings,
    Key,
    Labels,
    LossValue,
    PairMask,
    Reduction,
    Scalar,
    Similarity,
    Terms,
    Where,
    given_scores,
    pair_scores,
    reduce_rows,
    row_logsumexp,
    softplus,
)


def _each_positive(block: Block) -> Terms:
    return against_negatives(block, block.scores, block.scores)


def _one_positive(block: Block, penalty: Array) -> Terms:
    odds = row_logsumexp(block.scores, block.negative) - row_pick(block.scores, block.anchors)
    used = block.positive.any(1)
    return softplus(odds) + jnp.where(used, penalty[block.anchors], 0), used


def _first_of_each_class(
    labels: Integer[Array, "batch"], found: Bool[Array, "batch"]
) -> Integer[Array, "half"]:
    """The first found row of each class, followed by the batch size in the slots left over."""
    order = jnp.lexsort((~found, labels)).astype(jnp.int32)
    opens = (labels[order] != jnp.roll(labels[order], 1)).at[0].set(True)
    return jnp.sort(jnp.where(opens & found[order], order, len(labels)))[: len(labels) // 2]


@custom.loss(norm_weight=custom.non_negative)
def n_pairs_loss(
    params: None,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    *,
    normalize: bool = True,
    norm_weight: Scalar = 0.0,
    mined: Mined | None = None,
    precision: Precision = "highest",
    where: Where = None,
    reduction: Reduction = "mean",
) -> LossValue:
    """Match one anchor of each class to its positive, among the positives of the other classes.

        log(1 + Σ_n exp(s_an − s_ap))

    The terms are the classes with two examples or more: the first is the anchor `a` and the second
    the positive `p`, and `n` are the other classes' positives. So it is meant for two examples per
    class, depends on their order, and takes no reference set.

    Sohn, "Improved Deep Metric Learning with Multi-class N-pair Loss Objective", NeurIPS 2016.

    Args:
        params: `None`: this loss learns nothing.
        emb, labels: The embeddings, and their classes.
        key: Not used.
        normalize: Whether `s` is the cosine similarity or, as in the paper, the raw inner product.
        norm_weight: The penalty on the mean squared length of each pair.
        mined: A miner's selection. `mined_loss` passes it.
        precision: Of the matrix products.
        where: The examples that count.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each example's share.

    >>> round(float(cfn.n_pairs_loss(None, jnp.eye(4), jnp.array([0, 0, 1, 1]))), 4)
    0.6931
    """
    pairs = pair_scores(emb, labels, where, mined=mined, precision=precision)
    if len(emb) < 2:
        return no_terms(pairs.matrix, reduction)
    partner, found = map_blocks(lambda block, _: first_true(block.positive), pairs.matrix, None)
    anchors = _first_of_each_class(jnp.asarray(labels), found)
    used, positives = anchors < len(emb), partner.at[anchors].get(mode="fill", fill_value=len(emb))
    a, p = (jnp.take(emb, rows, 0, fill_value=0) for rows in (anchors, positives))
    a, p = to_points(SIMILARITY if normalize else PRODUCT, a, p)
    others = Reference(ref_emb=p, ref_labels=anchors, ref_where=used)
    matrix = batch_pairs(a, anchors, used, PRODUCT, precision, others)
    penalty = norm_weight * (jnp.square(a) + jnp.square(p)).sum(1) / 2
    value = reduce_rows(_one_positive, matrix, reduction, penalty=penalty)
    if reduction != "none":
        return value
    return jnp.zeros(len(emb), value.dtype).at[anchors].set(value, mode="drop")


@custom.loss()
def n_pairs_from_similarity(
    params: None,
    similarity: Similarity,
    positive_mask: PairMask,
    valid_mask: PairMask | None = None,
    *,
    reduction: Reduction = "mean",
) -> LossValue:
    """`n_pairs_loss` on similarities that you have computed.

        log(1 + Σ_n exp(s_an − s_ap))

    Every positive entry is a term.

    Args:
        params: `None`: this loss learns nothing.
        similarity: A row of scores for each anchor.
        positive_mask: Its positive pairs. The other valid pairs are negative.
        valid_mask: The pairs that count. By default all do, the diagonal included.
        reduction: `"mean"` or `"sum"` over the terms, or `"none"` for each anchor's share.

    >>> scores, same = jnp.array([[0.6, 0.5, 0.7]]), jnp.array([[True, False, False]])
    >>> round(float(cfn.n_pairs_from_similarity(None, scores, same)), 4)
    1.1019
    """
    return reduce_rows(
        _each_positive, given_scores(similarity, positive_mask, valid_mask), reduction
    )
