"""Finding, with no sort, the score below which gSAP drops negatives.

Floats order as their bits do, once the sign is dealt with. So the k-th highest is found a digit at
a time: a histogram of the next digit, among the scores that match so far, says which digit it has.
"""

from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from calibrax_fn._blocked.blocks import Block, ScoreMatrix, fold_blocks
from calibrax_fn._contract import options
from calibrax_fn._contract.placement import varying_like

_DENOMINATOR = 10**6


class Cut(NamedTuple):
    """Negatives above `score` stay. Those equal to it weigh `share` each and `quota` together."""

    score: Float[Array, ""]
    quota: Float[Array, ""]
    share: Float[Array, ""]


def exact_rate(name: str, value: Any) -> Any:
    """Check a drop rate. A concrete one becomes the fraction that was meant: 0.7 is 7/10."""
    value = options.fraction(name, value)
    if options.is_traced(value):
        return value
    simple = Fraction(value).limit_denominator(_DENOMINATOR)
    meant = float(simple) == value or float(np.float32(simple)) == value
    return simple if meant else Fraction(value).limit_denominator(2**30)


def drop_count(rate: Any, n: UInt32[Array, ""]) -> UInt32[Array, ""]:
    """`floor(rate · n)`, exactly, by long multiplication. A traced rate counts to six decimals."""
    if isinstance(rate, Fraction):
        p, q = jnp.uint32(rate.numerator), rate.denominator
    else:
        p, q = jnp.round(rate * _DENOMINATOR).astype(jnp.uint32), _DENOMINATOR

    def step(carry: tuple[Array, Array], bit: Array) -> tuple[tuple[Array, Array], None]:
        quotient, remainder = carry
        remainder = 2 * remainder + bit * p
        return (2 * quotient + remainder // q, remainder % q), None

    bits = (n >> jnp.arange(31, -1, -1, dtype=jnp.uint32)) & 1
    return jax.lax.scan(step, (jnp.zeros_like(n), jnp.zeros_like(n)), bits)[0][0]


def find_cut(matrix: ScoreMatrix, rate: Any, dtype: np.dtype, chunk_size: int) -> Cut:
    """The cut that drops the `floor(rate · n)` lowest of the matrix's `n` negatives."""
    length = 8 * dtype.itemsize
    unsigned = np.dtype(f"uint{length}").type
    sign = unsigned(1 << (length - 1))
    # Wide digits mean fewer passes; narrow ones mean histograms that a small batch can afford.
    width = 16 if matrix.shape[0] * matrix.shape[1] >= 2**16 else 8

    def next_digit(carry: tuple[Array, Array], shift: Array) -> tuple[tuple[Array, Array], Array]:
        prefix, wanted = carry

        def count(histogram: Array, block: Block, place: tuple[Array, Array]) -> Array:
            prefix, shift = place
            bits = jax.lax.bitcast_convert_type(block.scores, unsigned)
            bits = jnp.where(block.scores == 0, sign, jnp.where(bits >= sign, ~bits, bits | sign))
            head = bits >> shift
            matches = block.negative & (head >> width == prefix)
            digits = (head & (2**width - 1)).astype(jnp.int32)
            return histogram.at[digits].add(matches.astype(jnp.uint32), mode="promise_in_bounds")

        zeros = jnp.zeros(2**width, jnp.uint32)
        histogram = fold_blocks(count, zeros, matrix, (prefix, shift), chunk_size).sum(
            0, zeros.dtype
        )
        from_top = jax.lax.cumsum(histogram, reverse=True)
        n = from_top[0]
        wanted = jnp.where(shift == length - width, n - drop_count(rate, n), wanted)
        digit = (from_top >= jnp.maximum(wanted, 1))[1:].sum(dtype=unsigned)
        ties = histogram[digit]
        return ((prefix << width) | digit, wanted - (from_top[digit] - ties)), ties

    start = varying_like((jnp.zeros((), unsigned), jnp.uint32(0)), matrix)
    shifts = jnp.asarray(np.arange(length - width, -1, -width), unsigned)
    (bits, quota), ties = jax.lax.scan(next_digit, start, shifts)
    score = jax.lax.bitcast_convert_type(jnp.where(bits >= sign, bits ^ sign, ~bits), dtype)
    quota = quota.astype(dtype)
    share = quota / jnp.maximum(ties[-1], 1).astype(dtype)
    return Cut(jnp.where(quota > 0, score, jnp.finfo(dtype).max), quota, share)
