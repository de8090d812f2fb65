"""Running the model of a state."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from calibrax_fn._contract.placement import split_along
from calibrax_fn._contract.types import Key
from calibrax_fn._losses.params.marks import frozen_parts, map_frozen, unfreeze
from calibrax_fn._training.model.equinox_models import apply_equinox, apply_keyed, with_keys
from calibrax_fn._training.model.micro_batches import in_micro_batches
from calibrax_fn._training.model.mixed_precision import cast_floats, explaining_mixed_dtypes
from calibrax_fn._training.state import TrainState, unpacked


def forward(
    state: TrainState,
    model: PyTree,
    inputs: PyTree,
    key: Key,
    *,
    inference: bool,
    compute_dtype: Any = None,
    micro_batch_size: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Run `model` on a batch. Its frozen parts are in inference mode, so they keep their state."""
    frozen = frozen_parts(model)
    model = map_frozen(eqx.nn.inference_mode, unpacked(model))
    model_state, inputs = unpacked(state.model_state), split_along(inputs, 0)
    is_split = micro_batch_size is not None and len(jax.tree.leaves(inputs)[0]) > micro_batch_size
    # Keys drawn for the whole batch give dropout the same masks with or without micro-batches.
    keyed = is_split and state.apply is apply_equinox

    def run(model_state: PyTree, batch: PyTree, key: Key) -> tuple[PyTree, PyTree]:
        net, batch = (
            cast_floats((model, batch), compute_dtype)
            if compute_dtype is not None
            else (model, batch)
        )
        with explaining_mixed_dtypes(compute_dtype):
            if keyed:
                emb, model_state = apply_keyed(net, model_state, batch, inference, None)
            else:
                emb, model_state = state.apply(net, model_state, batch, key, inference=inference)
        return cast_floats(emb, "float32") if compute_dtype is not None else emb, model_state

    if micro_batch_size is None or not is_split:
        emb, new_state = run(unfreeze(model_state), inputs, key)
        if isinstance(model_state, eqx.nn.State) and isinstance(new_state, eqx.nn.State):
            # A model may switch its layers to training mode itself.
            new_state = new_state.update(model_state.substate(unpacked(frozen)))
        return emb, new_state
    batch = with_keys(inputs, key) if keyed else inputs
    return in_micro_batches(run, model_state, batch, key, micro_batch_size), model_state
