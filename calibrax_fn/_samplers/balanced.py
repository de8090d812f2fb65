"""Batches with a set number of examples from each of their classes.

A batch has `batch_size / per_class` slots, each for one class. An epoch is drawn in three steps:
each class gets a share of all slots in proportion to its size; the shares are spread over the
batches so that no batch holds a class twice; and each slot takes the next `per_class` examples from
its class's shuffled list.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PyTree

from calibrax_fn._contract import options
from calibrax_fn._contract.keys import mappable
from calibrax_fn._contract.labels import distinct_labels
from calibrax_fn._contract.placement import varying_like
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key, Labels, Size
from calibrax_fn._samplers.batches import Batches, Sampler


@typechecked
def class_balanced(per_class: Size = 4, *, distractors: Size = 0) -> Sampler:
    """A sampler whose batches hold exactly `batch_size / per_class` distinct classes.

    Classes are drawn in proportion to their size, but each is in a batch at most once. So a class
    with more than `per_class / batch_size` of the examples shows only part of them in an epoch,
    and the others are repeated. A class with fewer than `per_class` examples is padded, and the
    padding is masked.

    With `distractors`, that many rows of each batch are examples whose class has no other, and the
    rest are shared out among the larger classes. They are negatives for every row, which teaches a
    loss such as gSAP to give unknown queries low scores.

    >>> labels = jnp.arange(12) % 3
    >>> batches = cfn.class_balanced(2)(jax.random.key(0), labels, size=12, batch_size=4)
    >>> [len(set(row)) for row in labels[batches.indices].tolist()]
    [2, 2, 2]
    """
    rows = options.size("per_class", per_class)
    num_distractors = options.at_least(0)("distractors", distractors)

    less = f" less the {num_distractors} distractors" if num_distractors else ""

    @typechecked
    def sampler(key: Key, labels: Labels, *, size: Size, batch_size: Size) -> Batches:
        slots, spare = divmod(options.size("batch_size", batch_size) - num_distractors, rows)
        if spare or slots < 1:
            raise ValueError(f"`per_class` ({rows}) must divide `batch_size` ({batch_size}){less}.")
        if size != len(labels):
            raise ValueError(f"`size` is {size}, but there are {len(labels)} labels.")
        classes = len(labels)
        if not options.is_traced(labels):
            counts = np.unique(labels, return_counts=True)[1]
            classes, singles = (counts > bool(num_distractors)).sum(), (counts == 1).sum()
            if singles < num_distractors:
                raise ValueError(
                    f"Each batch needs {num_distractors} distractors, but only {singles} examples "
                    "have a label of their own."
                )
        if classes < slots:
            raise ValueError(
                f"A batch of {batch_size} with {rows} per class needs {slots} classes, but the "
                f"labels have no more than {classes}: lower `batch_size` or raise `per_class`."
            )
        return _balanced(key, distinct_labels(labels), slots, rows, num_distractors)

    return sampler


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _balanced(
    key: Key, labels: Integer[Array, "size"], slots: int, per_class: int, distractors: int
) -> Batches:
    size = len(labels)
    batches = -(-size // (slots * per_class + distractors))
    order_key, class_key, quota_key, spread_key = jax.random.split(mappable(key), 4)

    # Sorts are slow, so a single one shuffles the classes, and the examples within each.
    class_keys = jax.vmap(jax.random.fold_in, (None, 0))(class_key, labels.astype(jnp.uint32))
    draws = jax.vmap(jax.random.bits)(class_keys), labels, jax.random.bits(order_key, (size,))
    _, grouped, _, order = jax.lax.sort((*draws, jnp.arange(size)), num_keys=3)
    # The number of classes is not static, so there is room for one per example; the rest are empty.
    starts = jnp.flatnonzero(
        jnp.append(True, grouped[1:] != grouped[:-1]), size=size, fill_value=size
    )
    counts = jnp.diff(starts, append=size)

    # Distractors take turns, in the classes' shuffled order.
    singles = (counts == 1).sum()
    turns = jnp.arange(batches * distractors).reshape(batches, distractors) % jnp.maximum(
        singles, 1
    )
    distractor_rows = order[starts[jnp.flatnonzero(counts == 1, size=size)[turns]]]
    counts = jnp.where(counts > 1, counts, 0) if distractors else counts

    demand = jnp.where(counts > 0, jnp.maximum(counts, per_class), 0).astype(jnp.float32)
    quotas = _apportion(quota_key, demand / per_class, batches * slots, batches)
    entries = jnp.arange(batches * slots)
    slot_classes = jnp.repeat(jnp.arange(size), quotas, total_repeat_length=len(entries))
    occurrences = entries - (jnp.cumsum(quotas) - quotas)[slot_classes]
    assignment = _spread_over_batches(spread_key, slot_classes.reshape(slots, batches))

    chosen_class, occurrence = (
        slot_classes[assignment][..., None],
        occurrences[assignment][..., None],
    )
    place = jnp.arange(per_class)[None, None]
    indices = order[
        starts[chosen_class]
        + (occurrence * per_class + place) % jnp.maximum(counts[chosen_class], 1)
    ]
    mask = place < counts[chosen_class]
    return Batches(
        jnp.concatenate([indices.reshape(batches, -1), distractor_rows], 1),
        jnp.concatenate([mask.reshape(batches, -1), jnp.ones_like(distractor_rows, bool)], 1),
        ((counts > 0).sum() >= slots) & (singles >= distractors),
    )


def _apportion(
    key: Key, demand: Float[Array, "classes"], total: int, limit: int
) -> Integer[Array, "classes"]:
    """Whole shares of `total` in proportion to `demand`, rounded at random, none above `limit`."""
    offset = jax.random.uniform(key, demand.shape, demand.dtype)

    def halve(_: Any, bounds: PyTree) -> PyTree:
        low, high = bounds
        rate = (low[0] + high[0]) / 2
        # Computed once: a second copy might round another way, and the total would be off by one.
        shares = jnp.minimum(jnp.floor(rate * demand + offset), limit).astype(int)
        shares = jax.lax.optimization_barrier(shares)
        enough = shares.sum(dtype=demand.dtype) >= total
        choose = functools.partial(jnp.where, enough)
        return jax.tree.map(choose, (low, (rate, shares)), ((rate, shares), high))

    start = (
        (jnp.float32(0), jnp.zeros(len(demand), int)),
        (jnp.float32(limit), limit * (demand > 0).astype(int)),
    )
    (_, low), (_, high) = jax.lax.fori_loop(0, 64, halve, varying_like(start, (demand, offset)))
    # The two rates are neighbouring floats. The classes that differ between them fill the rest.
    extra = jnp.minimum(jnp.cumsum(high - low), total - low.sum())
    return low + jnp.diff(extra, prepend=0)


def _spread_over_batches(
    key: Key, slot_classes: Integer[Array, "slots batches"]
) -> Integer[Array, "batches slots"]:
    """Permute each slot's classes over the batches at random, with no class twice in a batch.

    Returns indices into the flattened `slot_classes`. A class's entries are consecutive, and no
    more than the batches. So the only clash is with a class that continues from the previous slot,
    and its entries choose first among the batches that do not hold it yet.
    """
    slots, batches = slot_classes.shape

    def fill_slot(previous: Array, slot: tuple[Array, Array]) -> tuple[Array, Array]:
        key, classes = slot
        first, second = jax.random.bits(key, (2, batches))
        rank = jnp.argsort(jnp.lexsort((first, previous == classes[0])))
        later = rank >= (classes == classes[0]).sum()
        entry_of_batch = jnp.argsort(jnp.lexsort((second, later)))
        return classes[entry_of_batch], entry_of_batch

    no_class = jnp.full_like(slot_classes[0], -1)
    assignment = jax.lax.scan(fill_slot, no_class, (jax.random.split(key, slots), slot_classes))[1]
    return assignment.T + batches * jnp.arange(slots)[None]
