"""Keeping the processes of a `jax.distributed` run in step."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from calibrax_fn._contract.types import is_typed_key


def is_leader() -> bool:
    """Whether this process does what only one should: committing, deleting, showing progress."""
    return jax.process_index() == 0


def agreed(value: bytes) -> bytes:
    """The leader's value."""
    if jax.process_count() == 1:
        return value
    shared = multihost_utils.broadcast_one_to_all(np.frombuffer(value, np.uint8))
    return np.asarray(shared, np.uint8).tobytes()


def wait_for_all() -> None:
    """Return once every process has come this far."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("calibrax_fn")


def put(leaf: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put`, also across processes, which must then all pass equal values."""
    if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
        return jax.device_put(leaf, sharding)
    if is_typed_key(leaf):
        data = put(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.device_put(np.asarray(leaf), sharding)
