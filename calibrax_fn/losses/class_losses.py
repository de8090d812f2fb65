"""From a formula over classes to a public loss, and the cross-entropy that most of them share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Real

from calibrax_fn._contract.options import Check, fraction, non_negative, optional, unless_zero
from calibrax_fn._contract.types import (
    AnyArray,
    Embeddings,
    Key,
    Labels,
    Loss,
    LossValue,
    Precision,
    Scalar,
    Where,
)
from calibrax_fn.geometry.distances import SIMILARITY
from calibrax_fn.geometry.reductions import lookup, row_logsumexp, row_sum, softplus
from calibrax_fn.losses.classes import ClassBlock, against_classes
from calibrax_fn.losses.entry import Terms, joined, loss_function, reduce_rows
from calibrax_fn.miners.mined import Mined


class Labelled(NamedTuple):
    """What a loss over classes is asked to reduce."""

    emb: Embeddings
    labels: Labels
    where: Where
    reduction: str
    precision: Precision
    label_smoothing: Scalar | None
    class_weights: Any


def class_loss(
    distance: str | None = "cosine", *, is_cross_entropy: bool = True, **checks: Check
) -> Callable[[Callable[..., Any]], Loss]:
    """Make a loss of `formula(batch, params, *, hyperparameters)`.

    Args:
        distance: What a miner should measure with, if the formula has no option of that name.
        is_cross_entropy: Whether it takes `label_smoothing` and `class_weights`.
        **checks: Of the hyperparameters that the usual checks do not cover.
    """
    checks |= {"label_smoothing": unless_zero(fraction), "class_weights": optional(non_negative)}

    def decorate(formula: Callable[..., Any]) -> Loss:
        def loss(
            params: Any,
            emb: Embeddings,
            labels: Labels,
            key: Key | None = None,
            *,
            where: Where = None,
            reduction: str = "mean",
            label_smoothing: Scalar = 0.0,
            class_weights: Real[AnyArray, "classes"] | None = None,
            sample_rate: Scalar = 1.0,
            mined: Mined | None = None,
            precision: Precision = "highest",
            **options: Any,
        ) -> LossValue:
            smoothing = label_smoothing if is_cross_entropy else None
            batch = Labelled(emb, labels, where, reduction, precision, smoothing, class_weights)
            return formula(batch, params, **options)

        hidden = () if is_cross_entropy else ("label_smoothing", "class_weights")
        public = loss_function(distance=distance, pairwise=False, **checks)
        return public(joined(loss, formula, hidden))

    return decorate


def of_own_class(values: Any, batch: Labelled) -> Any:
    """An option for each row, if it was given for each class."""
    return lookup(values, batch.labels) if getattr(values, "ndim", 0) else values


def cross_entropy(
    batch: Labelled,
    params: Any,
    scale: Any = 1.0,
    target: Callable[..., Array] = lambda own: own,
    *,
    measure: str = SIMILARITY,
    softness: Scalar | None = None,
    include_own: bool = True,
    offset: Any = 0.0,
    **options: Any,
) -> LossValue:
    """Cross-entropy over `scale · score`, with `target(score, **options)` for the row's own class.

    `scale` and the options are scalars or have one entry per row. `measure` and `softness` are as
    in `against_classes`. Without `include_own` the own class is not in the softmax's sum. `offset`
    is added to each term.
    """
    emb, labels, where, reduction, precision, smoothing, class_weights = batch
    matrix = against_classes(params, emb, labels, where, measure, precision, softness)
    weight = 1.0 if class_weights is None else of_own_class(class_weights, batch)

    def terms(block: ClassBlock, given: tuple[Any, ...]) -> Terms:
        scale, weight, smoothing, offset, options = jax.tree.map(
            lambda x: x[block.anchors] if jnp.ndim(x) else x, given
        )
        logits = jnp.reshape(scale, (-1, 1)) * block.scores
        own = scale * target(block.own, **options)
        # `log(1 + Σ_others / own)`: the margin touches one score per row, and a small loss keeps
        # its digits. A masked row has no others, so it gives 0.
        odds = row_logsumexp(logits, block.others) - own
        value = softplus(odds) if include_own else jnp.where(odds == -jnp.inf, 0, odds)
        if smoothing is not None:
            value += smoothing * row_sum(own[:, None] - logits, block.others) / logits.shape[1]
        return weight * value + jnp.where(block.kept, offset, 0), block.kept

    return reduce_rows(terms, matrix, reduction, given=(scale, weight, smoothing, offset, options))
