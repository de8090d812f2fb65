"""Differentiable histograms of each row of a block, in time that does not grow with the bins.

A value between two nodes gives each a share of its mass. The shares are added as integers, which
gives the same bits in any order and on any device.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from calibrax_fn._geometry.vectors import with_slope_of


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
    shares = positions - below
    exact = _exact_sums(shape, most, jax.lax.stop_gradient(shares), times, cells)
    # Zeros, so the order in which they are added is immaterial. They carry the derivative.
    moved = with_slope_of(jnp.zeros_like(shares), shares) * times.astype(shares.dtype)
    passed_up = exact + _scattered(shape, moved, cells)
    return jnp.unstack(whole - passed_up + jnp.roll(passed_up, 1, 2), axis=1)


def _scattered(shape: tuple[int, int, int], values: Array, cells: Array) -> Array:
    zeros = jnp.zeros_like(values, shape=shape).ravel()
    return zeros.at[cells.ravel()].add(values.ravel(), mode="clip").reshape(shape)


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
