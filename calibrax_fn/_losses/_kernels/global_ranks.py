"""gSAP in time linear in the number of pairs.

The smoothed rank of a score `x` is `R(x) = Σ_j σ((s_j − x)/t)`: the scores' histogram convolved
with a sigmoid. `σ` is smooth on the scale `t`, so each score can be replaced by masses on the six
nearest nodes of a grid spaced at `t/4` or less, with Lagrange's weights, at an error near 1e-6.
The loss and its gradient are then convolutions on the grid, read back with the same weights.

- The spacing is a power of two, so a score's cell and its offset in that cell are exact.
- The weights are polynomials in the offset, so a cell needs only the sums of its offsets' powers.
  Those are added as integers, which gives the same bits in any order and on any device.
- The grid has a fixed size. Each window of it starts at the lowest positive not yet handled; scores
  past its ends are saturated. Cosines at the default temperature need one window.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PyTree

from calibrax_fn._blocked.blocks import Block, ScoreMatrix, fold_blocks, sum_blocks
from calibrax_fn._blocked.fused import not_differentiable, with_fused_gradient
from calibrax_fn._contract.placement import varying_like
from calibrax_fn._geometry.reductions import mean_of
from calibrax_fn._geometry.vectors import power_of_two_below
from calibrax_fn._losses._kernels.negative_drop import Cut, find_cut

_REACH = 256  # Cells to either side within which σ is not saturated: at least 32 temperatures.
_CELLS = 36 * _REACH
_BORDER = _REACH + 16  # Cells at each end that only lend their scores to the window's positives.
_SPAN = _CELLS - 2 * _BORDER
_NODES = np.arange(-2, 4)  # Relative to a cell's lower edge.
# Entry [k, n] is the coefficient of `offset**k` in the weight of node `n`, for offsets in [-1, 1).
_LAGRANGE = np.linalg.inv(np.vander(2.0 * _NODES - 1, increasing=True))
_MOST_PER_BLOCK = 2**20  # Leaves ten bits for a power in an int32 sum.
_MOST_PAIRS = 2**32 - 1


class _Window(NamedTuple):
    origin: Float[Array, ""]  # The lower edge of the first cell inside the border.
    spacing: Float[Array, ""]


def global_ap_loss(
    matrix: ScoreMatrix, temperature: Float[Array, ""], rate: Any, chunk_size: int
) -> Float[Array, ""]:
    """The mean over all positives of `R⁻ / (R⁻ + R⁺)`, after the drop of the lowest negatives."""
    height, width = matrix.shape
    if height * width == 0:
        return jnp.zeros_like(temperature)
    if height * width > _MOST_PAIRS:
        raise ValueError(f"gSAP takes at most {_MOST_PAIRS:,} pairs, but got {height} × {width}.")
    chunk_size = min(chunk_size, height, max(1, _MOST_PER_BLOCK // width))
    cut = find_cut(jax.lax.stop_gradient(matrix), rate, temperature.dtype, chunk_size)
    solve = functools.partial(_solve, chunk_size)

    def value(operands: PyTree) -> tuple[Array, None]:
        return solve(*eqx.partition(operands, False))[0]

    refusal = "gSAP has a first derivative only."
    return with_fused_gradient(value, solve, (matrix, temperature, cut), only_once=refusal)[0]


def _solve(chunk_size: int, moving: PyTree, fixed: PyTree) -> tuple[tuple[Array, None], PyTree]:
    """The loss, and its gradient with respect to the moving operands."""
    matrix, temperature, cut = eqx.combine(moving, fixed)
    spacing = power_of_two_below(not_differentiable(temperature) / 4)

    def survey(carry: tuple[Array, Array], block: Block, _: None) -> tuple[Array, Array]:
        lowest = jnp.where(block.positive, block.scores, jnp.inf).min()
        return jnp.minimum(carry[0], lowest), carry[1] + block.positive.sum(dtype=lowest.dtype)

    zero = jnp.zeros_like(temperature)
    lowest, positives = fold_blocks(survey, (zero + jnp.inf, zero), matrix, None, chunk_size)
    lowest, positives = not_differentiable(lowest.min()), positives.sum()

    def one_window(carry: PyTree) -> PyTree:
        lowest, total, gradient = carry
        window = _Window(lowest - _fraction(lowest, spacing) * spacing, spacing)
        moments, lowest = _histogram(matrix, window, cut, chunk_size)
        value, slopes, d_temperature = _on_grid(moments, spacing / temperature)

        def pulled(moving_matrix: ScoreMatrix) -> Array:
            whole = eqx.combine(moving_matrix, fixed[0])
            return sum_blocks(_pull, whole, (window, cut, slopes), chunk_size)[0]

        found = (
            jax.grad(pulled)(moving[0]) if jax.tree.leaves(moving[0]) else moving[0],
            None if moving[1] is None else d_temperature,
            moving[2],
        )
        return lowest, total + value, jax.tree.map(jnp.add, gradient, found)

    start = varying_like((lowest, zero, jax.tree.map(jnp.zeros_like, moving)), matrix)
    _, total, gradient = jax.lax.while_loop(lambda carry: carry[0] < jnp.inf, one_window, start)
    factor = mean_of(1 / temperature, positives)
    return (mean_of(total, positives), None), jax.tree.map(lambda g: g * factor, gradient)


def _fraction(scores: Array, spacing: Array) -> Array:
    """How far up its cell each score lies. One too large to divide is on a cell's edge."""
    cells = scores * (1 / spacing)
    return jnp.where(jnp.isfinite(cells), cells - jnp.floor(cells), 0)


