"""The N-pair loss, which takes one pair from each class."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from calibrax_fn._blocked.blocks import Block, map_blocks
from calibrax_fn._blocked.matrices import batch_pairs
from calibrax_fn._contract.options import non_negative
from calibrax_fn._contract.types import LossValue, Reference, Scalar
from calibrax_fn._geometry.distances import PRODUCT, SIMILARITY, to_points
from calibrax_fn._geometry.reductions import first_true, row_logsumexp, row_pick, softplus
from calibrax_fn._losses.custom.decorator import Terms, no_terms, reduce_rows
from calibrax_fn._losses.custom.pair_scores import Pairs, pair_loss, twin
from calibrax_fn._losses.pairs.ntxent import against_negatives


@pair_loss(references=False, norm_weight=non_negative)
def n_pairs_loss(pairs: Pairs, *, normalize: bool = True, norm_weight: Scalar = 0.0) -> LossValue:
    """Match one anchor of each class to its positive, among the positives of the other classes.

    Terms are the classes with two rows or more, of which the first is the anchor and the second the
    positive: `log(1 + Σ_{c≠a} exp(s_ac − s_aa))`. So it is meant for two rows per class, and is the
    one loss that depends on the order of the rows. The paper's form is `normalize=False`, which
    takes raw inner products, with a `norm_weight` on the mean squared length of the pair.
    Sohn, "Improved Deep Metric Learning with Multi-class N-pair Loss Objective", NeurIPS 2016.

    >>> round(float(cfn.n_pairs_loss(None, jnp.eye(4), jnp.array([0, 0, 1, 1]))), 4)
    0.6931
    """
    if pairs.batch is None:
        return reduce_rows(_each_positive, pairs.matrix, pairs.reduction)
    emb, labels, _, precision, _ = pairs.batch
    if len(emb) < 2:
        return no_terms(pairs.matrix, pairs.reduction)
    partner, found = map_blocks(lambda block, _: first_true(block.positive), pairs.matrix, None)
    anchors = _first_of_each_class(jnp.asarray(labels), found)
    used, positives = anchors < len(emb), partner.at[anchors].get(mode="fill", fill_value=len(emb))
    a, p = (jnp.take(emb, rows, 0, fill_value=0) for rows in (anchors, positives))
    a, p = to_points(SIMILARITY if normalize else PRODUCT, a, p)
    others = Reference(ref_emb=p, ref_labels=anchors, ref_where=used)
    matrix = batch_pairs(a, anchors, used, PRODUCT, precision, others)
    penalty = norm_weight * (jnp.square(a) + jnp.square(p)).sum(1) / 2
    value = reduce_rows(_one_positive, matrix, pairs.reduction, penalty=penalty)
    if pairs.reduction != "none":
        return value
    return jnp.zeros(len(emb), value.dtype).at[anchors].set(value, mode="drop")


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


n_pairs_from_similarity = twin(n_pairs_loss, normalize=True, norm_weight=0.0)
