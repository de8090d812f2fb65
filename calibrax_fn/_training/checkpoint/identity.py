"""Telling whether a call of `fit` continues the run in its folder, or is another run.

Each checkpoint holds a record of the run: fingerprints of the data, and of what the model, the loss
and the optimiser compute on fixed inputs. These are compared with a tolerance, so a run survives
another machine, a new JAX and a refactoring. docs/checkpoints.md lists the parts of the record.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
import numpy as np

from calibrax_fn._contract.facts import attempt
from calibrax_fn._losses.params.marks import unmarked
from calibrax_fn._training.checkpoint.fingerprints import are_close, digest, fingerprint
from calibrax_fn._training.checks.probes import loss_values, optimizer_response
from calibrax_fn._training.inputs.examples import Examples, fetch, fixed_sample, is_class_labels
from calibrax_fn._training.inputs.streams import Stream, whole_columns
from calibrax_fn._training.monitoring import Monitor
from calibrax_fn._training.plan import EpochPlan, FoundEpoch, sample_batches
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

PROBE_EXAMPLES = 8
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
    found: FoundEpoch, examples: Examples, state: TrainState, epochs: int, monitor: Monitor | None
) -> RunDescription:
    """Probe the data, the sampler and the optimiser now, and the model and the loss on demand."""
    fixed = _fixed_parts(found, examples, state)
    fixed |= {"epochs": epochs, "monitor": monitor and [monitor.name, monitor.mode]}
    return RunDescription(fixed, _parts_with_weights(found))


def _fixed_parts(found: FoundEpoch, examples: Examples, state: TrainState) -> Record:
    """A part that cannot be probed is `None` or left out."""
    labels = jax.tree.map(
        lambda x: np.asarray(x, np.int64) if is_class_labels(x) else x, examples.labels
    )
    record = {"inputs": _inputs(examples), "labels": fingerprint(labels)}
    if (plan := found.plan) is None:
        return record
    with override_caller_mesh(plan.config.layout, state):
        key = jax.random.key(0, impl="threefry2x32")
        batches = sample_batches(plan, key, found.examples)
    return record | {
        "batch_size": plan.batch_size,
        "accumulation_steps": plan.accumulation_steps,
        "sampler": digest((batches.indices, batches.mask)),
        "optimizer": attempt(lambda: _optimizer(plan, state)),
    }


def _inputs(examples: Examples) -> Record:
    """Fingerprint arrays whole, but only a few examples of a stream that loads them one by one."""
    inputs = examples.inputs
    whole = whole_columns(inputs) if isinstance(inputs, Stream) else inputs
    return {
        "size": examples.size,
        "sample": fingerprint(fetch(inputs, fixed_sample(examples.size, _STREAM_ROWS))),
        "all": None if whole is None else fingerprint(whole),
    }


def _optimizer(plan: EpochPlan, state: TrainState) -> Record:
    response = optimizer_response(plan.probes, split_params(state.model, state.loss_params)[0])
    curve = np.nan_to_num(response[:, 0].sum(1))
    return {"curve": curve.tolist(), "peak": np.nan_to_num(response[curve.argmax()]).tolist()}


def _parts_with_weights(found: FoundEpoch) -> Callable[[TrainState], Record]:
    if (plan := found.plan) is None:
        return lambda _: {}
    inputs, labels, size = found.examples
    sample = jax.device_get(fetch(inputs, fixed_sample(size, PROBE_EXAMPLES)))

    def describe(state: TrainState) -> Record:
        with override_caller_mesh(plan.config.layout, state):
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

    The initial state is built anew each time a script runs, perhaps with other rounding, so it gets
    a fingerprint. A later state was loaded or returned by `fit`, so an exact hash will do.
    """
    leading = jax.tree.map(_leading_rows, unmarked(dataclasses.replace(state, remainders=None)))
    first = epoch_and_position(state) == (0, 0)
    return {
        checkpoint_name(*epoch_and_position(state)): fingerprint(leading)
        if first
        else digest(leading)
    }


def _leading_rows(leaf: Any) -> Any:
    """Enough rows to tell two states apart, without gathering a whole sharded table."""
    if not leaf.ndim or len(leaf) <= _STATE_ROWS:
        rows = leaf
    elif getattr(leaf, "is_fully_replicated", True):
        return np.asarray(leaf)[:_STATE_ROWS]
    else:
        rows = leaf[:_STATE_ROWS]
    spread = not getattr(rows, "is_fully_replicated", True)
    return shard(Layout(layout_of(leaf).mesh), rows) if spread else rows


def epoch_and_position(state: TrainState) -> tuple[int, int]:
    """The epochs finished, and the batches finished of the next one."""
    return int(state.epoch), int(state.position)


def checkpoint_name(epoch: int, position: int) -> str:
    """The name of a checkpoint's folder, and of its state in the run's record."""
    return f"epoch-{epoch:06d}" + (f"-batch-{position:09d}" if position else "")


def is_own_state(record: Record, entry: Record) -> bool:
    """Whether the run has been in the state that `describe_state` gave this entry for."""
    ((name, current),) = entry.items()
    saved = record["states"].get(name)
    if saved is None:
        # Releases 0.1 and 0.2 recorded no states, so any up to their last checkpoint is accepted.
        return name <= record.get("unrecorded_until", "")
    return saved == current if isinstance(current, str) else are_close(saved, current, 1e-4)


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
        return not are_close(a, b, _TOLERANCES[name]) if name in _TOLERANCES else a != b

    return set(filter(differs, CHANGES))


def _same_inputs(a: Record, b: Record) -> bool:
    parts = [part for part in ("sample", "all") if a[part] and b[part]]
    return a["size"] == b["size"] and all(are_close(a[part], b[part], 2e-5) for part in parts)


def _same_optimizer(a: Record, b: Record, *, longer: bool) -> bool:
    """Whether the updates agree. A `longer` run may stretch a schedule, if it keeps the peak."""
    (curve, peak), (other_curve, other_peak) = ((x["curve"], np.array(x["peak"])) for x in (a, b))

    def same_peak(tolerance: float) -> bool:
        atol = tolerance * peak[:1]
        return peak.shape == other_peak.shape and bool((abs(peak - other_peak) <= atol).all())

    if np.allclose(curve, other_curve, rtol=0, atol=1e-4 * max(curve)) and same_peak(1e-4):
        return True
    scheduled = all(min(values) < 0.99 * max(values) for values in (curve, other_curve))
    return longer and scheduled and same_peak(0.03)