def _locate(scores: Array, window: _Window) -> tuple[Integer[Array, "..."], Float[Array, "..."]]:
    """Each score's cell, moved into the border if it lies outside, and its offset in [-1, 1)."""
    fraction = _fraction(scores, window.spacing)
    cell = (scores - fraction * window.spacing - window.origin) * (1 / window.spacing)
    cell = jnp.clip(jnp.round(cell) + _BORDER, -_NODES[0].item(), _CELLS - 1 - _NODES[-1].item())
    return cell.astype(jnp.int32), 2 * fraction - 1


def _histogram(
    matrix: ScoreMatrix, window: _Window, cut: Cut, chunk_size: int
) -> tuple[Float[Array, "2 cells 6"], Float[Array, ""]]:
    """Each cell's sums of powers, for negatives and positives; and the next window's start."""
    dtype = cut.score.dtype
    integer = np.dtype(f"int{8 * dtype.itemsize}")
    unit = 2.0 ** (8 * dtype.itemsize - 2 - (chunk_size * matrix.shape[1] - 1).bit_length())

    def add(carry: tuple[Array, Array], block: Block, given: PyTree) -> tuple[Array, Array]:
        window, cut = given
        cell, offset = _locate(block.scores, window)
        powers = [unit * offset**k for k in range(6)]
        # The two powers that matter most get a second word, for what rounding took from the first.
        words = powers + [unit * (p - jnp.round(p)) for p in powers[1:3]]
        words = jnp.round(jnp.stack(words, -1)).astype(integer)
        kept = block.negative & (block.scores > cut.score)
        slot = jnp.where(block.positive, _CELLS + cell, jnp.where(kept, cell, 2 * _CELLS))
        sums = jnp.zeros((2 * _CELLS, 8), integer).at[slot].add(words, mode="drop")
        later = block.positive & (cell >= _BORDER + _SPAN)
        lowest = jnp.where(later, block.scores, jnp.inf).min()
        return carry[0] + sums.astype(dtype), jnp.minimum(carry[1], lowest)

    start = jnp.zeros((2 * _CELLS, 8), dtype), jnp.asarray(jnp.inf, dtype)
    sums, lowest = fold_blocks(add, start, matrix, (window, cut), chunk_size)
    sums, lowest = sums.sum(0), lowest.min()
    moments = sums[:, :6].at[:, 1:3].add(sums[:, 6:] / unit) / unit
    cell, offset = _locate(cut.score, window)
    moments = moments.at[cell].add(cut.quota * jnp.stack([offset**k for k in range(6)]))
    return moments.reshape(2, _CELLS, 6), lowest


