"""The default way to run a model: an Equinox module that takes one example."""

import inspect
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from calibrax_fn._contract.types import Key


def apply_equinox(
    model: Any, model_state: Any, batch: PyTree, key: Key, *, inference: bool
) -> tuple[PyTree, Any]:
    """Map the model over the batch under the axis name `"batch"`, with a key for each example."""
    model = eqx.nn.inference_mode(model) if inference else model
    parameters = inspect.signature(model).parameters
    takes_key = "key" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def one(example: PyTree, key: Key, state: Any) -> tuple[PyTree, Any]:
        keywords = {"key": key} if takes_key else {}
        if state is None:
            return model(example, **keywords), None
        if "state" in parameters:
            return model(example, state=state, **keywords)
        return model(example, state, **keywords)

    keys = jax.random.split(key, len(jax.tree.leaves(batch)[0]))
    mapped = jax.vmap(one, in_axes=(0, 0, None), out_axes=(0, None), axis_name="batch")
    return mapped(batch, keys, model_state)


def needs_state(model: Any) -> bool:
    """Whether any layer keeps state."""

    def is_index(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    return any(map(is_index, jax.tree.leaves(model, is_leaf=is_index)))
