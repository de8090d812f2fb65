"""From a rule for a block of anchors to a miner's result."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from calibrax_fn._blocked.blocks import Block, ScoreMatrix, map_blocks
from calibrax_fn._blocked.positives import Positive, fold_positives
from calibrax_fn._contract.facts import note_facts
from calibrax_fn._contract.types import Reference, Size
from calibrax_fn._geometry.reductions import first_true
from calibrax_fn._miners.mined import MinedIndices, MinedPairs

# A column for each row of a block, and whether there was one to choose.
Choice = tuple[Integer[Array, "rows"], Bool[Array, "rows"]]


def lowest(values: Float[Array, "rows columns"], where: Bool[Array, "rows columns"]) -> Choice:
    """The first column that holds each row's lowest chosen value."""
    least = jnp.where(where & ~jnp.isnan(values), values, jnp.inf).min(1, keepdims=True)
    return first_true(where & (values == least))


def per_anchor(
    choose: Callable[[Block], tuple[Choice, Choice]], matrix: ScoreMatrix
) -> MinedIndices:
    """One slot for each row, with the positive and the negative chosen for it."""
    if 0 in matrix.shape:
        return _nothing()

    def mine(block: Block, _: None) -> tuple[Array, ...]:
        (positives, has_positive), (negatives, has_negative) = choose(block)
        return block.anchors, positives, negatives, has_positive & has_negative

    anchors, positives, negatives, mask = map_blocks(mine, matrix, None)
    return MinedIndices(anchors, positives, negatives, mask, jnp.array(False))


def per_pair(
    chooser: Callable[[Block, Any], Callable[[Positive], Choice]],
    matrix: ScoreMatrix,
    max_positives: Size | None,
    reference: Reference,
    options: Any = None,
) -> MinedIndices:
    """Slot `k · batch + a` holds anchor `a`, its `k`-th positive and the negative chosen for it."""
    batch, width = matrix.shape
    if 0 in matrix.shape:
        return _nothing()
    most = max(width - (reference.get("ref_emb") is None), 1)
    room = most if max_positives is None else int(max_positives)

    def mine(block: Block, options: Any) -> tuple[Array, ...]:
        choose = chooser(block, options)

        def step(slots: tuple[Array, ...], positive: Positive) -> tuple[Array, ...]:
            negative, found = choose(positive)
            new = positive.column, negative, positive.found & found
            at = positive.ordinal
            return tuple(x.at[at].set(y, mode="drop") for x, y in zip(slots, new, strict=True))

        indices = jnp.zeros((room, len(block.anchors)), jnp.int32)
        slots = fold_positives(step, (indices, indices, indices > 0), block)
        # With one block, this transpose and the one below cancel.
        return *(x.T for x in slots), block.positive.sum(1) > room

    *slots, overflow = map_blocks(mine, matrix, options)
    positives, negatives, mask = (x.T.ravel() for x in slots)
    anchors = jnp.tile(jnp.arange(batch, dtype=jnp.int32), room)
    note_facts(max_positives=room if room < most else None)
    return MinedIndices(anchors, positives, negatives, mask, overflow.any())


def masks_of(
    choose: Callable[[Block, Any], tuple[Array, Array]], matrix: ScoreMatrix, options: Any = None
) -> MinedPairs:
    """The positive and the negative pairs that `choose(block, options)` keeps."""
    if 0 in matrix.shape:
        return MinedPairs(jnp.zeros(matrix.shape, bool), jnp.zeros(matrix.shape, bool))
    return MinedPairs(*map_blocks(choose, matrix, options))


def _nothing() -> MinedIndices:
    none = jnp.zeros(0, jnp.int32)
    return MinedIndices(none, none, none, jnp.zeros(0, bool), jnp.array(False))