def _on_grid(
    moments: Float[Array, "2 cells 6"], ratio: Float[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, "slots 6"], Float[Array, ""]]:
    """The window's sum of `R⁻/R`, and `t` times its derivatives by a score and by `t`.

    The derivative by a score is a polynomial in its offset, with coefficients for each cell.
    `ratio` is the spacing in temperatures.
    """
    lagrange = _LAGRANGE.astype(moments.dtype)
    owned = (np.arange(_CELLS) >= _BORDER) & (np.arange(_CELLS) < _BORDER + _SPAN)
    weights = jnp.einsum("sck,kn->snc", moments, lagrange, precision="highest")
    weights = jnp.concatenate([weights, jnp.where(owned[None, None], weights[1:], 0)])
    masses = sum(jnp.roll(weights[:, n], node, -1) for n, node in enumerate(_NODES))
    masses, mine = jnp.asarray(masses)[:2], jnp.asarray(masses)[2:]

    gap = jnp.arange(-_REACH, _REACH + 1, dtype=ratio.dtype) * ratio
    tail = jax.nn.sigmoid(-jnp.abs(gap))
    slope = tail * (1 - tail)
    # σ is a step, which a running sum applies, plus a remainder that dies out within reach.
    above = jnp.pad(jax.lax.cumsum(masses, 1, reverse=True)[:, 1:], ((0, 0), (0, 1)))
    negative, positive = above + _correlate(masses, jnp.where(gap > 0, -tail, tail))
    # Near a positive, its own half keeps the rank above this floor; elsewhere `mine` is zero.
    rank = jnp.maximum(negative + positive, 0.05)
    by_rank = jnp.stack([positive, -negative]) / rank[None] / rank[None]

    as_other, crowding = jnp.split(_correlate(jnp.concatenate([mine * by_rank, masses]), slope), 2)
    as_query = -(by_rank * crowding).sum(0, keepdims=True)
    fields = jnp.concatenate([as_other, as_query])
    at_nodes = jnp.stack([jnp.roll(fields, -node, -1) for node in _NODES], -1)
    at_nodes = at_nodes[:2].at[1].add(jnp.where(owned[:, None], at_nodes[2], 0))
    slopes = jnp.matmul(at_nodes.reshape(-1, 6), lagrange.T, precision="highest")
    d_temperature = -(mine * by_rank * _correlate(masses, gap * slope)).sum()
    return (mine[0] * negative / rank).sum(), slopes, d_temperature


def _correlate(
    signals: Float[Array, "n cells"], kernel: Float[Array, "taps"]
) -> Float[Array, "n cells"]:
    """`out[i] = Σ_d kernel[reach + d] · signal[i + d]`, as a product with a Toeplitz matrix.

    An FFT would bury the small ranks at the top of the list under the rounding of the large ones.
    """
    height = 3 * _REACH
    # Rows one longer than the matrix's, so each row of the reshaped copies starts one place later.
    copies = jnp.tile(jnp.pad(kernel, (0, height + 1 - len(kernel))), _REACH)
    toeplitz = copies[: _REACH * height].reshape(_REACH, height)
    runs = jnp.pad(signals, ((0, 0), (_REACH, _REACH))).reshape(len(signals), -1, _REACH)
    around = jnp.concatenate([runs[:, :-2], runs[:, 1:-1], runs[:, 2:]], -1).reshape(-1, height)
    return jnp.matmul(around, toeplitz.T, precision="highest").reshape(signals.shape)


def _pull(block: Block, tables: tuple[_Window, Cut, Array]) -> tuple[Array, Array]:
    """A linear function of the scores with the same gradient as the window's part of the loss."""
    window, cut, slopes = tables
    scores = jax.lax.stop_gradient(block.scores)
    cell, offset = _locate(scores, window)
    slot = jnp.where(block.positive, _CELLS + cell, cell)
    slope = jnp.zeros_like(scores)
    for power in reversed(range(6)):
        slope = slope * offset + slopes.at[slot, power].get(mode="clip")
    kept = jnp.where(scores > cut.score, 1, jnp.where(scores == cut.score, cut.share, 0))
    weight = jnp.where(block.positive, 1, jnp.where(block.negative, kept, 0))
    totals = (weight * slope * block.scores).sum(1)
    return totals, jnp.zeros_like(totals)
