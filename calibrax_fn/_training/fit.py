"""The loop over epochs: progress, callbacks, early stopping and resuming."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn._training.checkpoint import identity, run_folder
from calibrax_fn._training.checkpoint.saving import Progress
from calibrax_fn._training.checks.data import check_finite
from calibrax_fn._training.checks.preflight import preflight
from calibrax_fn._training.checks.watch import make_watch
from calibrax_fn._training.chunks import in_chunks
from calibrax_fn._training.history import History, plain, stop_if_persistent, summary
from calibrax_fn._training.inputs.examples import Examples, as_examples, fetch
from calibrax_fn._training.monitoring import (
    Monitor,
    callback_metrics,
    check_monitor,
    known_mode,
    verdict,
)
from calibrax_fn._training.plan import Plan
from calibrax_fn._training.sharding.hosts import agreed_json, is_leader
from calibrax_fn._training.sharding.layout import override_caller_mesh
from calibrax_fn._training.state import TrainState

Callback = Callable[[TrainState, dict[str, Any]], Mapping[str, Any] | None]


@typechecked
def fit(
    train_epoch: Callable[..., Any],
    state: TrainState,
    inputs: Any,
    labels: Any,
    epochs: Size = 30,
    *,
    checkpoint_dir: str | os.PathLike | None = None,
    epoch_callback: Callback | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    patience: Size | None = None,
    keep_last: Size | None = 2,
    checkpoint_every: Size = 1,
    checkpoint_batches: Size | None = None,
    allow_changes: Collection[str] = (),
    progress: bool = True,
) -> tuple[TrainState, History]:
    """Train until `state.epoch == epochs`. Returns the last state, and a dict for each epoch.

    All that can be known is checked before the first step. A run that learns nothing warns.

    Args:
        train_epoch: From `make_train_epoch`: as it is, jitted, or inside a function of your own.
        state: Where to start, unless `checkpoint_dir` holds a later state of the same run.
        inputs: Arrays, columns or a data frame with one example per row; or a `stream`.
        labels: Arrays or columns with one example per row, or `None`.
        epochs: The total, those already done included. `restart` sets a state back to epoch 0.
        checkpoint_dir: Where to save. Run again, `fit` carries on from the newest whole checkpoint.
            A folder that holds another run, or that one is using, is refused.
        epoch_callback: Gets the state and the epoch's metrics, and returns `None` or more metrics.
            `"stop": True` ends the run, for good. If it raises, the epoch is saved first.
        monitor: A metric. Epochs that improve on it are marked `"best"`, and the best is kept.
        mode: `"max"` or `"min"`. The library's own metrics need none.
        patience: Stop after this many epochs in which `monitor` does not improve.
        keep_last: How many recent checkpoints stay beside the best. `None` keeps all.
        checkpoint_every: Epochs between checkpoints. The best and the last are always saved.
        checkpoint_batches: Also save within an epoch, about every so many batches.
        allow_changes: What may differ from the run in `checkpoint_dir`, such as `["optimizer"]`.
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
    named = [allow_changes] if isinstance(allow_changes, str) else allow_changes
    allowed = [options.one_of(*identity.CHANGES)("allow_changes", name) for name in named]
    if monitor is None and (patience is not None or mode is not None):
        raise ValueError("`patience` and `mode` need `monitor`, the name of the metric to follow.")
    if state.epoch.ndim:
        raise ValueError("`fit` takes one state. For many, call `jax.vmap(train_epoch)` in a loop.")

    given = as_examples(inputs, labels)
    state, examples, found, logged = preflight(train_epoch, state, given)
    if between is not None and (not found.bare or checkpoint_dir is None):
        raise ValueError(
            "`checkpoint_batches` needs `checkpoint_dir`, and the very function that "
            "`make_train_epoch` returned."
        )
    rule = None
    if monitor is not None:
        validated = callback_metrics(epoch_callback)
        if logged is not None and validated is not None:
            check_monitor(monitor, [*logged, *validated])
        rule = Monitor(monitor, mode or known_mode(monitor, state.loss_params, validated), wait)

    with contextlib.ExitStack() as stack:
        folder, (history, log, record), start = None, Progress([], {}), state
        if checkpoint_dir is not None:
            path = stack.enter_context(run_folder.claimed(checkpoint_dir))
            call = identity.describe_call(found, given, state, last)
            call["monitor"] = rule and [rule.name, rule.mode]
            folder = run_folder.RunFolder(path, keep, call, identity.describer(found))
            state, (history, log, record) = run_folder.resume(folder, state, given, allowed)
        _check_epochs(state, last, finished_here=bool(history or log))
        # An epoch whose callback raised is saved with its log, and still needs its metrics.
        unscored = bool(log) and not state.position
        first, shown, pace = int(state.epoch) + (not unscored), progress and is_leader(), 1
        todo = range(0) if history and history[-1].get("stop") else range(first, last + 1)
        if folder is not None and todo:
            run_folder.check_room(folder, state)

        def save(state: TrainState, log: Mapping[str, Any]) -> None:
            if folder is not None:
                columns = {name: np.asarray(column).tolist() for name, column in log.items()}
                run_folder.save(folder, state, Progress(history, columns, record))

        watch = make_watch(found, start)
        bar = stack.enter_context(
            tqdm(initial=first - 1, total=last, unit="epoch", disable=not shown)
        )
        for epoch in todo:
            before = None if unscored else state
            if unscored:
                unscored = False
            elif found.plan is not None and found.bare:
                state, log, pace = _epoch_in_chunks(
                    found.plan, state, examples, log, pace, between, save, shown
                )
            else:
                state, log = train_epoch(state, examples.inputs, examples.labels)
            metrics = summary(epoch, log)
            with _saving_if_it_fails(functools.partial(save, state, log)):
                if epoch_callback is not None:
                    metrics |= agreed_json(plain(epoch_callback(state, dict(metrics)), epoch))
                if rule is not None:
                    metrics |= verdict(metrics, history, rule)
            history.append(metrics)
            log, ends = {}, epoch == last or bool(metrics.get("stop"))
            if ends or epoch % every == 0 or metrics.get("best"):
                save(state, log)
            watch(before, state, history, 0 if ends else last - epoch)
            if shown:
                bar.set_postfix({k: v for k, v in metrics.items() if isinstance(v, float)}, False)
            bar.update()
            if ends:
                break
    return state, history


