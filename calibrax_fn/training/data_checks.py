"""Naming what is wrong with the data while it is concrete. Under `jit` it could only be NaN."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Integer, PyTree

from calibrax_fn._contract.options import is_traced
from calibrax_fn._contract.types import Where
from calibrax_fn.losses.calling import call_loss
from calibrax_fn.losses.params import table_sizes
from calibrax_fn.losses.traits import Traits
from calibrax_fn.samplers.batches import Batches
from calibrax_fn.training.examples import fetch, named_leaves, take
from calibrax_fn.training.forward import forward
from calibrax_fn.training.state import TrainState, unpacked

_FEW_POSITIVES = 0.05


def check_finite(inputs: PyTree, labels: PyTree, rows: np.ndarray | None = None) -> None:
    """Refuse data that holds NaN or infinity. `rows` says which examples these are, if not all."""
    for name, leaf in named_leaves(inputs, labels):
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            bad = np.flatnonzero(~_finite_examples(leaf))
            if bad.size:
                first = bad[0] if rows is None else rows[bad[0]]
                raise ValueError(f"{name} holds NaN or infinity, in example {first}.")


@jax.jit
def _finite_examples(leaf: jax.Array) -> jax.Array:
    return jnp.isfinite(leaf).all(tuple(range(1, leaf.ndim)))


def _class_labels(labels: PyTree) -> list[Integer[np.ndarray, "size"]]:
    leaves = jax.tree.leaves(labels)
    return [np.asarray(x) for x in leaves if x.ndim == 1 and jnp.issubdtype(x.dtype, jnp.integer)]


def check_labels(
    loss: Callable[..., Any], state: TrainState, inputs: PyTree, labels: PyTree, where: Where = None
) -> None:
    """Let the loss refuse a label outside its table of classes.

    Only the loss knows which labels meet which table. So if any label lies outside any table, the
    loss is traced, not run, on the concrete extremes.
    """
    classes = min(table_sizes(state.loss_params), default=None)
    if classes is None or any(map(is_traced, jax.tree.leaves((labels, where)))):
        return
    for leaf in _class_labels(labels):
        kept = np.arange(len(leaf)) if where is None else np.flatnonzero(where)
        if kept.size and (leaf[kept].min() < 0 or leaf[kept].max() >= classes):
            rows = kept[[leaf[kept].argmin(), leaf[kept].argmax()]]
            extremes = take(jax.tree.map(np.asarray, labels), rows)

            def trial(state: TrainState, batch: PyTree, labels: PyTree = extremes) -> None:
                emb = forward(state, state.model, batch, state.key, inference=True)[0]
                call_loss(loss, unpacked(state.loss_params), emb, labels, state.key, None)

            jax.eval_shape(trial, state, fetch(inputs, rows))


def check_batches(traits: Traits, batches: Batches, labels: PyTree) -> None:
    """Refuse batches that the loss cannot take, and warn of ones that it cannot learn from."""
    indices, mask = np.asarray(batches.indices), np.asarray(batches.mask)
    if not isinstance(labels, jax.Array | np.ndarray) or not _class_labels(labels):
        return
    classes = np.unique(labels, return_inverse=True)[1]
    in_batch = classes[indices] * len(indices) + np.arange(len(indices))[:, None]
    sizes = np.unique(in_batch[mask], return_counts=True)[1]
    if traits.max_positives is not None and sizes.max() - 1 > traits.max_positives:
        raise ValueError(
            f"A batch gives an anchor {sizes.max() - 1} positives, but the miner has "
            f"`max_positives={traits.max_positives}`: raise it, or use `class_balanced`."
        )
    paired = sizes[sizes > 1].sum() / sizes.sum()
    if traits.pairwise and paired < _FEW_POSITIVES:
        warnings.warn(
            f"Only {paired:.1%} of the rows have a positive in their batch, so a pair loss has "
            "little to learn from. Pass `sampler=class_balanced(...)` to `make_train_epoch`.",
            stacklevel=2,
        )
