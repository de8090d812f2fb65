"""One epoch: drawing its batches, and feeding them to the scan whole or in chunks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Size, typechecked
from calibrax_fn._threads import in_threads
from calibrax_fn.losses.traits import traits_of
from calibrax_fn.samplers.batches import Batches, Sampler, shuffled
from calibrax_fn.training.data_checks import check_labels
from calibrax_fn.training.examples import example_count
from calibrax_fn.training.layout import (
    apart,
    check_tables,
    from_local_columns,
    local_columns,
    make_layout,
    placed,
)
from calibrax_fn.training.scanning import Schedule, last_mask, nothing_pending, scan_batches
from calibrax_fn.training.state import Optimizer, TrainState
from calibrax_fn.training.step import Augment, Log, Recipe, make_recipe
from calibrax_fn.training.streams import Stream, batches_per_chunk, load, stream, streamed_if_needed


class Epoch(NamedTuple):
    """All that is fixed about an epoch. `fit` finds it on the function, even inside `jax.jit`."""

    recipe: Recipe
    batch_size: int
    group: int
    sampler: Sampler
    scan: Callable[..., tuple[TrainState, PyTree, Log]]


class Chunk(NamedTuple):
    """The outcome of some batches of a streamed epoch."""

    state: TrainState
    log: dict[str, np.ndarray]
    rows: np.ndarray
    settled: bool  # No gradients are waiting for the rest of their group, so it can be saved.


@typechecked
def make_train_epoch(
    loss: Callable[..., Any],
    optimizer: Optimizer,
    batch_size: Size = 128,
    accumulation_steps: Size = 1,
    sampler: Sampler | None = None,
    augment: Augment | None = None,
    *,
    micro_batch_size: Size | None = None,
    compute_dtype: Any = None,
    mesh: jax.sharding.Mesh | None = None,
    shard_classes: bool = False,
) -> Callable[..., tuple[TrainState, Log]]:
    """Build `train_epoch(state, inputs, labels) -> (state, log)`, already compiled.

    Args:
        loss: `loss(params, emb, labels, key)`.
        optimizer: The one that the state was made with.
        batch_size: An epoch has `ceil(examples / batch_size)` batches.
        accumulation_steps: How many batches' gradients are averaged for one update. A short last
            group is applied at the end of the epoch.
        sampler: `shuffled` by default; `class_balanced` suits pair losses.
        augment: `augment(batch, key)` returns the batch to train on.
        micro_batch_size: The model holds activations for this many examples at a time, while the
            loss still sees the whole batch.
        compute_dtype: `jnp.bfloat16` runs the model in that; parameters and loss stay float32.
        mesh: Each batch is divided between its devices. Negatives come from the whole batch.
        shard_classes: Also divide proxies and heads, and their optimiser state, by class.

    `inputs` are arrays or, outside `jit`, a `stream`. `log` has what a step logs, for each batch.

    >>> optimizer, key = optax.sgd(0.1), jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(10, 2, key=key), None, optimizer, key=key)
    >>> train_epoch = cfn.make_train_epoch(cfn.supcon_loss, optimizer, batch_size=4)
    >>> state, log = jax.jit(train_epoch)(state, jnp.eye(10), jnp.arange(10) % 2)
    >>> log["loss"].shape
    (3,)
    """
    rows = options.size("batch_size", batch_size)
    group = options.size("accumulation_steps", accumulation_steps)
    if mesh is not None and rows % mesh.size:
        raise ValueError(f"The mesh's {mesh.size} devices must divide `batch_size` ({rows}).")
    layout = make_layout(mesh, shard_classes)
    recipe = make_recipe(loss, optimizer, augment, micro_batch_size, compute_dtype, layout)
    scan = jax.jit(functools.partial(scan_batches, recipe, group), static_argnums=0)
    epoch = Epoch(recipe, rows, group, sampler or shuffled, scan)

    @typechecked
    def train_epoch(state: TrainState, inputs: Any, labels: Any) -> tuple[TrainState, Log]:
        with apart(layout, state):
            return run(state, streamed_if_needed(inputs), labels)

    def run(state: TrainState, inputs: Any, labels: Any) -> tuple[TrainState, Log]:
        part_way = not options.is_traced(state.position) and state.position.any()
        if part_way or isinstance(inputs, Stream):
            logs = []
            for chunk in in_chunks(epoch, state, inputs, labels):
                state = chunk.state
                logs.append(chunk.log)
            return state, jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *logs)
        state, batches = draw_batches(epoch, state, inputs, labels)
        schedule = Schedule(np.arange(len(batches.mask)) + 1, batches.indices, batches.mask)
        pending, data = placed(layout, (nothing_pending(state, group), (inputs, labels)))
        # Under tracing the scan cannot start part-way, so such a state counts as bad input.
        usable = batches.feasible & (state.position == 0)
        state, _, log = scan(example_count(inputs), state, pending, schedule, *data, usable)
        return state, log

    vars(train_epoch)["epoch"] = epoch
    return train_epoch


def draw_batches(
    epoch: Epoch, state: TrainState, inputs: PyTree, labels: PyTree
) -> tuple[TrainState, Batches]:
    """The checked state, placed and with its key moved on, and all batches of its current epoch."""
    size, loss, layout = example_count(inputs, labels), epoch.recipe.loss, epoch.recipe.layout
    if size == 0:
        raise ValueError("`inputs` holds no examples.")
    check_tables(layout, state.loss_params)
    state = placed(layout, state)
    check_labels(loss, state, inputs, labels)
    key, order_key = _epoch_keys(state.key, state.order_key, state.position)
    batches = epoch.sampler(order_key, labels, size=size, batch_size=epoch.batch_size)
    wanted = -(-size // epoch.batch_size), epoch.batch_size
    if not batches.indices.shape == batches.mask.shape == wanted:
        raise ValueError(
            f"The sampler must give batches of shape {wanted}, but gave {batches.indices.shape}."
        )
    if not options.is_traced(batches.indices):
        indices = np.asarray(batches.indices)
        if indices.min() < 0 or indices.max() >= size:
            raise ValueError(f"The sampler gave indices outside the {size} examples.")
    if not traits_of(loss).masks and not options.is_traced(batches.mask):
        masks = np.asarray(batches.mask)
        if not (masks.all(1) | (masks == last_mask(size, epoch.batch_size)).all(1)).all():
            raise ValueError(
                "The sampler masks rows, as it does for a class with fewer than `per_class` "
                "examples, but the loss, or a part of it, has no keyword `where`."
            )
    return dataclasses.replace(state, key=key, order_key=order_key), batches


@jax.jit
def _epoch_keys(key: Any, order_key: Any, position: jax.Array) -> tuple[Any, Any]:
    """New keys at the start of an epoch, and the same ones part-way."""
    rest, drawn = jax.random.split(key)
    return jax.lax.select(position == 0, rest, key), jax.lax.select(position == 0, drawn, order_key)


def in_chunks(
    epoch: Epoch, state: TrainState, inputs: PyTree, labels: PyTree, most: int | None = None
) -> Iterator[Chunk]:
    """The rest of the state's epoch, at most about `most` batches at a time."""
    data, layout = inputs if isinstance(inputs, Stream) else stream(inputs), epoch.recipe.layout
    state, batches = draw_batches(epoch, state, data, labels)
    indices, masks, usable = jax.device_get((batches.indices, batches.mask, batches.feasible))
    steps = min(batches_per_chunk(data, epoch.batch_size), most or len(indices))
    spans = _spans(int(state.position), len(indices), steps, epoch.group)
    columns = local_columns(layout, epoch.batch_size)
    pending, labels = placed(layout, (nothing_pending(state, epoch.group), labels))
    labels = jax.tree.map(jnp.asarray, labels)
    loads = in_threads(lambda span: load(data, indices[span][:, columns]), spans, data.num_workers)
    for span, local in zip(spans, loads, strict=True):
        loaded = from_local_columns(layout, local, epoch.batch_size)
        schedule = Schedule(
            np.arange(span.start, span.stop) + 1, indices[span], masks[span], loaded
        )
        state, pending, log = epoch.scan(data.size, state, pending, schedule, None, labels, usable)
        yield Chunk(state, jax.device_get(log), indices[span], span.stop % epoch.group == 0)


def _spans(first: int, count: int, steps: int, group: int) -> list[slice]:
    """Runs of about `steps` batches that end wherever a group does, or hold whole groups.

    No run is a single batch: XLA would unroll that loop, and might then round another way.
    """
    if first >= count:
        raise ValueError(f"The state is {first} batches into an epoch, but one has only {count}.")
    fitting = (n for n in range(max(steps, 2), 1, -1) if n % group == 0 or group % n == 0)
    steps = next(fitting, group)
    ends = [end for end in range(steps, count - 1, steps) if end > first + 1]
    return list(itertools.starmap(slice, itertools.pairwise([first, *ends, count])))
