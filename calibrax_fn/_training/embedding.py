"""Embedding a data set."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._backend.threads import in_threads
from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn._training.inputs.examples import as_examples, fetch
from calibrax_fn._training.inputs.streams import Stream
from calibrax_fn._training.model.forward import forward
from calibrax_fn._training.model.mixed_precision import check_compute_dtype
from calibrax_fn._training.sharding.layout import Layout, layout_of, shard, use_mesh
from calibrax_fn._training.state import TrainState


@typechecked
def embed(
    state: TrainState,
    inputs: Any,
    *,
    batch_size: Size = 256,
    compute_dtype: Any = None,
    progress: bool = True,
) -> Any:
    """The embeddings of `inputs` as the model returns them: in inference mode, a batch at a time.

    `inputs` may be a `stream`. A state that was trained on a mesh embeds on that mesh. A bar shows
    if it takes long.

    >>> key = jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optax.sgd(1), key=key)
    >>> cfn.embed(state, jnp.ones((1000, 3))).shape
    (1000, 2)
    """
    (inputs, _, count), layout = as_examples(inputs), layout_of(state.step)
    run = functools.partial(_embed_batch, layout, check_compute_dtype(compute_dtype), state)
    size = min(options.size("batch_size", batch_size), count)
    if isinstance(inputs, Stream):
        if count == 0:
            raise ValueError("`inputs` holds no examples.")
        workers = inputs.num_workers
    else:
        # Batches are cut on the host from arrays that are spread over devices.
        inputs, workers = jax.tree.map(lambda x: np.asarray(x) if _is_spread(x) else x, inputs), 0
    if count == 0:
        return run(inputs)
    # The last batch repeats the last example, so that all share one compiled program.
    rows = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
    parts = []
    with progress_bar(len(rows), "batch", progress) as bar:
        for batch in in_threads(functools.partial(fetch, inputs), rows, workers):
            # Waiting for the batch before keeps the loader from running far ahead of the device.
            jax.block_until_ready(parts[-1:])
            parts.append(jax.tree.map(_on_one_device if layout.mesh else lambda x: x, run(batch)))
            bar.update()
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:count], *parts)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _embed_batch(layout: Layout, compute_dtype: Any, state: TrainState, inputs: PyTree) -> PyTree:
    with use_mesh(layout):
        emb, _ = forward(
            state, state.model, inputs, state.key, inference=True, compute_dtype=compute_dtype
        )
        return shard(layout, emb)


def _is_spread(leaf: Any) -> bool:
    concrete = isinstance(leaf, jax.Array) and not options.is_traced(leaf)
    return concrete and len(leaf.sharding.device_set) > 1


def _on_one_device(replicated: jax.Array) -> jax.Array:
    """This process's own copy, so that what follows needs no other process."""
    return jnp.asarray(np.asarray(replicated))
