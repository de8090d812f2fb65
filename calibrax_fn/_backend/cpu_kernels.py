"""Convolution and the gradient of max-pooling, in the forms that XLA's CPU backend runs fastest.

Each takes the operands and the parameters of the primitive that it replaces.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives
from jaxtyping import Array

# Each place in a pooling window adds to the program.
_LARGEST_WINDOW = 27


def _convolution(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    """With the channels last, between transposes.

    The body of a loop reaches the fast kernel only in that layout, and no backward pass has it
    (jax-ml/jax#12868).
    """
    (batch, feature, *space), (out, into, *taps), result = dimension_numbers
    last = lhs.ndim - 1
    image = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    # The barriers stop XLA from folding the transposes back into the convolution.
    lhs, rhs = jax.lax.optimization_barrier(
        (lhs.transpose(batch, *space, feature), rhs.transpose(*taps, into, out))
    )
    y = primitives.conv_general_dilated_p.bind(lhs, rhs, dimension_numbers=numbers, **params)
    order = np.argsort([result[0], *result[2:], result[1]])
    return jax.lax.optimization_barrier(y).transpose(order)


def _pooling_gradient(cotangent: Array, x: Array, **params: Any) -> Array:
    """With a strided slice for each place in the window, where XLA would scatter."""
    window, strides, padding = (
        params[k] for k in ("window_dimensions", "window_strides", "padding")
    )
    if math.prod(window) > _LARGEST_WINDOW or not cotangent.size:
        return primitives.select_and_scatter_add_p.bind(cotangent, x, **params)
    worst = -jnp.inf if params["select_prim"] is primitives.ge_p else jnp.inf
    padded = jnp.pad(x, padding, constant_values=worst)
    starts = np.array(list(itertools.product(*map(range, window))))
    ends = starts + (np.array(cotangent.shape) - 1) * strides + 1
    best, *rest = (jax.lax.slice(padded, a, b, strides) for a, b in zip(starts, ends, strict=True))
    winner = jnp.zeros_like(cotangent, jnp.int8)
    for place, rival in enumerate(rest, 1):
        stays = params["select_prim"].bind(best, rival)
        best, winner = jnp.where(stays, best, rival), jnp.where(stays, winner, place)
    winner, zero = jax.lax.optimization_barrier(winner), jnp.zeros((), cotangent.dtype)

    def share(place: int) -> Array:
        low, high = np.transpose(padding)
        around = starts[place] - low, padded.shape - ends[place] - high, np.array(strides) - 1
        own = jnp.where(winner == place, cotangent, 0)
        return jax.lax.pad(own, zero, list(zip(*(a.tolist() for a in around), strict=True)))

    return functools.reduce(jnp.add, map(share, range(len(starts))))


REPLACEMENTS = {
    primitives.conv_general_dilated_p: _convolution,
    primitives.select_and_scatter_add_p: _pooling_gradient,
}
