"""The loop over epochs: progress, callbacks, early stopping and resuming."""

import inspect
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Size, typechecked
from calibrax_fn.training import run_folder
from calibrax_fn.training.checkpoints import History
from calibrax_fn.training.data_checks import check_finite
from calibrax_fn.training.examples import example_count
from calibrax_fn.training.state import TrainState
from calibrax_fn.training.step import Log

_SKIPS_IN_A_ROW = 10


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
    progress: bool = True,
) -> tuple[TrainState, History]:
    """Train until `state.epoch == epochs`. Returns the last state, and a dict for each epoch.

    Args:
        train_epoch: From `make_train_epoch`, with or without `jax.jit`.
        state: Where to start, unless `checkpoint_dir` holds a later state.
        inputs: Arrays with one example per row. All are checked before the first step.
        labels: Likewise.
        epochs: The total, those already done included.
        checkpoint_dir: Where to save. Run again, `fit` carries on from the newest whole checkpoint.
        epoch_callback: Gets the state and the epoch's metrics, and returns `None` or more metrics.
            `"stop": True` ends the run, for good.
        monitor: A metric. Epochs that improve on it are marked `"best"`, and the best is kept.
        mode: `"max"` or `"min"`. By default, `"min"` for `"eer"` and names that hold `"loss"`.
        patience: Stop after this many epochs in which `monitor` does not improve.
        keep_last: How many recent checkpoints stay beside the best. `None` keeps all.
        checkpoint_every: Epochs between checkpoints. The best and the last are always saved.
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
    keep, patience = options.size("keep_last", keep_last), options.size("patience", patience)
    options.one_of("max", "min", None)("mode", mode)
    if patience is not None and monitor is None:
        raise ValueError("`patience` needs `monitor`, the name of the metric to wait on.")
    if state.epoch.ndim:
        raise ValueError("`fit` takes one state. For many, call `jax.vmap(train_epoch)` in a loop.")

    example_count(inputs, labels)
    inputs, labels = jax.device_put((inputs, labels))
    check_finite(inputs, labels)
    inner = inspect.unwrap(train_epoch, stop=lambda function: hasattr(function, "check_data"))
    if check_data := getattr(inner, "check_data", None):
        check_data(state, inputs, labels)

    folder = None if checkpoint_dir is None else Path(checkpoint_dir)
    state, history = (state, []) if folder is None else run_folder.resume(folder, state)
    first = int(state.epoch)
    if first > last:
        raise ValueError(f"`epochs` is {last}, but the run is already at epoch {first}.")

    with tqdm(initial=first, total=last, unit="epoch", disable=not progress) as bar:
        for epoch in range(first + 1, last + 1):
            if history and history[-1].get("stop"):
                break
            state, log = train_epoch(state, inputs, labels)
            metrics = _summary(epoch, log)
            if epoch_callback is not None:
                metrics |= _plain(epoch_callback(state, dict(metrics)))
            if monitor is not None:
                metrics |= _verdict(metrics, history, monitor, mode, patience)
            history.append(metrics)
            due = epoch % every == 0 or epoch == last or metrics.get("best") or metrics.get("stop")
            if folder is not None and due:
                run_folder.save(folder, state, history, keep)
            bar.set_postfix({k: v for k, v in metrics.items() if isinstance(v, float)}, False)
            bar.update()
    return state, history


def _summary(epoch: int, log: Log) -> dict[str, Any]:
    """The means over the batches that were not skipped."""
    columns = jax.device_get(log)
    skipped = columns.pop("skipped", np.zeros(np.shape(columns["loss"]), bool))
    if skipped.any():
        report = (
            f"In epoch {epoch}, {skipped.sum()} of {skipped.size} batches had a loss or a gradient "
            "that was not finite, and were skipped."
        )
        if skipped.all() or np.convolve(skipped, np.ones(_SKIPS_IN_A_ROW)).max() == _SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{report} That persists, so training stops. Usual causes are a learning rate that "
                "is too high, and a hyperparameter or a miner's `max_positives` out of range."
            )
        warnings.warn(report, stacklevel=2)
    means = {name: float(x[~skipped].astype(np.float64).mean()) for name, x in columns.items()}
    return {"epoch": epoch, **means, "skipped": int(skipped.sum())}


def _plain(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """A callback's metrics as JSON has them, so that a resumed history equals an unbroken one."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`epoch_callback` must return a dict or None, but gave {metrics!r:.60}.")

    def convert(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"A metric must be numbers or text, but got {value!r:.60}.")
        return value.tolist()

    return json.loads(json.dumps(dict(metrics), default=convert))


def _verdict(
    metrics: dict[str, Any], history: History, monitor: str, mode: str | None, patience: int | None
) -> dict[str, bool]:
    """Whether this epoch is the best so far, and whether patience has run out."""
    if monitor not in metrics:
        raise ValueError(f"`monitor` is {monitor!r}, but the metrics are {sorted(metrics)}.")
    lower = mode == "min" if mode else "loss" in monitor or monitor.endswith("eer")
    sign = -1 if lower else 1
    earlier = (sign * entry[monitor] for entry in history if entry.get("best") and monitor in entry)
    best = sign * metrics[monitor] > max(earlier, default=-math.inf)
    since = run_folder.best_epoch(history) or [*history, metrics][0]["epoch"] - 1
    tired = not best and patience is not None and metrics["epoch"] - since >= patience
    return {"best": best, "stop": True} if tired else {"best": best}
