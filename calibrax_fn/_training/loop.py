"""The loop over epochs: training, validation, checkpoints and the progress bar."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._training.checkpoint import identity, run_folder
from calibrax_fn._training.checkpoint.saving import Progress
from calibrax_fn._training.checks.data import check_finite
from calibrax_fn._training.checks.health import make_health_check
from calibrax_fn._training.chunks import train_in_chunks
from calibrax_fn._training.history import (
    History,
    callback_metrics_as_json,
    epoch_metrics,
    stop_if_persistent,
)
from calibrax_fn._training.inputs.examples import Examples, fetch
from calibrax_fn._training.monitoring import Monitor, compare_with_best
from calibrax_fn._training.plan import EpochPlan, FoundEpoch
from calibrax_fn._training.sharding.hosts import broadcast_json
from calibrax_fn._training.sharding.layout import override_caller_mesh
from calibrax_fn._training.state import TrainState

Callback = Callable[[TrainState, dict[str, Any]], Mapping[str, Any] | None]
# For each metric, its value in each batch of an epoch so far.
BatchLog = Mapping[str, Any]


class Run(NamedTuple):
    """The arguments of `fit`, once they are checked."""

    train_epoch: Callable[..., Any]
    found: FoundEpoch
    examples: Examples
    initial_state: TrainState  # As it was passed, before any checkpoint was loaded.
    epochs: int
    callback: Callback | None
    monitor: Monitor | None
    folder: run_folder.RunFolder | None
    checkpoint_every: int
    checkpoint_batches: int | None
    show_progress: bool


def remaining_epochs(state: TrainState, progress: Progress, total: int) -> range:
    """The numbers of the epochs still to train or to score."""
    first = int(state.epoch) + (not _awaits_metrics(state, progress.log))
    stopped = progress.history and progress.history[-1].get("stop")
    return range(first, first if stopped else total + 1)


def _awaits_metrics(state: TrainState, log: BatchLog) -> bool:
    """Whether the epoch was trained, but its callback raised. It is then saved with its log."""
    return bool(log) and not state.position


def run_epochs(run: Run, state: TrainState, progress: Progress) -> tuple[TrainState, History]:
    """Train from `state` until the last epoch or an early stop."""
    history, log, record = progress
    epochs, chunk_length = remaining_epochs(state, progress, run.epochs), 1
    if run.folder is not None and epochs:
        run_folder.check_room(run.folder, state)

    def save(state: TrainState, log: BatchLog) -> None:
        if run.folder is not None:
            columns = {name: np.asarray(column).tolist() for name, column in log.items()}
            run_folder.save(run.folder, state, Progress(history, columns, record))

    check_health, hidden = make_health_check(run.found, run.initial_state), not run.show_progress
    with tqdm(initial=epochs.start - 1, total=run.epochs, unit="epoch", disable=hidden) as bar:
        for epoch in epochs:
            before = state
            if _awaits_metrics(state, log):
                before = None
            elif run.found.plan is not None and run.found.is_unwrapped:
                state, log, chunk_length = _finish_epoch(
                    run, run.found.plan, state, log, chunk_length, save
                )
            else:
                state, log = run.train_epoch(state, run.examples.inputs, run.examples.labels)
            metrics = epoch_metrics(epoch, log)
            with _saving_on_error(functools.partial(save, state, log)):
                if run.callback is not None:
                    metrics |= broadcast_json(
                        callback_metrics_as_json(run.callback(state, dict(metrics)), epoch)
                    )
                if run.monitor is not None:
                    metrics |= compare_with_best(metrics, history, run.monitor)
            history.append(metrics)
            log, is_last = {}, epoch == run.epochs or bool(metrics.get("stop"))
            if is_last or epoch % run.checkpoint_every == 0 or metrics.get("best"):
                save(state, log)
            check_health(before, state, history, 0 if is_last else run.epochs - epoch)
            if run.show_progress:
                bar.set_postfix({k: v for k, v in metrics.items() if isinstance(v, float)}, False)
            bar.update()
            if is_last:
                break
    return state, history


@contextlib.contextmanager
def _saving_on_error(save: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # Ctrl-C may reach one host alone, and a save needs all of them.
        if isinstance(error, Exception) or jax.process_count() == 1:
            save()
        raise


def _finish_epoch(
    run: Run,
    plan: EpochPlan,
    state: TrainState,
    log_so_far: BatchLog,
    chunk_length: int,
    save: Callable[[TrainState, BatchLog], None],
) -> tuple[TrainState, BatchLog, int]:
    """The rest of an epoch, with a bar of its own and checkpoints on the way.

    Also returns the number of batches that take about a second, for the next epoch to start with.
    """
    (epoch, done), count = (
        identity.epoch_and_position(state),
        -(-run.examples.size // plan.batch_size),
    )
    # Saves come just after an optimiser step, when no accumulated gradients would be lost.
    wanted = run.checkpoint_batches
    save_every = wanted and max(wanted - wanted % plan.accumulation_steps, plan.accumulation_steps)
    parts = {name: [np.asarray(column)] for name, column in log_so_far.items()}

    def log() -> dict[str, np.ndarray]:
        return {name: np.concatenate(columns) for name, columns in parts.items()}

    with contextlib.ExitStack() as stack:
        stack.enter_context(override_caller_mesh(plan.config.layout, state))
        needs_bar = run.show_progress and chunk_length < count
        bar = stack.enter_context(progress_bar(count - done, "batch", True)) if needs_bar else None
        for chunk in train_in_chunks(plan, state, run.examples, save_every, chunk_length):
            state, chunk_length, skipped = chunk.state, chunk.chunk_length, chunk.log["skipped"]
            for name, column in chunk.log.items():
                parts.setdefault(name, []).append(column)
            if skipped.any():
                # A stream is not checked beforehand, which would mean reading all of it.
                for rows in chunk.rows[skipped][:3]:
                    check_finite(fetch(run.examples.inputs, rows), None, rows)
                stop_if_persistent(epoch + 1, log()["skipped"], whole=False)
            if save_every and chunk.done % save_every == 0 and chunk.done < count:
                save(state, log())
            if bar is not None:
                bar.update(len(chunk.rows))
    return state, log(), chunk_length
