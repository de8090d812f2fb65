"""The matrix of scores between pairs that a pair loss reduces. It is computed block by block."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp

from calibrax_fn._blocked.blocks import ScoreMatrix
from calibrax_fn._blocked.matrices import batch_pairs, given_matrix
from calibrax_fn._contract.facts import note_facts
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import (
    Distance,
    Embeddings,
    Labels,
    PairMask,
    Precision,
    Reference,
    Similarity,
    Where,
)
from calibrax_fn._geometry.distances import SIMILARITY
from calibrax_fn._miners.mined import Mined, MinedIndices, only_mined


class PairOptions(Reference, total=False):
    """The keywords that all pair losses share, beside those of a reference set.

    Attributes:
        mined: A miner's selection. `mined_loss` passes it.
        precision: `"highest"`, the default, asks for full float32 products.
    """

    mined: Mined | None
    precision: Precision


class PairScores(NamedTuple):
    """A matrix of scores with a row for each anchor, which has not been computed yet.

    Attributes:
        matrix: How to compute a block of it. Only the pairs that a miner selected are valid.
        mined: The miner's selection, if there is one.
        square: Whether the rows are also the columns: a batch against itself.
    """

    matrix: ScoreMatrix
    mined: Mined | None = None
    square: bool = False

    @property
    def triplets(self) -> MinedIndices | None:
        """The selected triplets, unless they are all that the valid pairs can form."""
        return self.mined if isinstance(self.mined, MinedIndices) else None


@typechecked
def pair_scores(
    emb: Embeddings,
    labels: Labels,
    where: Where = None,
    *,
    distance: Distance | None = None,
    unordered: bool = False,
    **shared: Unpack[PairOptions],
) -> PairScores:
    """The scores of a batch against itself, or against the reference set in `shared`.

    Args:
        emb, labels, where: The loss's own arguments.
        distance: The scores are this distance or, by default, cosine similarities. A miner in
            front of the loss measures the same way.
        unordered: Whether a miner that selects `(a, b)` selects `(b, a)` too.
        **shared: The loss's shared keywords.

    >>> custom.pair_scores(jnp.eye(3), jnp.array([0, 0, 1]), distance="l2").matrix.shape
    (3, 3)
    """
    mined, square = shared.get("mined"), shared.get("ref_emb") is None
    precision = shared.get("precision", "highest")
    matrix = batch_pairs(emb, labels, where, distance or SIMILARITY, precision, shared)
    sides = matrix.shape[:1] if square else matrix.shape
    note_facts(distance=distance or "cosine", mined=mined is not None, sides=list(map(int, sides)))
    return PairScores(only_mined(matrix, mined, unordered=unordered and square), mined, square)


@typechecked
def given_scores(
    scores: Similarity, positive_mask: PairMask, valid_mask: PairMask | None = None
) -> PairScores:
    """Scores that you have computed yourself. A valid pair that is not positive is negative.

    >>> custom.given_scores(jnp.ones((2, 3)), jnp.eye(2, 3, dtype=bool)).matrix.shape
    (2, 3)
    """
    return PairScores(given_matrix(jnp.asarray(scores), positive_mask, valid_mask))
