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
    """Whether this is process 0, which alone commits, deletes and shows progress."""
    return jax.process_index() == 0


def broadcast_bytes(value: bytes) -> bytes:
    """Process 0's value. All processes must pass one of the same length."""
    if jax.process_count() == 1:
        return value
    shared = multihost_utils.broadcast_one_to_all(np.frombuffer(value, np.uint8))
    return np.asarray(shared, np.uint8).tobytes()


def broadcast_json(value: Any) -> Any:
    """Process 0's value, of any size."""
    if jax.process_count() == 1:
        return value
    text = json.dumps(value).encode()
    length = int.from_bytes(broadcast_bytes(len(text).to_bytes(8)))
    return json.loads(broadcast_bytes(text.ljust(length)[:length]))


def holds_on_all_hosts(holds: bool) -> bool:
    """Whether this is true in every process."""
    if jax.process_count() == 1:
        return holds
    return bool(np.all(multihost_utils.process_allgather(np.array(holds))))


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails in one process, raise in all, so that none hangs waiting for it."""
    try:
        yield
    except Exception:
        holds_on_all_hosts(False)
        raise
    if not holds_on_all_hosts(True):
        raise RuntimeError("Another process of this run has failed: see its error.")


def put(leaf: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put`, also across processes, which must then all pass equal values."""
    if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
        return jax.device_put(leaf, sharding)
    if is_typed_key(leaf):
        data = put(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.device_put(np.asarray(leaf), sharding)
