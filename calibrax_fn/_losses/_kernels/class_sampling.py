"""Partial FC: scoring a batch against its own classes and a random sample of the others.

An et al., "Killing Two Birds with One Stone", CVPR 2022.
"""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from calibrax_fn._contract import options
from calibrax_fn._contract.compiled import Arguments


def sample_rate(name: str, value: Any) -> Fraction:
    """Check the share of the classes to use. It fixes a shape, so it is kept out of tracing."""
    options.refuse_traced(name, value)
    return Fraction(options.share(name, value)).limit_denominator(10**7)


def per_class_options(arguments: Arguments) -> Arguments:
    """The options that have been given one value for each class."""
    return {
        k: arguments[k] for k in ("margin", "class_weights") if getattr(arguments.get(k), "ndim", 0)
    }


def with_sampled_classes(arguments: Arguments) -> Arguments:
    """The arguments of a loss that change when its table is cut down to the sample.

    The sample has `ceil(sample_rate · classes)` classes, or one for each row if that is more.
    """
    table, labels, key = arguments["params"], arguments["labels"], arguments["key"]
    classes = len(table.weight)
    if arguments["sample_rate"] < 1 and key is None:
        raise ValueError("`sample_rate` draws classes at random, so the loss needs a `key`.")
    size = max(math.ceil(arguments["sample_rate"] * classes), len(labels))
    if size >= classes:
        return {}
    present = jnp.where(arguments["where"] & (labels >= 0), labels, classes)
    priority = jax.random.uniform(key, (classes,), jnp.float32).at[present].set(2, mode="drop")
    chosen = jnp.sort(jax.lax.top_k(priority, size)[1]).astype(labels.dtype)

    def cut(per_class: jax.Array) -> jax.Array:
        # No class is taken twice, so the gradient's scatter has no sum whose order could vary.
        return per_class.at[chosen].get(unique_indices=True, indices_are_sorted=True)

    changes = {"params": jax.tree.map(cut, table), "labels": jnp.searchsorted(chosen, labels)}
    return changes | {name: cut(value) for name, value in per_class_options(arguments).items()}
