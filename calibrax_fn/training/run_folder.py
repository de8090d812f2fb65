"""The folder in which `fit` keeps its checkpoints, one subfolder each."""

import os
import re
import warnings
from pathlib import Path

from calibrax_fn._contract.types import typechecked
from calibrax_fn.training import storage
from calibrax_fn.training.checkpoints import Progress, read_state, write_state
from calibrax_fn.training.history import best_epoch
from calibrax_fn.training.hosts import is_leader
from calibrax_fn.training.state import TrainState
from calibrax_fn.training.storage import CheckpointError, DamagedCheckpointError

_EPOCH = re.compile(r"epoch-(\d{6,})(?:-batch-(\d{9,}))?")


@typechecked
def latest_checkpoint(checkpoint_dir: str | os.PathLike) -> Path:
    """The path of the newest whole checkpoint that `fit` wrote. Damaged ones give a warning.

    >>> cfn.latest_checkpoint("finished-run").name
    'epoch-000003'
    """
    saved = _checkpoints(Path(checkpoint_dir))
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
    return _path(Path(checkpoint_dir), best, 0)


def resume(folder: Path, state: TrainState) -> tuple[TrainState, Progress]:
    """Where to carry on from: the newest whole checkpoint, unless `state` is ahead of it."""
    folder.mkdir(parents=True, exist_ok=True)
    if not _checkpoints(folder):
        others = sorted(entry.name for entry in folder.iterdir() if entry.name[0] != ".")
        if others:
            raise CheckpointError(
                f"{folder} holds other files, such as {others[0]!r}, and no checkpoints from "
                "`fit`: give the run a folder of its own."
            )
        return state, Progress([], {})
    saved, progress = read_state(latest_checkpoint(folder), state)
    if _moment(saved) >= _moment(state):
        return saved, progress
    return state, Progress(progress.history, {})


def save(folder: Path, state: TrainState, progress: Progress, keep_last: int | None) -> None:
    """Write a checkpoint, and only then drop those that are neither recent nor best."""
    now = _moment(state)
    write_state(_path(folder, *now), state, progress)
    if keep_last is None or not is_leader():
        return
    past = sorted(item for item in _checkpoints(folder).items() if item[0] <= now)
    # Should the newest be damaged, the run goes back to an earlier one, and to its best.
    recent = [moment[0] for moment, _ in past[-keep_last:]]
    best = {best_epoch([e for e in progress.history if e["epoch"] <= epoch]) for epoch in recent}
    for (epoch, position), path in past[:-keep_last]:
        if position or epoch not in best:
            storage.remove(path)


def _moment(state: TrainState) -> tuple[int, int]:
    return int(state.epoch), int(state.position)


def _path(folder: Path, epoch: int, position: int) -> Path:
    return folder / (f"epoch-{epoch:06d}" + (f"-batch-{position:09d}" if position else ""))


def _checkpoints(folder: Path) -> dict[tuple[int, int], Path]:
    matches = ((_EPOCH.fullmatch(entry.name), entry) for entry in folder.glob("epoch-*"))
    return {(int(m[1]), int(m[2] or 0)): entry for m, entry in matches if m and entry.is_dir()}
