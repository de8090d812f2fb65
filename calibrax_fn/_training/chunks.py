"""An epoch a few batches at a time, so that the host can load data, show progress, save or stop.

Where the epoch is cut has no effect on its bits: one compiled loop runs every chunk.
"""

import functools
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Integer, PyTree

from calibrax_fn._backend.threads import in_threads
from calibrax_fn._samplers.batches import Batches
from calibrax_fn._training.inputs.examples import Examples
from calibrax_fn._training.inputs.streams import Stream, batches_per_chunk, load
from calibrax_fn._training.plan import EpochPlan, check_sampled, draw_batches
from calibrax_fn._training.scanning import BatchRange, empty_accumulator
from calibrax_fn._training.sharding import hosts
from calibrax_fn._training.sharding.layout import from_local_columns, local_columns, shard
from calibrax_fn._training.state import TrainState

# How long a chunk should take. Ctrl-C waits for its end.
_CHUNK_SECONDS = 1.0
# A state with more elements is copied once per epoch and then donated, to save a copy per chunk.
_LARGE_STATE = 2**20


class Chunk(NamedTuple):
    """The result of training on some batches. The next chunk may donate its state."""

    state: TrainState
    log: dict[str, np.ndarray]
    rows: Integer[np.ndarray, "batches batch"]
    done: int  # Batches of the epoch so far.
    chunk_length: int  # How many batches take about a second.


def train_in_chunks(
    plan: EpochPlan,
    state: TrainState,
    examples: Examples,
    save_every: int | None = None,
    chunk_length: int = 1,
) -> Iterator[Chunk]:
    """Train on the rest of the state's epoch. A chunk also ends at multiples of `save_every`."""
    layout, streamed = plan.config.layout, isinstance(examples.inputs, Stream)
    state, batches = draw_batches(plan, state, examples)
    # In memory the check waits until the first chunk is under way, which hides the sampler's time.
    check_once = functools.cache(lambda: check_sampled(plan, batches, examples.size))
    if streamed:
        check_once()
    done, count = int(state.position), len(batches.indices)
    if done >= count:
        raise ValueError(
            f"The state is {done} batches into an epoch, but one has only {count}. Finish that "
            "epoch with the data and the `batch_size` that it began with."
        )
    data = shard(layout, (None if streamed else examples.inputs, examples.labels))
    data = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), data)
    scan, carry = plan.scan, (state, empty_accumulator(state, plan.accumulation_steps))
    if sum(leaf.size for leaf in jax.tree.leaves(state)) > _LARGE_STATE:
        scan, carry = plan.scan_in_place, _copied(carry)
    state, accumulator = shard(layout, carry)
    for first, batch_range in _batch_ranges(plan, examples.inputs, batches, done):
        while done < min(first + len(batch_range.number), count):
            due = count if save_every is None else done + save_every - done % save_every
            stop = min(done + chunk_length, due, first + len(batch_range.number), count)
            span, began = np.array([done - first, stop - first], np.int32), perf_counter()
            state, accumulator, log = scan(
                examples.size, state, accumulator, batch_range, data, batches.feasible, span
            )
            check_once()
            log = {name: np.asarray(column)[slice(*span)] for name, column in log.items()}
            rate = (stop - done) / (perf_counter() - began)
            chunk_length = hosts.broadcast_json(min(max(int(rate * _CHUNK_SECONDS), 1), count))
            rows, done = np.asarray(batches.indices)[done:stop], stop
            yield Chunk(state, log, rows, done, chunk_length)


@jax.jit
def _copied(tree: PyTree) -> PyTree:
    """Buffers of our own to update in place, so that the caller's stay valid."""
    return jax.tree.map(jnp.copy, tree)


def _batch_ranges(
    plan: EpochPlan,
    inputs: PyTree,
    batches: Batches,
    done: int,
) -> Iterator[tuple[int, BatchRange]]:
    """Ranges of equal length, each with the index of its first batch. Data in memory is one."""
    count, layout = len(batches.indices), plan.config.layout
    if not isinstance(inputs, Stream):
        yield 0, BatchRange(np.arange(count) + 1, batches.indices, batches.mask)
        return
    indices, masks = np.asarray(batches.indices), np.asarray(batches.mask)
    length = min(batches_per_chunk(inputs, plan.batch_size), count)
    columns, starts = local_columns(layout, plan.batch_size), range(done, count, length)

    def read(first: int) -> PyTree:
        loaded = load(inputs, indices[first : first + length, columns])
        return jax.tree.map(lambda x: x if len(x) == length else _padded(x, length), loaded)

    for first, local in zip(starts, in_threads(read, starts, inputs.num_workers), strict=True):
        at = np.minimum(first + np.arange(length), count - 1)
        loaded = from_local_columns(layout, local, plan.batch_size)
        yield first, BatchRange(at + 1, indices[at], masks[at], loaded)


def _padded(batches: np.ndarray, length: int) -> np.ndarray:
    return np.pad(batches, [(0, length - len(batches))] + [(0, 0)] * (batches.ndim - 1))
