"""One epoch as a function of the state and the data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn._samplers.batches import Sampler, shuffled
from calibrax_fn._training.checks.data import check_labels
from calibrax_fn._training.checks.probes import make_probes
from calibrax_fn._training.chunks import train_in_chunks
from calibrax_fn._training.inputs.examples import Examples, as_examples
from calibrax_fn._training.inputs.streams import Stream
from calibrax_fn._training.optimizers import Optimizer
from calibrax_fn._training.plan import EpochPlan, check_sampled, draw_batches, reveal_plan
from calibrax_fn._training.scanning import BatchRange, empty_accumulator, scan_batches
from calibrax_fn._training.sharding.layout import make_layout, override_caller_mesh, shard
from calibrax_fn._training.state import TrainState
from calibrax_fn._training.step import Augment, Log, make_step_config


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
        accumulation_steps: How many batches' gradients are averaged for one update. Batches left
            over at the end of an epoch make one more.
        sampler: `shuffled` by default; `class_balanced` suits pair losses.
        augment: `augment(batch, key)` returns the batch to train on.
        micro_batch_size: The model holds activations for this many examples at a time, while the
            loss still sees the whole batch.
        compute_dtype: `jnp.bfloat16` runs the model in that; parameters and loss stay float32.
        mesh: Each batch is sharded over its devices. Negatives come from the whole batch.
        shard_classes: Also shard proxies and heads, and their optimiser state, by class.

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
    config = make_step_config(loss, optimizer, augment, micro_batch_size, compute_dtype, layout)
    program = functools.partial(scan_batches, config, group)
    scan = jax.jit(program, static_argnums=0)
    in_place = jax.jit(program, static_argnums=0, donate_argnums=(1, 2))
    plan = EpochPlan(config, rows, group, sampler or shuffled, scan, in_place, make_probes(config))

    @typechecked
    def train_epoch(state: TrainState, inputs: Any, labels: Any) -> tuple[TrainState, Log]:
        reveal_plan(train_epoch, plan, state, inputs, labels)
        examples = as_examples(inputs, labels)
        with override_caller_mesh(layout, state):
            check_labels(loss, shard(layout, state), examples.inputs, examples.labels)
            return run(state, examples)

    def run(state: TrainState, examples: Examples) -> tuple[TrainState, Log]:
        part_way = not options.is_traced(state.position) and state.position.any()
        if part_way or isinstance(examples.inputs, Stream):
            logs = []
            for chunk in train_in_chunks(plan, state, examples):
                state = chunk.state
                logs.append(chunk.log)
            return state, jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *logs)
        state, batches = draw_batches(plan, state, examples)
        check_sampled(plan, batches, examples.size)
        batch_range = BatchRange(np.arange(len(batches.mask)) + 1, batches.indices, batches.mask)
        accumulator, data = shard(layout, (empty_accumulator(state, group), examples[:2]))
        # Under tracing the scan cannot start part-way, so such a state counts as bad input.
        feasible = batches.feasible & (state.position == 0)
        state, _, log = scan(examples.size, state, accumulator, batch_range, data, feasible)
        return state, log

    return train_epoch
