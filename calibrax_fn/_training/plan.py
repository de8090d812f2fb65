"""The configuration of an epoch, how `fit` recovers it, and the batches that it draws.

`fit` is given only a function, which may be jitted or wrapped by the user. To check a run before it
starts, `fit` traces that function with a marked state. The epoch inside recognises the mark, and
raises an exception that carries its configuration out through any wrappers.
"""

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
from calibrax_fn._training.step import Log, StepConfig


class EpochPlan(NamedTuple):
    """The options of `make_train_epoch`, and the programs compiled from them."""

    config: StepConfig
    batch_size: int
    accumulation_steps: int
    sampler: Sampler
    scan: Callable[..., tuple[TrainState, PyTree, Log]]
    scan_in_place: Callable[..., tuple[TrainState, PyTree, Log]]  # Donates its state.
    probes: Probes


class FoundEpoch(NamedTuple):
    """What `find_plan` learns about the function that `fit` was given."""

    plan: EpochPlan | None  # None if it does not call an epoch from `make_train_epoch`.
    examples: Examples  # The data as it reaches that epoch, after any wrapper.
    is_unwrapped: bool  # At most `jit` is around it, so `fit` may run it in chunks.
    keeps_lengths: bool = False  # Whether the loss uses embeddings without normalising them.


class _PlanFound(BaseException):
    """Carries a plan out through any wrapper, past its `except Exception`."""


def _search_marker(*_: Any, **__: Any) -> None:
    """The `apply` that marks a state. Being static, it makes `jit` trace again, past its cache."""
    raise _PlanFound


def reveal_plan(
    function: Any, plan: EpochPlan, state: TrainState, inputs: Any, labels: Any
) -> None:
    """Hand the plan to `find_plan`, if that is the caller. An epoch calls this first."""
    if state.apply is _search_marker:
        raise _PlanFound(function, plan, inputs, labels)


def find_plan(train_epoch: Callable[..., Any], state: TrainState, examples: Examples) -> FoundEpoch:
    """Call `train_epoch` as far as the start of the epoch inside it. No step is taken."""
    function = unjitted(train_epoch)
    # Counters stay concrete, for a wrapper that reads them.
    zeros = dict.fromkeys(("epoch", "step", "position"), np.zeros((), np.int32))

    def search(state: TrainState) -> None:
        # What a wrapper computes from the data alone stays concrete, so that it can be checked.
        with jax.ensure_compile_time_eval():
            function(dataclasses.replace(state, apply=_search_marker, **zeros), *examples[:2])

    try:
        attempt(lambda: jax.eval_shape(search, state))
    except _PlanFound as reached:
        if reached.args:
            inner, plan, *data = reached.args
            is_abstract = any(map(is_traced, jax.tree.leaves(data)))
            return FoundEpoch(
                plan,
                examples if is_abstract else as_examples(*data),
                unjitted(train_epoch) is inner,
            )
    return FoundEpoch(None, examples, is_unwrapped=False)


def draw_batches(
    plan: EpochPlan, state: TrainState, examples: Examples
) -> tuple[TrainState, Batches]:
    """The state, sharded and with its key advanced, and all batches of its current epoch."""
    check_tables(plan.config.layout, state.loss_params)
    state = shard(plan.config.layout, state)
    key, order_key = _epoch_keys(state.key, state.order_key, state.position)
    batches = sample_batches(plan, order_key, examples)
    return dataclasses.replace(state, key=key, order_key=order_key), batches


def sample_batches(plan: EpochPlan, key: Any, examples: Examples) -> Batches:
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


def check_sampled(plan: EpochPlan, batches: Batches, size: int) -> None:
    """Refuse concrete batches that point past the data, or mask rows for a loss with no `where`."""
    if not is_traced(batches.indices):
        indices = np.asarray(batches.indices)
        if indices.min() < 0 or indices.max() >= size:
            raise ValueError(f"The sampler gave indices outside the {size} examples.")
    if not is_traced(batches.mask):
        masks = np.asarray(batches.mask)
        partial = masks[~masks.all(1)]
        only_padding = not len(partial) or (partial == last_mask(size, plan.batch_size)).all()
        if not only_padding and not traits_of(plan.config.loss).masks:
            raise ValueError(
                "The sampler masks rows, as it does for a class with fewer than `per_class` "
                "examples, but the loss, or a part of it, has no keyword `where`."
            )


@jax.jit
def _epoch_keys(key: Any, order_key: Any, position: jax.Array) -> tuple[Any, Any]:
    """New keys at the start of an epoch, and the same ones part-way."""
    rest, drawn = jax.random.split(key)
    return jax.lax.select(position == 0, rest, key), jax.lax.select(position == 0, drawn, order_key)
