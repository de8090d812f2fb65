"""Running the model of a state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Key, Size, typechecked
from calibrax_fn.losses.freezing import map_frozen, unfreeze
from calibrax_fn.training.examples import example_count, take
from calibrax_fn.training.state import TrainState, unpacked


def forward(
    state: TrainState, model: PyTree, inputs: PyTree, key: Key, *, inference: bool
) -> tuple[PyTree, PyTree]:
    """Run `model` on a batch. Its frozen parts are in inference mode, so they keep their state."""
    model = map_frozen(eqx.nn.inference_mode, unpacked(model))
    model_state = unfreeze(unpacked(state.model_state))
    return state.apply(model, model_state, inputs, key, inference=inference)


@jax.jit
def embed_batch(state: TrainState, inputs: PyTree) -> PyTree:
    """The embeddings of one batch, in inference mode."""
    return forward(state, state.model, inputs, state.key, inference=True)[0]


@typechecked
def embed(state: TrainState, inputs: Any, *, batch_size: Size = 256) -> Any:
    """The embeddings of `inputs` as the model returns them: in inference mode, a batch at a time.

    >>> key = jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optax.sgd(1), key=key)
    >>> cfn.embed(state, jnp.ones((1000, 3))).shape
    (1000, 2)
    """
    count = example_count(inputs)
    size = min(options.size("batch_size", batch_size), count)
    if count == size:
        return embed_batch(state, inputs)
    # The last batch repeats the last example, so that all share one compiled program.
    rows = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    parts = [embed_batch(state, take(inputs, batch)) for batch in rows]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:count], *parts)
