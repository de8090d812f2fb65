"""The loop over epochs: progress, callbacks, early stopping and resuming."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Size, typechecked
from calibrax_fn._progress import progress_bar
from calibrax_fn.losses.traits import traits_of, unjitted
from calibrax_fn.training import run_folder
from calibrax_fn.training.checkpoints import Progress
from calibrax_fn.training.data_checks import check_batches, check_finite
from calibrax_fn.training.epoch import Epoch, draw_batches, in_chunks
from calibrax_fn.training.examples import example_count, fetch
from calibrax_fn.training.history import History, plain, stop_if_persistent, summary, verdict
from calibrax_fn.training.hosts import is_leader
from calibrax_fn.training.layout import apart, placed
from calibrax_fn.training.state import TrainState
from calibrax_fn.training.streams import Stream, streamed_if_needed


@typechecked
def fit(
    train_epoch: Callable[..., Any],
    state: TrainState,
    inputs: Any,
    labels: Any,
    epochs: Size = 30,
    *,
    checkpoint_dir: str | os.PathLike | None = None,
    epoch_callback: Callable[[TrainState, dict[str, Any]], Mapping[str, Any] | None] | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    patience: Size | None = None,
    keep_last: Size | None = 2,
    checkpoint_every: Size = 1,
    checkpoint_batches: Size | None = None,
    progress: bool = True,
) -> tuple[TrainState, History]:
    """Train until `state.epoch == epochs`. Returns the last state, and a dict for each epoch.

    Args:
        train_epoch: From `make_train_epoch`, with or without `jax.jit`.
        state: Where to start, unless `checkpoint_dir` holds a later state.
        inputs: Arrays with one example per row, all checked before the first step; or a `stream`.
        labels: Arrays with one example per row, or `None`.
        epochs: The total, those already done included.
        checkpoint_dir: Where to save. Run again, `fit` carries on from the newest whole checkpoint.
        epoch_callback: Gets the state and the epoch's metrics, and returns `None` or more metrics.
            `"stop": True` ends the run, for good.
        monitor: A metric. Epochs that improve on it are marked `"best"`, and the best is kept.
        mode: `"max"` or `"min"`. By default, `"min"` for `"eer"` and names that hold `"loss"`.
        patience: Stop after this many epochs in which `monitor` does not improve.
        keep_last: How many recent checkpoints stay beside the best. `None` keeps all.
        checkpoint_every: Epochs between checkpoints. The best and the last are always saved.
        checkpoint_batches: Also save within an epoch, about every so many batches.
        progress: Whether to show a bar.

    >>> optimizer, key = optax.sgd(0.1), jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(10, 2, key=key), None, optimizer, key=key)
    >>> train_epoch = cfn.make_train_epoch(cfn.supcon_loss, optimizer, batch_size=5)
    >>> state, history = cfn.fit(train_epoch, state, jnp.eye(10), jnp.arange(10) % 2, epochs=3)
    >>> [entry["epoch"] for entry in history]
    [1, 2, 3]
    """
    last = options.at_least(0)("epochs", epochs)
    every = options.size("checkpoint_every", checkpoint_every)
    keep, wait = options.size("keep_last", keep_last), options.size("patience", patience)
    between = options.size("checkpoint_batches", checkpoint_batches)
    options.one_of("max", "min", None)("mode", mode)
    if patience is not None and monitor is None:
        raise ValueError("`patience` needs `monitor`, the name of the metric to wait on.")
    if state.epoch.ndim:
        raise ValueError("`fit` takes one state. For many, call `jax.vmap(train_epoch)` in a loop.")

    plan, inputs = getattr(unjitted(train_epoch), "epoch", None), streamed_if_needed(inputs)
    # `functools.wraps` copies the attribute, and what such a wrapper does must not be skipped.
    direct = None if hasattr(getattr(unjitted(train_epoch), "__wrapped__", None), "epoch") else plan
    if between is not None and (direct is None or checkpoint_dir is None):
        raise ValueError(
            "`checkpoint_batches` needs `checkpoint_dir`, and the very function that "
            "`make_train_epoch` returned."
        )
    state, inputs, labels = _checked(plan, state, inputs, labels)
    folder = None if checkpoint_dir is None else Path(checkpoint_dir)
    state, (history, so_far) = (
        (state, ([], {})) if folder is None else run_folder.resume(folder, state)
    )
    first, shown = int(state.epoch), progress and is_leader()
    if (first, int(state.position)) > (last, 0):
        raise ValueError(f"`epochs` is {last}, but the run is already at epoch {first}.")

    def save(state: TrainState, log: dict[str, list[Any]]) -> None:
        if folder is not None:
            run_folder.save(folder, state, Progress(history, log), keep)

    with tqdm(initial=first, total=last, unit="epoch", disable=not shown) as bar:
        for epoch in range(first + 1, last + 1):
            if history and history[-1].get("stop"):
                break
            if direct and (isinstance(inputs, Stream) or between or state.position):
                with apart(direct.recipe.layout, state):
                    state, log = _in_chunks(
                        direct, state, inputs, labels, so_far, between, save, shown
                    )
            else:
                state, log = train_epoch(state, inputs, labels)
            metrics, so_far = summary(epoch, log), {}
            if epoch_callback is not None:
                metrics |= plain(epoch_callback(state, dict(metrics)))
            if monitor is not None:
                metrics |= verdict(metrics, history, monitor, mode, wait)
            history.append(metrics)
            if epoch % every == 0 or epoch == last or metrics.get("best") or metrics.get("stop"):
                save(state, {})
            bar.set_postfix({k: v for k, v in metrics.items() if isinstance(v, float)}, False)
            bar.update()
    return state, history


def _checked(plan: Epoch | None, state: TrainState, inputs: Any, labels: Any) -> tuple[Any, ...]:
    """The state and the data, moved to their devices once and for all, if nothing is wrong."""
    example_count(inputs, labels)
    in_memory = jax.device_put((None if isinstance(inputs, Stream) else inputs, labels))
    check_finite(*in_memory)
    if plan is not None:
        with apart(plan.recipe.layout, state):
            batches = draw_batches(plan, state, inputs, labels)[1]
        check_batches(traits_of(plan.recipe.loss), batches, labels)
        state, in_memory = placed(plan.recipe.layout, (state, in_memory))
    return state, inputs if isinstance(inputs, Stream) else in_memory[0], in_memory[1]


def _in_chunks(
    plan: Epoch,
    state: TrainState,
    inputs: Any,
    labels: Any,
    so_far: dict[str, list[Any]],
    between: int | None,
    save: Callable[[TrainState, dict[str, list[Any]]], None],
    shown: bool,
) -> tuple[TrainState, dict[str, list[Any]]]:
    """The rest of an epoch, with a bar of its own and checkpoints on the way."""
    epoch, saved_at = int(state.epoch) + 1, int(state.position)
    log = {name: list(values) for name, values in so_far.items()}
    with progress_bar(
        -(-example_count(inputs) // plan.batch_size) - saved_at, "batch", shown
    ) as bar:
        for state, new, rows, settled in in_chunks(plan, state, inputs, labels, between):  # noqa: B020
            for name, values in new.items():
                log.setdefault(name, []).extend(values.tolist())
            if new["skipped"].any():
                # A stream is not checked beforehand, which would mean reading all of it.
                suspects = rows[new["skipped"]].ravel()
                check_finite(fetch(inputs, suspects), None, suspects)
                stop_if_persistent(epoch, np.array(log["skipped"]), whole=False)
            due = between and state.position - saved_at > between - len(rows)
            # At position 0 the epoch is over, and is saved once it has its metrics.
            if due and settled and state.position:
                save(state, log)
                saved_at = int(state.position)
            bar.update(len(rows))
    return state, log
