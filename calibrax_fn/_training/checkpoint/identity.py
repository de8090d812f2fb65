"""What a run is: the record in its checkpoints, and how a call of `fit` differs from it.

The record holds what things compute, not how they are written, and is compared with a tolerance.
So it survives another machine, a new JAX and a refactoring. docs/checkpoints.md lists its parts.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import numpy as np

from calibrax_fn._contract.facts import attempt
from calibrax_fn._losses.params.marks import unmarked
from calibrax_fn._training.checkpoint.fingerprints import alike, digest, fingerprint
from calibrax_fn._training.checks.probes import loss_values, optimizer_response
from calibrax_fn._training.inputs.examples import Examples, fetch, is_class_labels, some_rows
from calibrax_fn._training.inputs.streams import Stream, whole_columns
from calibrax_fn._training.monitoring import Monitor
from calibrax_fn._training.plan import Found, Plan, sample_batches
from calibrax_fn._training.sharding.layout import Layout, layout_of, override_caller_mesh, shard
from calibrax_fn._training.state import TrainState, split_params

Change: TypeAlias = Literal[
    "inputs",
    "labels",
    "batch_size",
    "accumulation_steps",
    "sampler",
    "augment",
    "model",
    "loss",
    "optimizer",
    "state",
    "monitor",
]
CHANGES: tuple[Change, ...] = get_args(Change)
Record: TypeAlias = dict[str, Any]

MODEL_ROWS = 8
_STREAM_ROWS = 16
_STATE_ROWS = 1024
# A part that is computed from others changes with them, which says nothing about the part itself.
_COMPUTED_FROM = {
    "sampler": {"inputs", "labels", "batch_size"},
    "augment": {"inputs"},
    "model": {"inputs", "augment"},
}
_TOLERANCES = {"labels": 2e-5, "augment": 3e-3, "model": 1e-2, "loss": 2e-4}


class RunDescription(NamedTuple):
    """What a call of `fit` records about itself."""

    fixed: Record  # The parts that training does not change.
    with_weights: Callable[[TrainState], Record]  # The parts computed with a checkpoint's weights.


def describe_run(
    found: Found, examples: Examples, state: TrainState, epochs: int, monitor: Monitor | None
) -> RunDescription:
    """Probe the data, the sampler and the optimiser now, and the model and the loss on demand."""
    fixed = _fixed_parts(found, examples, state)
    fixed |= {"epochs": epochs, "monitor": monitor and [monitor.name, monitor.mode]}
    return RunDescription(fixed, _parts_with_weights(found))


def _fixed_parts(found: Found, examples: Examples, state: TrainState) -> Record:
    """A part that cannot be probed is `None` or left out."""
    labels = jax.tree.map(
        lambda x: np.asarray(x, np.int64) if is_class_labels(x) else x, examples.labels
    )
    record = {"inputs": _inputs(examples), "labels": fingerprint(labels)}
    if (plan := found.plan) is None:
        return record
    with override_caller_mesh(plan.recipe.layout, state):
        key = jax.random.key(0, impl="threefry2x32")
        batches = sample_batches(plan, key, found.examples)
    return record | {
        "batch_size": plan.batch_size,
        "accumulation_steps": plan.group,
        "sampler": digest((batches.indices, batches.mask)),
        "optimizer": attempt(lambda: _optimizer(plan, state)),
    }


def _inputs(examples: Examples) -> Record:
    """All of arrays, but only a few examples of a stream that must load them one by one."""
    inputs = examples.inputs
    whole = whole_columns(inputs) if isinstance(inputs, Stream) else inputs
    return {
        "size": examples.size,
        "sample": fingerprint(fetch(inputs, some_rows(examples.size, _STREAM_ROWS))),
        "all": None if whole is None else fingerprint(whole),
    }


def _optimizer(plan: Plan, state: TrainState) -> Record:
    response = optimizer_response(plan.probes, split_params(state.model, state.loss_params)[0])
    curve = np.nan_to_num(response[:, 0].sum(1))
    return {"curve": curve.tolist(), "peak": np.nan_to_num(response[curve.argmax()]).tolist()}


def _parts_with_weights(found: Found) -> Callable[[TrainState], Record]:
    if (plan := found.plan) is None:
        return lambda _: {}
    inputs, labels, size = found.examples
    sample = jax.device_get(fetch(inputs, some_rows(size, MODEL_ROWS)))

    def describe(state: TrainState) -> Record:
        with override_caller_mesh(plan.recipe.layout, state):
            outputs = attempt(lambda: jax.device_get(plan.probes.model(state, sample)[:2]))
            if outputs is None:
                return {}
            batch, emb = jax.tree.map(lambda x: np.asarray(x, np.float32), outputs)
            values = attempt(lambda: loss_values(plan.probes, state, emb, labels))
        loss = None if values is None else fingerprint(list(values))
        return {"augment": fingerprint(batch), "model": fingerprint(emb), "loss": loss}

    return describe


def describe_state(state: TrainState) -> Record:
    """The entry that lets a later call recognise this state as one of the run's own.

    A first state is made again by every run of a script, perhaps with other rounding. A later one
    can only have been loaded or returned, and has the very same bits.
    """
    leading = jax.tree.map(_leading_rows, unmarked(dataclasses.replace(state, remainders=None)))
    first = moment(state) == (0, 0)
    return {moment_name(*moment(state)): fingerprint(leading) if first else digest(leading)}


def _leading_rows(leaf: Any) -> Any:
    """Enough to tell one state from another, and little to gather of a sharded table."""
    if not leaf.ndim or len(leaf) <= _STATE_ROWS:
        rows = leaf
    elif getattr(leaf, "is_fully_replicated", True):
        return np.asarray(leaf)[:_STATE_ROWS]
    else:
        rows = leaf[:_STATE_ROWS]
    spread = not getattr(rows, "is_fully_replicated", True)
    return shard(Layout(layout_of(leaf).mesh), rows) if spread else rows


def moment(state: TrainState) -> tuple[int, int]:
    """How far a run has come: its epochs, and the batches of the next."""
    return int(state.epoch), int(state.position)


def moment_name(epoch: int, position: int) -> str:
    """The name of a moment in a record, and of its checkpoint."""
    return f"epoch-{epoch:06d}" + (f"-batch-{position:09d}" if position else "")


def is_own_state(record: Record, entry: Record) -> bool:
    """Whether the run has been in the state that `describe_state` gave this entry for."""
    ((name, now),) = entry.items()
    then = record["states"].get(name)
    if then is None:
        return name <= record.get("unrecorded_until", "")
    return then == now if isinstance(now, str) else alike(then, now, 1e-4)


def differences(saved: Record, current: Record, probe_again: Callable[[], Record]) -> list[Change]:
    """The parts in which a call differs from a saved record, the state and the monitor aside.

    A source or a wrapper that augments or picks examples at random, as a torch Dataset may, gives
    other data every time. So a part that differs between two probes of this call does not count.
    """
    changed = _changed_parts(saved, current)
    causes = {name for name in changed if not _COMPUTED_FROM.get(name, set()) & changed}
    if causes & {"inputs", *_COMPUTED_FROM}:
        causes -= _changed_parts(current, probe_again())
    if "inputs" in changed and saved["inputs"]["size"] != current["inputs"]["size"]:
        causes.add("inputs")
    return [name for name in CHANGES if name in causes]


def _changed_parts(first: Record, second: Record) -> set[str]:
    """A part that either record lacks cannot differ."""

    def differs(name: str) -> bool:
        a, b = first.get(name), second.get(name)
        if a is None or b is None or name == "monitor":
            return False
        if name == "inputs":
            return not _same_inputs(a, b)
        if name == "optimizer":
            return not _same_optimizer(a, b, longer=second["epochs"] > first["epochs"])
        return not alike(a, b, _TOLERANCES[name]) if name in _TOLERANCES else a != b

    return set(filter(differs, CHANGES))


def _same_inputs(a: Record, b: Record) -> bool:
    parts = [part for part in ("sample", "all") if a[part] and b[part]]
    return a["size"] == b["size"] and all(alike(a[part], b[part], 2e-5) for part in parts)


def _same_optimizer(a: Record, b: Record, *, longer: bool) -> bool:
    """For a longer run a schedule may be stretched, if it has the same peak."""
    (curve, peak), (other_curve, other_peak) = ((x["curve"], np.array(x["peak"])) for x in (a, b))

    def same_peak(tolerance: float) -> bool:
        room = tolerance * peak[:1]
        return peak.shape == other_peak.shape and bool((abs(peak - other_peak) <= room).all())

    if np.allclose(curve, other_curve, rtol=0, atol=1e-4 * max(curve)) and same_peak(1e-4):
        return True
    scheduled = all(min(values) < 0.99 * max(values) for values in (curve, other_curve))
    return longer and scheduled and same_peak(0.03)
