"""From a formula over pairs to a public loss, and to its twin on a similarity matrix."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

from jaxtyping import Array

from calibrax_fn._blocked.blocks import ScoreMatrix
from calibrax_fn._blocked.matrices import batch_pairs, given_scores
from calibrax_fn._contract.options import Check
from calibrax_fn._contract.types import (
    REFERENCE_KEYWORDS,
    Embeddings,
    Key,
    Labels,
    Loss,
    PairMask,
    Precision,
    Reference,
    Similarity,
    Twin,
    Where,
)
from calibrax_fn._geometry.distances import SIMILARITY
from calibrax_fn._losses.custom.decorator import joined, loss_function, reduce_rows
from calibrax_fn._miners.mined import Mined, MinedIndices, only_mined


class Batch(NamedTuple):
    """The rows that a matrix of pairs was made from."""

    emb: Embeddings
    labels: Labels
    where: Where
    precision: Precision
    reference: Reference


class Pairs(NamedTuple):
    """What a loss is asked to reduce."""

    matrix: ScoreMatrix  # Only the pairs that a miner has selected are valid.
    reduction: str
    mined: Mined | None = None
    batch: Batch | None = None  # A twin has none.
    within: bool = False  # Whether the rows are also the columns.

    @property
    def triplets(self) -> MinedIndices | None:
        """The selected triplets, unless they are all that the valid pairs can form."""
        return self.mined if isinstance(self.mined, MinedIndices) else None


def by_rows(formula: Callable[..., Any]) -> Callable[..., Any]:
    """A formula of `Pairs`, from one that gives the `Terms` of each row of a `Block`."""

    @functools.wraps(formula)
    def reduced(pairs: Pairs, **options: Any) -> Array:
        return reduce_rows(formula, pairs.matrix, pairs.reduction, **options)

    return reduced


def pair_loss(
    measure: str = SIMILARITY,
    *,
    any_distance: bool = False,
    unordered: bool = False,
    references: bool = True,
    **checks: Check,
) -> Callable[[Callable[..., Any]], Loss]:
    """Make a loss of `formula(pairs, params, *, hyperparameters)`. `params` may be left out.

    Args:
        measure: What the scores are: cosine similarities, or a distance.
        any_distance: Whether that is only the default of an option `distance`.
        unordered: Whether a miner that selects `(a, b)` selects `(b, a)` too.
        references: Whether it takes a reference set.
        **checks: Of the hyperparameters that the usual checks do not cover.
    """

    def decorate(formula: Callable[..., Any]) -> Loss:
        def loss(
            params: None,
            emb: Embeddings,
            labels: Labels,
            key: Key | None = None,
            *,
            where: Where = None,
            reduction: str = "mean",
            distance: str = measure,
            mined: Mined | None = None,
            precision: Precision = "highest",
            **options: Unpack[Reference],
        ) -> Any:
            others: Any = {k: options.pop(k, None) for k in REFERENCE_KEYWORDS}
            within = others["ref_emb"] is None
            matrix = batch_pairs(emb, labels, where, distance, precision, others)
            matrix = only_mined(matrix, mined, unordered=unordered and within)
            batch = Batch(emb, labels, where, precision, others)
            return _call(formula, Pairs(matrix, reduction, mined, batch, within), params, options)

        hidden = (() if any_distance else ("distance",)) + (
            () if references else REFERENCE_KEYWORDS
        )
        for_miners = "cosine" if measure == SIMILARITY else measure
        public = loss_function(distance=for_miners, pairwise=True, **checks)(
            joined(loss, formula, hidden)
        )
        vars(public)["definition"] = formula, measure, checks
        return public

    return decorate


def twin(loss: Any, as_distance: Callable[[Any], Any] = lambda s: 1 - s, **fixed: Any) -> Twin:
    """The same formula on a matrix that the caller has computed.

    Args:
        loss: Made by `pair_loss`.
        as_distance: For a loss on distances, how they follow from the scores.
        **fixed: Hyperparameters that mean nothing without a batch, with the values to use.
    """
    formula, measure, checks = loss.definition

    def on_scores(
        params: None,
        similarity: Similarity,
        positive_mask: PairMask,
        valid_mask: PairMask | None = None,
        *,
        reduction: str = "mean",
        **options: Any,
    ) -> Any:
        scores = similarity if measure == SIMILARITY else as_distance(similarity)
        pairs = Pairs(given_scores(scores, positive_mask, valid_mask), reduction)
        return _call(formula, pairs, params, options | fixed)

    function = joined(on_scores, formula, fixed)
    function.__name__ = function.__qualname__ = loss.__name__.replace("_loss", "_from_similarity")
    function.__doc__ = (
        f"`{loss.__name__}` with the rows of `similarity` as anchors. The diagonal is kept."
        + ("" if measure == SIMILARITY else "\n\nThe distances are `1 − similarity`.")
    )
    return loss_function(**checks)(function)


def _call(formula: Callable[..., Any], pairs: Pairs, params: Any, options: Any) -> Any:
    learns = "params" in inspect.signature(formula).parameters
    return formula(pairs, **options, **({"params": params} if learns else {}))
