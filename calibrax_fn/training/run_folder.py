"""The folder in which `fit` keeps its checkpoints, one subfolder per epoch."""

import os
import re
import warnings
from pathlib import Path

from calibrax_fn._contract.types import typechecked
from calibrax_fn.training import storage
from calibrax_fn.training.checkpoints import History, read_state, write_state
from calibrax_fn.training.state import TrainState
from calibrax_fn.training.storage import CheckpointError, DamagedCheckpointError

_EPOCH = re.compile(r"epoch-(\d{6,})")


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
    for epoch in sorted(saved, reverse=True):
        try:
            storage.verify(saved[epoch])
        except DamagedCheckpointError as error:
            damage.append(str(error))
        else:
            if damage:
                warnings.warn(f"{' '.join(damage)} Using epoch {epoch}.", stacklevel=2)
            return saved[epoch]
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
    return _path(Path(checkpoint_dir), best)


def best_epoch(history: History) -> int | None:
    """The last epoch that improved on all before it."""
    return next((entry["epoch"] for entry in reversed(history) if entry.get("best")), None)


def resume(folder: Path, state: TrainState) -> tuple[TrainState, History]:
    """Where to carry on from: the newest whole checkpoint, unless `state` is ahead of it."""
    folder.mkdir(parents=True, exist_ok=True)
    if not _checkpoints(folder):
        others = sorted(entry.name for entry in folder.iterdir() if entry.name[0] != ".")
        if others:
            raise CheckpointError(
                f"{folder} holds other files, such as {others[0]!r}, and no checkpoints from "
                "`fit`: give the run a folder of its own."
            )
        return state, []
    saved, history = read_state(latest_checkpoint(folder), state)
    return (saved if saved.epoch >= state.epoch else state), history


def save(folder: Path, state: TrainState, history: History, keep_last: int | None) -> None:
    """Write this epoch's checkpoint, and only then drop those that are neither recent nor best."""
    now = int(state.epoch)
    write_state(_path(folder, now), state, history)
    saved = _checkpoints(folder)
    past = sorted(epoch for epoch in saved if epoch <= now)
    for epoch in past[:-keep_last] if keep_last else []:
        if epoch != best_epoch(history):
            storage.remove(saved[epoch])


def _path(folder: Path, epoch: int) -> Path:
    return folder / f"epoch-{epoch:06d}"


def _checkpoints(folder: Path) -> dict[int, Path]:
    matches = ((_EPOCH.fullmatch(entry.name), entry) for entry in folder.glob("epoch-*"))
    return {int(match[1]): entry for match, entry in matches if match and entry.is_dir()}
