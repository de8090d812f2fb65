"""Walking a score matrix a block of rows at a time, so that memory is `O(block · columns)`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Integer, PyTree

from calibrax_fn._blocked.fused import recomputed, with_fused_gradient
from calibrax_fn._contract.placement import free_axes, free_devices, varying_like

Carry = TypeVar("Carry")

# Enough scores to keep two cores busy, few enough to stay in cache.
_BLOCK_SCORES = 3 * 2**19
# Fewer rows than this leave the products waiting for memory.
_LEAST_ROWS = 256
# For a very wide matrix, memory comes first.
_MOST_SCORES = 2**25


class Block(NamedTuple):
    """Some rows of a score matrix, each an anchor against all columns.

    Attributes:
        scores: Cosine similarities, or distances.
        positive, negative: The pairs of the same class, and of different ones. A pair that is
            neither is not valid: the anchor itself, a masked row, or what a miner did not select.
        anchors: Each row's index in the batch.
    """

    scores: Float[Array, "rows columns"]
    positive: Bool[Array, "rows columns"]
    negative: Bool[Array, "rows columns"]
    anchors: Integer[Array, "rows"]


def row_count(block: Block, pairs: Bool[Array, "rows columns"]) -> Float[Array, "rows"]:
    """How many of `pairs` each row has, as floats, which XLA adds up faster than integers."""
    return pairs.sum(1, dtype=block.scores.dtype)


class ScoreMatrix(eqx.Module):
    """A matrix that is computed on demand: `read(some of rows, shared)` is a block of it.

    Every leaf of `rows` has one entry per row. Rows of zeros must read as rows with no valid pair,
    because they fill the last block. On a mesh each device takes its own rows, unless `read`
    divides the columns between them, and says so with `by_columns`.
    """

    read: Callable[[Any, Any], Any] = eqx.field(static=True)
    shape: tuple[int, int] = eqx.field(static=True)
    rows: PyTree
    shared: PyTree
    by_columns: bool = eqx.field(static=True, default=False)


Formula: TypeAlias = Callable[[Any, Any], Any]


def _padded(rows: PyTree, height: int) -> PyTree:
    return jax.tree.map(
        lambda x: jnp.pad(x, [(0, height - len(x))] + [(0, 0)] * (x.ndim - 1)), rows
    )


def _block_count(matrix: ScoreMatrix, most: int | None) -> int:
    height, width = matrix.shape[0], -(-matrix.shape[1] // free_devices())
    fitting = max(1, min(max(_LEAST_ROWS, _BLOCK_SCORES // width), _MOST_SCORES // width))
    least = -(-height // (most or fitting))
    # Blocks that divide the rows need no padded copy of them.
    return next((n for n in range(least, least * 8 // 5 + 1) if height % n == 0), least)


def _stacked_rows(matrix: ScoreMatrix, most: int | None) -> PyTree:
    """The rows as `(blocks, rows of a block, ...)`, in blocks as even as can be."""
    count = _block_count(matrix, most)
    size = -(-matrix.shape[0] // count)
    padded = _padded(matrix.rows, count * size)
    return jax.tree.map(lambda x: x.reshape(count, size, *x.shape[1:]), padded)


def _on_each_device(
    run: Callable[[ScoreMatrix, Any], PyTree], matrix: ScoreMatrix, options: PyTree
) -> PyTree:
    """`run` on each device's share of the rows, with the results joined along their first axis."""
    if matrix.by_columns or not free_axes():
        return run(matrix, options)
    height, rows = -(-matrix.shape[0] // free_devices()), PartitionSpec(free_axes())

    @jax.shard_map(in_specs=(rows, PartitionSpec()), out_specs=rows, axis_names=set(free_axes()))
    def local(rows: PyTree, common: PyTree) -> PyTree:
        shared, options = varying_like(common, rows)
        shape = height, matrix.shape[1]
        return run(dataclasses.replace(matrix, shape=shape, rows=rows, shared=shared), options)

    return local(_padded(matrix.rows, height * free_devices()), (matrix.shared, options))


def map_blocks(
    formula: Formula, matrix: ScoreMatrix, options: PyTree, chunk_size: int | None = None
) -> PyTree:
    """`formula(block, options)` for all rows. Its gradient computes each block a second time."""

    def run(matrix: ScoreMatrix, options: PyTree) -> PyTree:
        def one(rows: PyTree) -> PyTree:
            return formula(matrix.read(rows, matrix.shared), options)

        if _block_count(matrix, chunk_size) == 1:
            return one(matrix.rows)
        stacked = jax.lax.map(recomputed(one), _stacked_rows(matrix, chunk_size))
        return jax.tree.map(lambda x: jnp.concatenate(x)[: matrix.shape[0]], stacked)

    return jax.tree.map(lambda x: x[: matrix.shape[0]], _on_each_device(run, matrix, options))


def fold_blocks(
    step: Callable[[Carry, Block, Any], Carry],
    start: Carry,
    matrix: ScoreMatrix,
    options: PyTree,
    chunk_size: int | None,
) -> Carry:
    """Pass a carry through `step(carry, block, options)` with each block in turn.

    Each device has a carry of its own. They come back along a new first axis. The gradient keeps
    every carry, and computes each block a second time.
    """

    def run(matrix: ScoreMatrix, given: tuple[Carry, PyTree]) -> Carry:
        def one(carry: Carry, rows: PyTree) -> tuple[Carry, None]:
            return step(carry, matrix.read(rows, matrix.shared), given[1]), None

        first = varying_like(given[0], matrix)
        end, _ = jax.lax.scan(recomputed(one), first, _stacked_rows(matrix, chunk_size))
        return jax.tree.map(lambda x: x[None], end)

    return _on_each_device(run, matrix, (start, options))


def sum_blocks(
    formula: Formula, matrix: ScoreMatrix, options: PyTree, chunk_size: int | None = None
) -> tuple[Float[Array, ""], PyTree]:
    """Add up the totals, and the pytree of counts, that `formula(block, options)` gives each row.

    The gradient of the total is formed while each block is in cache, and no block is kept.
    """

    def run(matrix: ScoreMatrix, options: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[None], _sum_here(formula, matrix, options, chunk_size))

    return jax.tree.map(jnp.sum, _on_each_device(run, matrix, options))


def _sum_here(
    formula: Formula, matrix: ScoreMatrix, options: PyTree, chunk_size: int | None
) -> tuple[Array, Array]:
    read = matrix.read

    def one(rows: PyTree, common: PyTree) -> tuple[Array, Array]:
        shared, options = common
        totals, counts = formula(read(rows, shared), options)
        return totals.sum(), jax.tree.map(lambda x: x.sum(dtype=totals.dtype), counts)

    def value(operands: PyTree) -> tuple[Array, Array]:
        stacked, common = operands
        return jax.tree.map(jnp.sum, jax.lax.map(lambda rows: one(rows, common), stacked))

    def value_and_grad(moving: PyTree, fixed: PyTree) -> tuple[tuple[Array, Array], PyTree]:
        def step(common_grad: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
            def total(arrays: PyTree) -> tuple[Array, Array]:
                return one(*eqx.combine(arrays, (rows[1], fixed[1])))

            result, grads = jax.value_and_grad(total, has_aux=True)((rows[0], moving[1]))
            return jax.tree.map(jnp.add, common_grad, grads[1]), (result, grads[0])

        zeros = jax.tree.map(jnp.zeros_like, moving[1])
        common_grad, (sums, row_grad) = jax.lax.scan(step, zeros, (moving[0], fixed[0]))
        return jax.tree.map(jnp.sum, sums), (row_grad, common_grad)

    if _block_count(matrix, chunk_size) == 1:
        return one(matrix.rows, (matrix.shared, options))
    operands = _stacked_rows(matrix, chunk_size), (matrix.shared, options)
    return with_fused_gradient(value, value_and_grad, varying_like(operands, operands))
