"""Gradient caching: a loss on the whole batch, with activations for one micro-batch at a time.

The model runs over the micro-batches under `jax.checkpoint`, which keeps only their embeddings. The
backward pass then runs each one again, with the same keys, once the loss has given its embeddings'
gradient. Gao et al., "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup",
2021.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract.options import jit_is_off
from calibrax_fn._contract.placement import split_along
from calibrax_fn._contract.types import Key
from calibrax_fn._losses.params.marks import roles, unfreeze

_REFUSAL = (
    "With `micro_batch_size` the model must treat each example on its own, but this one {}, as "
    "BatchNorm does, and would see only part of the batch. Use GroupNorm or LayerNorm, or `freeze` "
    "those layers (with your own `apply`, their `model_state`)."
)


def in_micro_batches(
    run: Callable[[Any, PyTree, Key], tuple[PyTree, Any]],
    model_state: PyTree,
    batch: PyTree,
    key: Key,
    micro_batch_size: int,
) -> PyTree:
    """The embeddings of `run(model_state, batch, key)`, computed one micro-batch at a time."""
    size = len(jax.tree.leaves(batch)[0])
    count = -(-size // micro_batch_size)
    # Every `count`-th example, so that each micro-batch has rows on every device of a mesh.
    rows = np.arange(size + -size % count).reshape(-1, count).T % size

    def one(part: tuple[PyTree, Key]) -> PyTree:
        try:
            emb, new_state = run(unfreeze(model_state), split_along(part[0], 0), part[1])
        except NameError as error:
            if "axis name" not in str(error):
                raise
            raise ValueError(_REFUSAL.format("takes statistics over the batch")) from error
        old, new = map(jax.tree.leaves, (model_state, new_state))
        leaves = zip(old, new, roles(model_state), strict=True)
        if not all(a is b or role.frozen for a, b, role in leaves):
            raise ValueError(_REFUSAL.format("updates its state"))
        return emb

    parts = jax.tree.map(lambda x: x[rows], batch), jax.random.split(key, count)
    # With `jit` off the model should see concrete values, which it would not under a checkpoint.
    stacked = jax.lax.map(one if jit_is_off() else jax.checkpoint(one), parts)  # pyright: ignore[reportPrivateImportUsage]
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:size], stacked)
