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
from calibrax_fn._training.plan import Plan, check_drawn, draw_batches
from calibrax_fn._training.scanning import Schedule, nothing_pending
from calibrax_fn._training.sharding import hosts
from calibrax_fn._training.sharding.layout import from_local_columns, local_columns, shard
from calibrax_fn._training.state import TrainState

# Ctrl-C waits for the end of a chunk.
_SECONDS = 1.0
# A state of more numbers is copied once for the epoch, and not by each chunk.
_LARGE_STATE = 2**20


class Chunk(NamedTuple):
    """The outcome of some batches. The next chunk may use up its state."""

    state: TrainState
    log: dict[str, np.ndarray]
    rows: Integer[np.ndarray, "batches batch"]
    done: int  # Batches of the epoch so far.
    pace: int  # How many batches take about a second.


def in_chunks(
    plan: Plan, state: TrainState, examples: Examples, every: int | None = None, pace: int = 1
) -> Iterator[Chunk]:
    """The rest of the state's epoch. A chunk ends at each multiple of `every` batches."""
    layout, streamed = plan.recipe.layout, isinstance(examples.inputs, Stream)
    state, batches = draw_batches(plan, state, examples)
    # In memory the check waits until the first chunk is under way, which hides the sampler's time.
    checked = functools.cache(lambda: check_drawn(plan, batches, examples.size))
    if streamed:
        checked()
    done, count = int(state.position), len(batches.indices)
    if done >= count:
        raise ValueError(
            f"The state is {done} batches into an epoch, but one has only {count}. Finish that "
            "epoch with the data and the `batch_size` that it began with."
        )
    data = shard(layout, (None if streamed else examples.inputs, examples.labels))
    data = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), data)
    scan, carry = plan.scan, (state, nothing_pending(state, plan.group))
    if sum(leaf.size for leaf in jax.tree.leaves(state)) > _LARGE_STATE:
        scan, carry = plan.scan_in_place, _copied(carry)
    state, pending = shard(layout, carry)
    for first, schedule in _schedules(plan, examples.inputs, batches, done):
        while done < min(first + len(schedule.number), count):
            due = count if every is None else done + every - done % every
            stop = min(done + pace, due, first + len(schedule.number), count)
            span, began = np.array([done - first, stop - first], np.int32), perf_counter()
            state, pending, log = scan(
                examples.size, state, pending, schedule, data, batches.feasible, span
            )
            checked()
            log = {name: np.asarray(column)[slice(*span)] for name, column in log.items()}
            rate = (stop - done) / (perf_counter() - began)
            pace = hosts.agreed_json(min(max(int(rate * _SECONDS), 1), count))
            rows, done = np.asarray(batches.indices)[done:stop], stop
            yield Chunk(state, log, rows, done, pace)


@jax.jit
def _copied(tree: PyTree) -> PyTree:
    """Buffers of our own to update in place, so that the caller's stay valid."""
    return jax.tree.map(jnp.copy, tree)


def _schedules(
    plan: Plan,
    inputs: PyTree,
    batches: Batches,
    done: int,
) -> Iterator[tuple[int, Schedule]]:
    """Schedules of one length, each with the place of its first batch in the epoch."""
    count, layout = len(batches.indices), plan.recipe.layout
    if not isinstance(inputs, Stream):
        yield 0, Schedule(np.arange(count) + 1, batches.indices, batches.mask)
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
        yield first, Schedule(at + 1, indices[at], masks[at], loaded)


def _padded(batches: np.ndarray, length: int) -> np.ndarray:
    return np.pad(batches, [(0, length - len(batches))] + [(0, 0)] * (batches.ndim - 1))
