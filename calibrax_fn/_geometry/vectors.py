"""Promoting, masking, normalising and centring rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray


def working_dtype(*arrays: Any) -> np.dtype:
    """float64 if any array is, else float32: half precision and integers are promoted."""
    wide = any(jnp.result_type(array) == jnp.float64 for array in arrays)
    return np.dtype(np.float64 if wide else np.float32)


def kept_rows(
    x: Real[AnyArray, "batch dim"], where: Bool[AnyArray, "batch"] | None
) -> Float[Array, "batch dim"]:
    """`x` in its working dtype, with the other rows set to zero and cut off from the gradient."""
    x = jnp.asarray(x, working_dtype(x))
    return x if where is None else jnp.where(where[:, None], x, 0)


def kept_sets(arguments: dict[str, Any]) -> dict[str, Any]:
    """`kept_rows` of the `emb` of a call, and of its `ref_emb` if it has one."""
    sets = {"emb": "where", "ref_emb": "ref_where"}
    given = [name for name in sets if arguments.get(name) is not None]
    return {
        name: jax.tree.map(
            functools.partial(kept_rows, where=arguments.get(sets[name])), arguments[name]
        )
        for name in given
    }


@typechecked
def normalize(x: Real[AnyArray, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Scale the last axis to unit length: `x / ‖x‖`.

    No epsilon enters, so very short and very long vectors come out right too. A zero vector stays
    zero and has a bounded gradient.

    >>> cfn.normalize(jnp.array([[0.0, 1e-30], [0.0, 0.0]])).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    x = jnp.asarray(x, working_dtype(x))
    peak = jnp.abs(jax.lax.stop_gradient(x)).max(-1, keepdims=True)
    # Keeps the squares from overflowing or vanishing. The result does not depend on this factor.
    x = x * (1 / jnp.where(peak == 0, 1, peak))
    return x * jax.lax.rsqrt(jnp.where(peak == 0, 1, jnp.square(x).sum(-1, keepdims=True)))


def rough_centre(
    x: Float[Array, "batch dim"], where: Bool[Array, "batch"] | None = None
) -> Float[Array, "1 dim"]:
    """A point near the mean of the kept rows, that can be subtracted from them with no rounding.

    Distances are computed by expanding the square, which is accurate near the origin only. The
    shift is exact because it has few digits and moves no coordinate away from zero. So close points
    keep their difference, and points on a lattice keep their ties.
    """
    x = jax.lax.stop_gradient(x)
    usable = jnp.isfinite(x) if where is None else jnp.isfinite(x) & where[:, None]
    mean = jnp.nan_to_num(jnp.mean(x, 0, where=usable, keepdims=True))
    spread = jnp.sqrt(jnp.nan_to_num(jnp.mean(jnp.square(x - mean), where=usable)))
    step = power_of_two_below(spread)
    low = jnp.minimum(2 * x.max(0, where=usable, initial=-jnp.inf, keepdims=True), 0)
    high = jnp.maximum(2 * x.min(0, where=usable, initial=jnp.inf, keepdims=True), 0)
    return step * jnp.clip(jnp.round(mean / step), jnp.ceil(low / step), jnp.floor(high / step))


def power_of_two_below(x: Float[Array, ""]) -> Float[Array, ""]:
    """The largest power of two that is at most a positive `x`; 1/2 for zero."""
    return jnp.ldexp(jnp.ones_like(x), jnp.frexp(x)[1] - 1)


def with_slope_of(value: Array, rough: Array) -> Array:
    """`value`, with the derivatives of `rough`, which is the same but for rounding and finite."""
    return jax.lax.stop_gradient(value) + (rough - jax.lax.stop_gradient(rough))
