"""Partial FC: scoring a batch against its own classes and a random sample of the others.

An et al., "Killing Two Birds with One Stone", CVPR 2022.
"""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Key, Labels


def sample_rate(name: str, value: Any) -> Fraction:
    """Check the share of the classes to use. It fixes a shape, so it is kept out of tracing."""
    options.refuse_traced(name, value)
    return Fraction(options.share(name, value)).limit_denominator(10**7)


def sampled_classes(
    classes: int, labels: Labels, where: Bool[Array, "batch"], rate: Any, key: Key | None
) -> Integer[Array, "sample"] | None:
    """The classes to score, in order, or `None` for all.

    There are `ceil(rate · classes)`, or one for each row if that is more.
    """
    size = max(math.ceil(rate * classes), len(labels))
    if key is None and rate < 1:
        raise ValueError("`sample_rate` draws classes at random, so the loss needs a `key`.")
    if key is None or size >= classes:
        return None
    present = jnp.where(where & (labels >= 0), labels, classes)
    priority = jax.random.uniform(key, (classes,), jnp.float32).at[present].set(2, mode="drop")
    return jnp.sort(jax.lax.top_k(priority, size)[1]).astype(labels.dtype)