def _check_epochs(state: TrainState, last: int, *, finished_here: bool) -> None:
    """Refuse a call that would train nothing, unless its folder holds the finished run."""
    epoch, position = identity.moment(state)
    if (epoch, position) > (last, 0) or (epoch == last > 0 and not finished_here):
        raise ValueError(
            f"`epochs` is {last}, but the run is already at epoch {epoch}, and `epochs` counts "
            f"those too. For {last} more, pass `epochs={epoch + last}`. For a new run from these "
            "weights, pass the state `cfn.restart(state, optimizer)`."
        )


@contextlib.contextmanager
def _saving_if_it_fails(save: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # Ctrl-C may reach one host alone, and a save needs all of them.
        if isinstance(error, Exception) or jax.process_count() == 1:
            save()
        raise


def _epoch_in_chunks(
    plan: Plan,
    state: TrainState,
    examples: Examples,
    so_far: Mapping[str, Any],
    pace: int,
    between: int | None,
    save: Callable[[TrainState, Mapping[str, Any]], None],
    shown: bool,
) -> tuple[TrainState, dict[str, np.ndarray], int]:
    """The rest of an epoch, with a bar of its own and checkpoints on the way."""
    (epoch, done), count = identity.moment(state), -(-examples.size // plan.batch_size)
    # Between accumulation groups no gradients are waiting, so the state is all there is to save.
    every = between and max(between - between % plan.group, plan.group)
    parts = {name: [np.asarray(column)] for name, column in so_far.items()}

    def log() -> dict[str, np.ndarray]:
        return {name: np.concatenate(columns) for name, columns in parts.items()}

    with contextlib.ExitStack() as stack:
        stack.enter_context(override_caller_mesh(plan.recipe.layout, state))
        slow = shown and pace < count
        bar = stack.enter_context(progress_bar(count - done, "batch", True)) if slow else None
        for state, new, rows, done, pace in in_chunks(plan, state, examples, every, pace):  # noqa: B007, B020
            for name, column in new.items():
                parts.setdefault(name, []).append(column)
            if new["skipped"].any():
                # A stream is not checked beforehand, which would mean reading all of it.
                for suspects in rows[new["skipped"]][:3]:
                    check_finite(fetch(examples.inputs, suspects), None, suspects)
                stop_if_persistent(epoch + 1, log()["skipped"], whole=False)
            if every and done % every == 0 and done < count:
                save(state, log())
            if bar is not None:
                bar.update(len(rows))
    return state, log(), pace
