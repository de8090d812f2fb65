"""What is fixed about an epoch, how `fit` finds it, and the batches that it draws."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract.facts import attempt
from calibrax_fn._contract.options import is_traced
from calibrax_fn._losses.transforms.traits import traits_of, unjitted
from calibrax_fn._samplers.batches import Batches, Sampler
from calibrax_fn._training.checks.probes import Probes
from calibrax_fn._training.inputs.examples import Examples, as_examples
from calibrax_fn._training.scanning import last_mask
from calibrax_fn._training.sharding.layout import check_tables, shard
from calibrax_fn._training.state import TrainState
from calibrax_fn._training.step import Log, Recipe


class Plan(NamedTuple):
    """All that is fixed about an epoch."""

    recipe: Recipe
    batch_size: int
    group: int
    sampler: Sampler
    scan: Callable[..., tuple[TrainState, PyTree, Log]]
    scan_in_place: Callable[..., tuple[TrainState, PyTree, Log]]  # Uses up the state it is given.
    probes: Probes


class Found(NamedTuple):
    """The epoch inside the function that `fit` was given."""

    plan: Plan | None  # None for an epoch of the user's own.
    examples: Examples  # As they reach it.
    bare: bool  # There is nothing around it but `jit`, so `fit` may run the plan itself.
    keeps_lengths: bool = False  # Its loss measures between raw embeddings, and not unit ones.


class _Reached(BaseException):
    """Carries a plan out through any wrapper, past its `except Exception`."""


def _searching(*_: Any, **__: Any) -> None:
    """The `apply` of a state that only searches. It is static, so no cached program takes it."""
    raise _Reached


def announce(function: Any, plan: Plan, state: TrainState, inputs: Any, labels: Any) -> None:
    """The first thing that an epoch does: answer `find_plan`, if that is the caller."""
    if state.apply is _searching:
        raise _Reached(function, plan, inputs, labels)


def find_plan(train_epoch: Callable[..., Any], state: TrainState, examples: Examples) -> Found:
    """Call `train_epoch` as far as the start of the epoch inside it. No step is taken."""
    function = unjitted(train_epoch)
    # Counters stay concrete, for a wrapper that reads them.
    zeros = dict.fromkeys(("epoch", "step", "position"), np.zeros((), np.int32))

    def search(state: TrainState) -> None:
        # What a wrapper computes from the data alone stays concrete, so that it can be checked.
        with jax.ensure_compile_time_eval():
            function(dataclasses.replace(state, apply=_searching, **zeros), *examples[:2])

    try:
        attempt(lambda: jax.eval_shape(search, state))
    except _Reached as reached:
        if reached.args:
            inner, plan, *data = reached.args
            hidden = any(map(is_traced, jax.tree.leaves(data)))
            return Found(
                plan, examples if hidden else as_examples(*data), unjitted(train_epoch) is inner
            )
    return Found(None, examples, bare=False)


def draw_batches(plan: Plan, state: TrainState, examples: Examples) -> tuple[TrainState, Batches]:
    """The state, placed and with its key moved on, and all batches of its current epoch."""
    check_tables(plan.recipe.layout, state.loss_params)
    state = shard(plan.recipe.layout, state)
    key, order_key = _epoch_keys(state.key, state.order_key, state.position)
    batches = sample_batches(plan, order_key, examples)
    return dataclasses.replace(state, key=key, order_key=order_key), batches


def sample_batches(plan: Plan, key: Any, examples: Examples) -> Batches:
    """What the sampler draws with this key."""
    size = examples.size
    if size == 0:
        raise ValueError("`inputs` holds no examples.")
    batches = plan.sampler(key, examples.labels, size=size, batch_size=plan.batch_size)
    wanted = -(-size // plan.batch_size), plan.batch_size
    if not batches.indices.shape == batches.mask.shape == wanted:
        raise ValueError(
            f"The sampler must give batches of shape {wanted}, but gave {batches.indices.shape}."
        )
    return batches


def check_drawn(plan: Plan, batches: Batches, size: int) -> None:
    """Refuse concrete batches that point past the data, or mask rows for a loss that cannot."""
    if not is_traced(batches.indices):
        indices = np.asarray(batches.indices)
        if indices.min() < 0 or indices.max() >= size:
            raise ValueError(f"The sampler gave indices outside the {size} examples.")
    if not is_traced(batches.mask):
        masks = np.asarray(batches.mask)
        partial = masks[~masks.all(1)]
        foreseen = not len(partial) or (partial == last_mask(size, plan.batch_size)).all()
        if not foreseen and not traits_of(plan.recipe.loss).masks:
            raise ValueError(
                "The sampler masks rows, as it does for a class with fewer than `per_class` "
                "examples, but the loss, or a part of it, has no keyword `where`."
            )


@jax.jit
def _epoch_keys(key: Any, order_key: Any, position: jax.Array) -> tuple[Any, Any]:
    """New keys at the start of an epoch, and the same ones part-way."""
    rest, drawn = jax.random.split(key)
    return jax.lax.select(position == 0, rest, key), jax.lax.select(position == 0, drawn, order_key)
