"""What a sampler returns, and the default one."""

import functools
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key, Size


class Batches(eqx.Module):
    """One epoch.

    Attributes:
        indices: The examples of each batch.
        mask: Which of them the loss sees. The others are real examples that fill the batch up.
        feasible: False if traced labels could not give such batches. All are then skipped.
    """

    indices: Integer[Array, "batches batch"]
    mask: Bool[Array, "batches batch"]
    feasible: Bool[Array, ""] | bool = True


@runtime_checkable
class Sampler(Protocol):
    """Draws an epoch from `size` examples. `labels` is whatever the trainer was given."""

    def __call__(self, key: Any, labels: Any, *, size: int, batch_size: int) -> Batches: ...


@typechecked
def shuffled(key: Key, labels: Any, *, size: Size, batch_size: Size) -> Batches:
    """The default sampler: every example once, in random order.

    A short last batch is filled with examples from the start of the order, and they are masked.

    >>> cfn.shuffled(jax.random.key(0), None, size=5, batch_size=3).mask.tolist()
    [[True, True, True], [True, True, False]]
    """
    return _shuffled(key, options.size("size", size), options.size("batch_size", batch_size))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _shuffled(key: Key, size: int, batch_size: int) -> Batches:
    slots = jnp.arange(-(-size // batch_size) * batch_size).reshape(-1, batch_size)
    return Batches(jax.random.permutation(key, size)[slots % size], slots < size)
