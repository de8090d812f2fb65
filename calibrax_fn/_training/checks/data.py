"""Checks of the data while it is concrete. Under `jit`, bad data could only show as NaN."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract.facts import Facts
from calibrax_fn._contract.options import is_traced
from calibrax_fn._contract.types import Where
from calibrax_fn._losses.params.containers import table_sizes
from calibrax_fn._losses.transforms.calling import call_loss
from calibrax_fn._samplers.batches import Batches
from calibrax_fn._training.inputs.examples import fetch, is_class_labels, named_leaves, take
from calibrax_fn._training.model.forward import forward
from calibrax_fn._training.state import TrainState, unpacked

_ALMOST_NONE, _MOST_UNSEEN = 0.05, 0.2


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
    for leaf in map(np.asarray, filter(is_class_labels, jax.tree.leaves(labels))):
        kept = np.arange(len(leaf)) if where is None else np.flatnonzero(where)
        if kept.size and (leaf[kept].min() < 0 or leaf[kept].max() >= classes):
            rows = kept[[leaf[kept].argmin(), leaf[kept].argmax()]]
            extremes = take(jax.tree.map(np.asarray, labels), rows)

            def trial(state: TrainState, batch: PyTree, labels: PyTree = extremes) -> None:
                emb = forward(state, state.model, batch, state.key, inference=True)[0]
                params = unpacked(state.loss_params)
                call_loss(loss, params, emb, labels, state.key, None, optimizer_step=state.step)

            jax.eval_shape(trial, state, fetch(inputs, rows))


def check_batches(facts: Facts, batches: Batches, labels: PyTree) -> None:
    """Refuse batches that the loss cannot take, and warn of ones that it cannot learn from."""
    if not is_class_labels(labels):
        return
    indices, mask = np.asarray(batches.indices), np.asarray(batches.mask)
    count, batch_size = indices.shape
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # Each (class, batch) pair that occurs, as `class * count + batch`, and its number of rows.
    pairs, sizes = np.unique(
        (classes[indices] * count + np.arange(count)[:, None])[mask], return_counts=True
    )
    max_positives = min(
        filter(None, (fact.get("max_positives") for fact in facts)), default=batch_size
    )
    if sizes.max() - 1 > max_positives:
        raise ValueError(
            f"A batch gives an anchor {sizes.max() - 1} positives, but the miner has "
            f"`max_positives={max_positives}`: raise it, or use `class_balanced`."
        )
    # The rows that each pair loss compares: one set with itself, or with a reference set.
    sides = [fact["sides"] for fact in facts if fact.get("sides")]
    with_positives = sizes[sizes > 1].sum() / sizes.sum()
    if [batch_size] in sides and with_positives < _ALMOST_NONE:
        warnings.warn(
            f"Only {with_positives:.1%} of the rows have a positive in their batch, so a pair "
            "loss has little to learn from. Pass `sampler=class_balanced(...)` to "
            "`make_train_epoch`.",
            stacklevel=2,
        )
    with_negatives = (np.bincount(pairs % count, minlength=count) > 1).mean()
    in_batch_negatives = any(len(set(rows)) == 1 for rows in sides)
    if (in_batch_negatives and with_negatives < _ALMOST_NONE) or (facts and len(class_sizes) == 1):
        warnings.warn(
            f"Only {with_negatives:.0%} of the batches hold two classes, so the loss has no "
            "negatives to learn from. Check that the labels differ, and that `per_class` is below "
            "`batch_size`.",
            stacklevel=2,
        )
    drawn = np.bincount(classes[np.unique(indices[mask])], minlength=len(class_sizes))
    in_every_batch = np.bincount(pairs // count, minlength=len(class_sizes)) == count
    left_out = (class_sizes - drawn)[in_every_batch & (drawn <= class_sizes / 2)].sum()
    if left_out >= _MOST_UNSEEN * len(classes):
        warnings.warn(
            f"The sampler leaves {left_out / len(classes):.0%} of the rows unseen in each epoch. "
            f"The largest class has {class_sizes.max() / len(classes):.0%} of the rows, but "
            "`class_balanced` puts a class in a batch at most once. Raise `per_class`, use the "
            "default sampler, or train on a part of that class.",
            stacklevel=2,
        )
