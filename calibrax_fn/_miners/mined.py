"""What a miner returns, and reading it back for a block of anchors."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer, PyTree

from calibrax_fn._blocked.blocks import Block, ScoreMatrix
from calibrax_fn._blocked.positives import Positive
from calibrax_fn._contract.placement import varying_like

Carry = TypeVar("Carry")

_SLOTS_PER_TRIP = 4096


class MinedIndices(eqx.Module):
    """Triplets of row indices, in a fixed number of slots.

    Attributes:
        anchors, positives, negatives: One triplet per slot. Unused slots hold in-range indices.
        mask: Which slots are used.
        overflow: Whether the batch needed more slots than there are. A loss then gives NaN.
    """

    anchors: Integer[Array, "*slots"]
    positives: Integer[Array, "*slots"]
    negatives: Integer[Array, "*slots"]
    mask: Bool[Array, "*slots"]
    overflow: Bool[Array, ""]


class MinedPairs(eqx.Module):
    """The selected pairs, as matrices with a row for each anchor.

    Attributes:
        positive, negative: The pairs of the same class, and those of different ones.
    """

    positive: Bool[Array, "anchors others"]
    negative: Bool[Array, "anchors others"]


Mined: TypeAlias = MinedIndices | MinedPairs


def _fold_slots(step: Callable[..., Carry], start: Carry, mined: MinedIndices) -> Carry:
    """Pass a carry through `step(carry, anchors, positives, negatives, mask)`, a run at a time.

    The loop ends at the last used slot. The built-in miners fill theirs from the front, so the
    room that they leave for every pair costs nothing here.
    """
    count = mined.mask.size
    if count == 0:
        return start
    size = min(count, _SLOTS_PER_TRIP)
    fields = [x.astype(jnp.int32) for x in (mined.anchors, mined.positives, mined.negatives)]
    runs = [jnp.pad(x.ravel(), (0, -count % size)).reshape(-1, size) for x in (*fields, mined.mask)]
    trips = jnp.where(runs[-1].any(1), jnp.arange(len(runs[-1])) + 1, 0).max()

    def trip(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        run, carry = state
        return run + 1, step(carry, *(x[run] for x in runs))

    state = varying_like((jnp.zeros_like(trips), start), mined)
    return jax.lax.while_loop(lambda state: state[0] < trips, trip, state)[1]


def _rows_in(block: Block, anchors: Array, mask: Array) -> Integer[Array, "slots"]:
    """The block's row for each anchor, or one past the end, where a scatter drops it."""
    rows, height = anchors - block.anchors[0], len(block.anchors)
    return jnp.where(mask & (rows >= 0) & (rows < height), rows, height)


def _chosen_pairs(mined: MinedPairs, shape: tuple[int, int]) -> Bool[Array, "anchors others"]:
    if not mined.positive.shape == mined.negative.shape == shape:
        raise ValueError(
            f"`mined` has matrices of shapes {mined.positive.shape} and {mined.negative.shape}, "
            f"but the pairs are {shape}."
        )
    return jnp.logical_or(mined.positive, mined.negative)


def named_rows(mined: Mined, batch: int) -> Bool[Array, "batch"]:
    """The rows that any triplet or pair names."""
    if isinstance(mined, MinedPairs):
        chosen = _chosen_pairs(mined, (batch, batch))
        return chosen.any(0) | chosen.any(1)

    def step(named: Array, a: Array, p: Array, n: Array, mask: Array) -> Array:
        rows = jnp.where(mask[None], jnp.stack([a, p, n]), batch)
        return named.at[rows].set(True, mode="drop") if batch else named

    return _fold_slots(step, jnp.zeros(batch, bool), mined)


def only_mined(matrix: ScoreMatrix, mined: Mined | None, *, unordered: bool = False) -> ScoreMatrix:
    """`matrix` with only the pairs `(a, p)` and `(a, n)` valid; both ways if `unordered`."""
    if mined is None:
        return matrix
    if isinstance(mined, MinedPairs):
        chosen = _chosen_pairs(mined, matrix.shape)
        rows = matrix.rows, chosen | chosen.T if unordered else chosen
        read = functools.partial(_read_pairs, matrix.read)
        return ScoreMatrix(read, matrix.shape, rows, matrix.shared)
    read = functools.partial(_read_triplets, matrix.read, unordered)
    return ScoreMatrix(read, matrix.shape, matrix.rows, (matrix.shared, mined))


def _only(block: Block, chosen: Bool[Array, "rows columns"]) -> Block:
    return block._replace(positive=block.positive & chosen, negative=block.negative & chosen)


def _read_pairs(read: Callable[..., Block], rows: PyTree, shared: PyTree) -> Block:
    return _only(read(rows[0], shared), rows[1])


def _read_triplets(read: Callable[..., Block], unordered: bool, rows: Any, shared: PyTree) -> Block:
    block, mined = read(rows, shared[0]), shared[1]

    def step(chosen: Array, a: Array, p: Array, n: Array, mask: Array) -> Array:
        for row, column in [(a, p), (a, n)] + [(p, a), (n, a)] * unordered:
            chosen = chosen.at[_rows_in(block, row, mask), column].set(True, mode="drop")
        return chosen

    return _only(block, _fold_slots(step, jnp.zeros_like(block.positive), mined))


def fold_triplets(
    step: Callable[[Carry, Array, Array, Array], Carry],
    start: Carry,
    block: Block,
    mined: MinedIndices,
) -> Carry:
    """Pass a carry through `step(carry, rows, positives, negatives)` for a block's triplets.

    The row is one past the block's end for a slot that is unused, elsewhere or not a valid triplet.
    """

    def run(carry: Carry, a: Array, p: Array, n: Array, mask: Array) -> Carry:
        rows = _rows_in(block, a, mask)
        valid = block.positive.at[rows, p].get(mode="fill", fill_value=False)
        valid &= block.negative.at[rows, n].get(mode="fill", fill_value=False)
        return step(carry, _rows_in(block, a, valid), p, n)

    return _fold_slots(run, start, mined)


def negatives_with(
    block: Block, positive: Positive, mined: MinedIndices | None
) -> Integer[Array, "rows columns"]:
    """How often each column is the negative of a triplet with the row and this positive."""
    if mined is None:
        return (block.negative & positive.found[:, None]).astype(jnp.int32)

    def step(times: Array, rows: Array, p: Array, n: Array) -> Array:
        is_ours = positive.found[rows] & (positive.column[rows] == p)
        return times.at[rows, n].add(is_ours.astype(jnp.int32), mode="drop")

    return fold_triplets(step, jnp.zeros_like(block.negative, jnp.int32), block, mined)
