"""From a formula over classes to a public loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Real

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
from calibrax_fn._geometry.reductions import lookup
from calibrax_fn._losses.custom.decorator import joined, loss_function
from calibrax_fn._miners.mined import Mined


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
