"""The record of a run: each epoch's metrics, and its skipped batches."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

History = list[dict[str, Any]]

_SKIPS_IN_A_ROW = 10


def _skipped_message(epoch: int, skipped: np.ndarray) -> str:
    return (
        f"In epoch {epoch}, {skipped.sum()} of {skipped.size} batches had a loss or a gradient "
        "that was not finite, and were skipped."
    )


def stop_if_persistent(epoch: int, skipped: np.ndarray, *, whole: bool) -> None:
    """Raise for many skipped batches in a row, or for a `whole` epoch of them."""
    in_a_row = np.convolve(skipped, np.ones(_SKIPS_IN_A_ROW)).max() == _SKIPS_IN_A_ROW
    if in_a_row or (whole and skipped.all()):
        raise FloatingPointError(
            f"{_skipped_message(epoch, skipped)} That persists, so training stops. Usual causes "
            "are a learning rate that is too high, and a hyperparameter or a miner's "
            "`max_positives` out of range."
        )


def epoch_metrics(epoch: int, log: Mapping[str, Any]) -> dict[str, Any]:
    """An epoch's entry in the history: the means over the batches that were not skipped."""
    columns = {name: np.asarray(values) for name, values in log.items()}
    skipped = columns.pop("skipped", np.zeros(columns["loss"].shape, bool))
    if skipped.any():
        stop_if_persistent(epoch, skipped, whole=True)
        warnings.warn(_skipped_message(epoch, skipped), stacklevel=2)
    # An epoch that was resumed mid-way may have begun under a release with other metrics.
    whole = {name: x for name, x in columns.items() if len(x) == len(skipped)}
    means = {name: float(x[~skipped].mean(dtype=np.float64)) for name, x in whole.items()}
    return {"epoch": epoch, **means, "skipped": int(skipped.sum())}


def callback_metrics_as_json(metrics: Mapping[str, Any] | None, epoch: int) -> dict[str, Any]:
    """A callback's metrics as JSON has them, so that a resumed history equals an unbroken one."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`epoch_callback` must return a dict or None, but gave {metrics!r:.60}.")
    if metrics.get("epoch", epoch) != epoch:
        raise ValueError('`epoch_callback` cannot change "epoch", which names the checkpoints.')

    def convert(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"A metric must be numbers or text, but got {value!r:.60}.")
        return value.tolist()

    return json.loads(json.dumps(dict(metrics), default=convert))


def best_epoch(history: History) -> int | None:
    """The last epoch that improved on all before it."""
    return next((entry["epoch"] for entry in reversed(history) if entry.get("best")), None)
