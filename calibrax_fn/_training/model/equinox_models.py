"""The default way to run a model: an Equinox module that takes one example."""

import inspect
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from calibrax_fn._contract.keys import mappable
from calibrax_fn._contract.types import Key
from calibrax_fn._losses.transforms.traits import declares, passes_options_on


def apply_equinox(
    model: Any, model_state: Any, batch: PyTree, key: Key, *, inference: bool
) -> tuple[PyTree, Any]:
    """Map the model over the batch under the axis name `"batch"`, with a key for each example."""
    return apply_keyed(model, model_state, with_keys(batch, key), inference, "batch")


def with_keys(batch: PyTree, key: Key) -> tuple[PyTree, Any]:
    """Each example with a key of its own, which stays the same however the batch is split."""
    return batch, jax.random.split(mappable(key), len(jax.tree.leaves(batch)[0]))


def apply_keyed(
    model: Any, model_state: Any, keyed: tuple[PyTree, Any], inference: bool, axis_name: str | None
) -> tuple[PyTree, Any]:
    """Map the model over the result of `with_keys`."""
    model = eqx.nn.inference_mode(model) if inference else model
    takes_key = declares(model, "key") or passes_options_on(model)
    # In training a default stands, since `False` would also switch on the layers that are frozen.
    flag = inspect.signature(model).parameters.get("inference")
    mode = {"inference": inference} if flag and (inference or flag.default is flag.empty) else {}

    def one(example: PyTree, key: Key, state: Any) -> tuple[PyTree, Any]:
        keywords = mode | ({"key": key} if takes_key else {})
        if state is None:
            return model(example, **keywords), None
        if declares(model, "state"):
            return model(example, state=state, **keywords)
        return model(example, state, **keywords)

    mapped = jax.vmap(one, in_axes=(0, 0, None), out_axes=(0, None), axis_name=axis_name)
    return mapped(*keyed, model_state)


def needs_state(model: Any) -> bool:
    """Whether any layer keeps state."""

    def is_index(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    return any(map(is_index, jax.tree.leaves(model, is_leaf=is_index)))
