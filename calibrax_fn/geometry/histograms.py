"""Differentiable histograms of each row of a block, in time that does not grow with the bins.

A value between two nodes gives each a share of its mass. The shares are added as integers, which
gives the same bits in any order and on any device.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from calibrax_fn.geometry.fused import keeping_rule


def row_histograms(
    positions: Float[Array, "rows columns"],
    times: Integer[Array, "rows columns"],
    nodes: int,
    most: int,
) -> Float[Array, "rows nodes"]:
    """The mass at the nodes `0, 1, ...` when each position, clipped to them, counts `times` times.

    A row's `times` add up to `most` at most.
    """
    return split_histograms(positions, times, jnp.zeros_like(times), nodes, most, 1)[0]


def split_histograms(
    positions: Float[Array, "rows columns"],
    times: Integer[Array, "rows columns"],
    group: Integer[Array, "rows columns"],
    nodes: int,
    most: int,
    groups: int = 2,
) -> tuple[Float[Array, "rows nodes"], ...]:
    """`row_histograms` of each group of entries, in one pass."""
    positions = jnp.clip(positions, 0, nodes - 1)
    below = jnp.minimum(jnp.floor(positions), nodes - 2)
    first = (jnp.arange(len(positions), dtype=jnp.int32)[:, None] * groups + group) * nodes
    cells, shape = first + below.astype(jnp.int32), (len(positions), groups, nodes)
    whole = _scattered(shape, times, cells).astype(positions.dtype)
    passed_up = _exact_sums(shape, most, positions - below, times, cells)
    return jnp.unstack(whole - passed_up + jnp.roll(passed_up, 1, 2), axis=1)


def _scattered(shape: tuple[int, int, int], values: Array, cells: Array) -> Array:
    zeros = jnp.zeros_like(values, shape=shape).ravel()
    return zeros.at[cells.ravel()].add(values.ravel(), mode="clip").reshape(shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _exact_sums(
    shape: tuple[int, int, int], most: int, shares: Array, times: Array, cells: Array
) -> Array:
    """The sum of `shares · times` in each cell, for shares in [0, 1], a run of bits at a time."""
    bits = max(31 - most.bit_length(), 1)
    total = jnp.zeros(shape, shares.dtype)
    # A position has spent its leading bits on the cell.
    for done in range(0, jnp.finfo(shares.dtype).nmant - 3, bits):
        digits = jnp.round(shares * 2.0**bits)
        shares = shares * 2.0**bits - digits
        sums = _scattered(shape, digits.astype(jnp.int32) * times, cells)
        total += sums.astype(total.dtype) * 2.0 ** -(done + bits)
    return total


@_exact_sums.defjvp
def _exact_sums_jvp(
    shape: tuple[int, int, int], most: int, primals: tuple[Array, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    _, times, cells = primals
    moved = tangents[0] * times.astype(tangents[0].dtype)
    sums = keeping_rule(functools.partial(_exact_sums, shape, most))(*primals)
    return sums, _scattered(shape, moved, cells)
