"""The folder in which `fit` keeps the checkpoints of one run, one subfolder each."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from calibrax_fn._contract.paths import local_path
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._training.checkpoint import identity, storage
from calibrax_fn._training.checkpoint.folders import CheckpointError, check_writable, locked
from calibrax_fn._training.checkpoint.identity import (
    Change,
    Record,
    RunDescription,
    checkpoint_name,
    epoch_and_position,
)
from calibrax_fn._training.checkpoint.saving import Progress, read_state, write_state
from calibrax_fn._training.checkpoint.storage import DamagedCheckpointError
from calibrax_fn._training.history import best_epoch
from calibrax_fn._training.sharding import hosts
from calibrax_fn._training.state import TrainState

_EPOCH = re.compile(r"epoch-(\d{6,})(?:-batch-(\d{9,}))?")
_WHAT_DIFFERS = {
    "labels": "`labels` (or their order or numbering)",
    "model": "`model` (what it computes from the same weights)",
    "loss": "`loss` (or its hyperparameters)",
    "optimizer": "`optimizer` (its kind, its learning rate or another setting, or what is frozen)",
    "state": "`state` (the seed or key, the first weights, or a state that this run was never in)",
}


class RunFolder(NamedTuple):
    """A folder that this call of `fit` has locked, and the description of its run."""

    path: Path
    keep_last: int | None
    run: RunDescription


class Resumed(NamedTuple):
    """Where a call of `fit` starts from, and the allowed changes that it makes to the run."""

    state: TrainState
    progress: Progress
    changes: list[Change]


@typechecked
def latest_checkpoint(checkpoint_dir: str | os.PathLike) -> Path:
    """The path of the newest intact checkpoint that `fit` wrote. Damaged ones give a warning.

    >>> cfn.latest_checkpoint("finished-run").name
    'epoch-000003'
    """
    saved = _checkpoints(local_path(checkpoint_dir))
    if not saved:
        raise FileNotFoundError(f"{checkpoint_dir} holds no checkpoints from `fit`.")
    damage = []
    for _, path in sorted(saved.items(), reverse=True):
        try:
            storage.verify(path)
        except DamagedCheckpointError as error:
            damage.append(str(error))
        else:
            if damage:
                warnings.warn(f"{' '.join(damage)} Using {path.name}.", stacklevel=2)
            return path
    raise DamagedCheckpointError(f"No checkpoint in {checkpoint_dir} is whole. {' '.join(damage)}")


@typechecked
def best_checkpoint(checkpoint_dir: str | os.PathLike) -> Path:
    """The path of the checkpoint with the best value of the metric that `fit` monitored.

    >>> cfn.best_checkpoint("finished-run").name
    'epoch-000001'
    """
    best = best_epoch(storage.read_record(latest_checkpoint(checkpoint_dir))["history"])
    if best is None:
        raise ValueError(f"No epoch in {checkpoint_dir} is marked best: pass `monitor` to `fit`.")
    return local_path(checkpoint_dir) / checkpoint_name(best, 0)


@contextlib.contextmanager
def locked_folder(checkpoint_dir: str | os.PathLike) -> Iterator[Path]:
    """The folder, locked. Its path is absolute, so that a change of directory cannot move it."""
    path = local_path(checkpoint_dir).resolve()
    storage.check_path(path)
    with hosts.failing_together():
        if path.exists() and not path.is_dir():
            raise CheckpointError(f"{path} is a file: give the run a folder of its own.")
    with locked(path / ".lock", path):
        yield path


def resume(
    folder: RunFolder,
    state: TrainState,
    allowed: Collection[Change],
    describe_again: Callable[[], RunDescription],
) -> Resumed:
    """The state and the history to continue from. A folder that holds another run is refused."""
    given_state = identity.describe_state(state)
    if jax.process_count() > 1:
        check_writable(folder.path)  # Hosts that see different checkpoints would go different ways.
    if not _checkpoints(folder.path):
        _check_empty(folder.path)
        return Resumed(state, Progress([], {}, folder.run.fixed | {"states": given_state}), [])
    latest, (history, log, saved) = read_state(latest_checkpoint(folder.path), state)
    if saved is None:
        saved = {"states": {}, "unrecorded_until": checkpoint_name(*epoch_and_position(latest))}

    def record_of(run: RunDescription) -> Record:
        return run.fixed | run.with_weights(latest)

    current = record_of(folder.run)
    changes = identity.differences(saved, current, lambda: record_of(describe_again()))
    if not identity.is_own_state(saved, given_state):
        changes.append("state")
    if _monitor_changes(saved.get("monitor"), current["monitor"], history):
        changes.append("monitor")
        history = [epoch | {"best": False} for epoch in history]
    _check_allowed(folder.path, changes, allowed)
    record = saved | folder.run.fixed | {"monitor": current["monitor"] or saved.get("monitor")}
    record["states"] = saved["states"] | given_state
    if "state" in changes and epoch_and_position(state) >= epoch_and_position(latest):
        latest, log = state, log if epoch_and_position(state) == epoch_and_position(latest) else {}
    return Resumed(latest, Progress(history, log, record), changes)


def _check_allowed(path: Path, changes: list[Change], allowed: Collection[Change]) -> None:
    if refused := [name for name in changes if name not in allowed]:
        listed = "; ".join(_WHAT_DIFFERS.get(name, f"`{name}`") for name in refused)
        raise CheckpointError(
            f"{path} holds another run. This call differs from it in: {listed}. For a new "
            "run, give `checkpoint_dir` a new folder. To continue that one with the change, pass "
            f"`allow_changes={changes!r}`."
        )


def _monitor_changes(
    saved: list[str] | None, current: list[str] | None, history: list[Record]
) -> bool:
    """Whether an epoch has been marked best by another metric, or in the other direction."""
    marked = [epoch for epoch in history if epoch.get("best")]
    if current is None or not marked:
        return False
    return current[0] not in marked[-1] if saved is None else saved != current


def _check_empty(path: Path) -> None:
    entries = os.listdir(path) if path.exists() else []
    if others := sorted(name for name in entries if name[0] != "." and name != "lost+found"):
        raise CheckpointError(
            f"{path} holds other files, such as {others[0]!r}, and no checkpoints from `fit`: "
            "give the run a folder of its own."
        )


def check_room(folder: RunFolder, state: TrainState) -> None:
    """Refuse a folder that a checkpoint of this state could not be written to."""
    check_writable(folder.path, sum(leaf.nbytes for leaf in jax.tree.leaves(state)))


def save(folder: RunFolder, state: TrainState, progress: Progress) -> None:
    """Write a checkpoint, and only then drop those that are neither recent nor best."""
    now, keep_last, record = epoch_and_position(state), folder.keep_last, progress.run or {}
    record["states"].update(identity.describe_state(state))
    # What earlier weights computed must not stand in for a probe that fails now.
    probed = dict.fromkeys(("augment", "model", "loss")) | folder.run.with_weights(state)
    write_state(folder.path / checkpoint_name(*now), state, progress._replace(run=record | probed))
    if keep_last is None or not hosts.is_leader():
        return
    past = sorted(item for item in _checkpoints(folder.path).items() if item[0] <= now)
    # If the newest is damaged, the run falls back on an earlier one, so its best is kept too.
    recent = [epoch for (epoch, _), _ in past[-keep_last:]]
    best = {best_epoch([e for e in progress.history if e["epoch"] <= epoch]) for epoch in recent}
    for (epoch, position), path in past[:-keep_last]:
        if position or epoch not in best:
            storage.remove(path)


def _checkpoints(folder: Path) -> dict[tuple[int, int], Path]:
    matches = ((_EPOCH.fullmatch(entry.name), entry) for entry in folder.glob("epoch-*"))
    return {(int(m[1]), int(m[2] or 0)): entry for m, entry in matches if m and entry.is_dir()}
