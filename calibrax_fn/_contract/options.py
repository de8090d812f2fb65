"""The values that each option may take.

A check takes an option's name and value and returns the value to use. A wrong value raises when it
is concrete. Under tracing nothing can raise without a host callback, so it becomes NaN.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from calibrax_fn._contract.types import Distance, Reduction

Check: TypeAlias = Callable[[str, Any], Any]


def is_traced(value: Any) -> bool:
    """Whether `value` is unknown until a compiled program runs."""
    return isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]


def jit_is_off() -> bool:
    """Whether the user is debugging under `jax.disable_jit`, and expects concrete values."""
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def nan_unless(good: Any, dtype: Any = float) -> jax.Array:
    """1 where `good`, else NaN. It is `0 / 0`, since `jax_debug_nans` flags even an unused NaN."""
    factor = jnp.asarray(good).astype(dtype)
    return factor / factor


def refuse_traced(name: str, value: Any) -> None:
    """Raise for a traced value of an option that fixes a shape."""
    if is_traced(value):
        raise TypeError(f"`{name}` fixes a shape, so it must be static, but it is traced.")


def number(wanted: str, holds: Callable[[Any], Any]) -> Check:
    """A check of a number or an array of numbers, which `holds` must pass one by one."""

    def check(name: str, value: Any) -> Any:
        if is_traced(value):
            value = value.astype(float) if jnp.issubdtype(value.dtype, jnp.integer) else value
            return value * nan_unless(holds(value), value.dtype)
        concrete = np.asarray(value, np.float64)
        wrong = concrete[~holds(concrete)]
        if wrong.size:
            raise ValueError(f"`{name}` must be {wanted}, but got {wrong[0]:g}.")
        return float(concrete) if concrete.ndim == 0 else concrete

    return check


def one_of(*choices: Any) -> Check:
    """A check that the value is among `choices`."""

    def check(name: str, value: Any) -> Any:
        if value not in choices:
            listed = ", ".join(map(repr, choices))
            raise ValueError(f"`{name}` must be one of {listed}, but got {value!r}.")
        return value

    return check


def unless_zero(check: Check) -> Check:
    """The same check, with `None` for a concrete 0, so that what it weighs can be skipped."""
    return lambda name, value: check(name, value) if is_traced(value) or value else None


def at_least(lowest: int) -> Check:
    """A check of a size, which fixes a shape and so cannot be traced. `None` passes."""

    def check(name: str, value: Any) -> int | None:
        refuse_traced(name, value)
        if value is not None and value < lowest:
            raise ValueError(f"`{name}` must be at least {lowest}, but got {value}.")
        return None if value is None else int(value)

    return check


size = at_least(1)
finite = number("finite", lambda x: abs(x) < math.inf)
positive = number("positive and finite", lambda x: (x > 0) & (x < math.inf))
non_negative = number("non-negative and finite", lambda x: (x >= 0) & (x < math.inf))
fraction = number("in [0, 1]", lambda x: (x >= 0) & (x <= 1))
share = number("above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
factor = number("at least 1 and finite", lambda x: (x >= 1) & (x < math.inf))
angle = number("in radians, not degrees: at least 0 and below π", lambda x: (x >= 0) & (x < np.pi))


# The same word means the same thing everywhere, so checks go by the option's name.
CHECKS: dict[str, Check] = {
    "chunk_size": size,
    "distance": one_of(*get_args(Distance)),
    "margin": finite,
    "max_positives": size,
    "neg_margin": finite,
    "num_bins": size,
    "pos_margin": finite,
    "reduction": one_of(*get_args(Reduction)),
    "scale": positive,
    "temperature": positive,
}
