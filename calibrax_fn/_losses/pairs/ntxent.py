"""A softmax that picks an anchor's positives out of its pairs."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked.blocks import Block, row_count
from calibrax_fn._contract.options import angle
from calibrax_fn._contract.types import Scalar
from calibrax_fn._geometry.distances import cos_of_sum
from calibrax_fn._geometry.reductions import (
    mean_of,
    row_logsumexp,
    row_sum,
    softplus,
    split_logsumexp,
)
from calibrax_fn._losses.custom.decorator import Terms
from calibrax_fn._losses.custom.pair_scores import by_rows, pair_loss, twin


def _against_all(block: Block, temperature: Scalar) -> Terms:
    valid = block.positive | block.negative
    # With the best score at 0, a low temperature cannot cancel a small loss away.
    best = jnp.where(valid, jax.lax.stop_gradient(block.scores), -jnp.inf).max(1, keepdims=True)
    logits = jnp.where(valid, block.scores - best, 0) * (1 / temperature)
    count = row_count(block, block.positive)
    total = jnp.where(count > 0, jnp.exp(jnp.where(valid, logits, -jnp.inf)).sum(1), 1)
    return jnp.log(total) - mean_of(row_sum(logits, block.positive), count), count > 0


def against_negatives(
    block: Block,
    as_positive: Float[Array, "rows columns"],
    as_negative: Float[Array, "rows columns"],
) -> Terms:
    """A term for each positive pair: the cross-entropy of its logit among the row's negatives'."""
    negatives = row_logsumexp(as_negative, block.negative)
    terms = softplus(negatives[:, None] - as_positive)
    return row_sum(terms, block.positive), row_count(block, block.positive)


@pair_loss()
@by_rows
def ntxent_loss(block: Block, *, temperature: Scalar = 0.5, negatives_only: bool = False) -> Terms:
    """Pick an anchor's positives out of the batch with a softmax over cosine similarities.

    Terms are the anchors that have a positive: the mean over its positives `p` of
    `−log(exp(s_ap/t) / Σ_{k≠a} exp(s_ak/t))`. With `negatives_only=True` the denominator is that
    one positive plus the negatives, and the terms are the positive pairs.
    Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", ICML 2020.

    >>> emb, labels = jnp.array([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), jnp.array([0, 0, 1])
    >>> round(float(cfn.ntxent_loss(None, emb, labels)), 4)
    0.1269
    """
    if not negatives_only:
        return _against_all(block, temperature)
    logits = block.scores * (1 / temperature)
    return against_negatives(block, logits, logits)


@pair_loss()
@by_rows
def supcon_loss(block: Block, *, temperature: Scalar = 0.1) -> Terms:
    """The default form of `ntxent_loss`, at the temperature that is usual with labels.

    Khosla et al., "Supervised Contrastive Learning", NeurIPS 2020.

    >>> round(float(cfn.supcon_loss(None, jnp.eye(3), jnp.array([0, 0, 1]))), 4)
    0.6931
    """
    return _against_all(block, temperature)


@pair_loss(margin=angle)
@by_rows
def tuplet_margin_loss(
    block: Block, *, margin: Scalar = math.radians(5.73), scale: Scalar = 64.0
) -> Terms:
    """A softmax against the negatives, with slack so that the hardest of them do not dominate.

    Terms are the positive pairs: `log(1 + Σ_n exp(scale·(s_an − cos(θ_ap − margin))))`. `margin` is
    in radians. Yu and Tao, "Deep Metric Learning with Tuplet Margin Loss", ICCV 2019.

    >>> round(float(cfn.tuplet_margin_loss(None, jnp.eye(3), jnp.array([0, 0, 1]), margin=0)), 4)
    0.6931
    """
    return against_negatives(block, cos_of_sum(block.scores, -margin) * scale, block.scores * scale)


@pair_loss("l2_squared", any_distance=True)
@by_rows
def nca_loss(block: Block, *, scale: Scalar = 1.0, log: bool = True) -> Terms:
    """Make it likely that a neighbour, drawn by a softmax over `−scale·d`, is of the same class.

    Terms are the anchors that have a positive: `−log p`, or `1 − p` with `log=False`, where
    `p = Σ_p exp(−scale·d_ap) / Σ_{k≠a} exp(−scale·d_ak)`. The paper's first objective is
    `log=False, distance="euclidean_squared"`. Goldberger et al., "Neighbourhood Components
    Analysis", NeurIPS 2004.

    >>> round(float(cfn.nca_loss(None, jnp.eye(3), jnp.array([0, 0, 1]), log=False)), 4)
    0.5
    """
    same, other = split_logsumexp(block.scores * -scale, block.positive, block.negative)
    counted = same != -jnp.inf
    odds = jnp.where(counted, other - jnp.where(counted, same, 0), -jnp.inf)
    return softplus(odds) if log else jax.nn.sigmoid(odds), counted


ntxent_from_similarity = twin(ntxent_loss)
supcon_from_similarity = twin(supcon_loss)
tuplet_margin_from_similarity = twin(tuplet_margin_loss)
nca_from_similarity = twin(nca_loss)
