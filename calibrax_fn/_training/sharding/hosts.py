"""Keeping the processes of a `jax.distributed` run in step."""

import contextlib
import json
from collections.abc import Iterator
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


def agreed_json(value: Any) -> Any:
    """The leader's value, of any size."""
    if jax.process_count() == 1:
        return value
    text = json.dumps(value).encode()
    length = int.from_bytes(agreed(len(text).to_bytes(8)))
    return json.loads(agreed(text.ljust(length)[:length]))


def on_all(holds: bool) -> bool:
    """Whether this is true in every process."""
    if jax.process_count() == 1:
        return holds
    return bool(np.all(multihost_utils.process_allgather(np.array(holds))))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block fails in one process, all raise. Else the others would wait for it for ever."""
    try:
        yield
    except Exception:
        on_all(False)
        raise
    if not on_all(True):
        raise RuntimeError("Another process of this run has failed: see its error.")


def put(leaf: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put`, also across processes, which must then all pass equal values."""
    if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
        return jax.device_put(leaf, sharding)
    if is_typed_key(leaf):
        data = put(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.device_put(np.asarray(leaf), sharding)
