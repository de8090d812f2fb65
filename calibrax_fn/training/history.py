"""The record of a run: each epoch's metrics, which epoch was best, and when to give up."""

import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

History = list[dict[str, Any]]

_SKIPS_IN_A_ROW = 10


def _skips(epoch: int, skipped: np.ndarray) -> str:
    return (
        f"In epoch {epoch}, {skipped.sum()} of {skipped.size} batches had a loss or a gradient "
        "that was not finite, and were skipped."
    )


def stop_if_persistent(epoch: int, skipped: np.ndarray, *, whole: bool) -> None:
    """Raise for many skipped batches in a row, or for a `whole` epoch of them."""
    in_a_row = np.convolve(skipped, np.ones(_SKIPS_IN_A_ROW)).max() == _SKIPS_IN_A_ROW
    if in_a_row or (whole and skipped.all()):
        raise FloatingPointError(
            f"{_skips(epoch, skipped)} That persists, so training stops. Usual causes are a "
            "learning rate that is too high, and a hyperparameter or a miner's `max_positives` "
            "out of range."
        )


def summary(epoch: int, log: Mapping[str, Any]) -> dict[str, Any]:
    """The means over the batches that were not skipped."""
    columns = {name: np.asarray(values) for name, values in log.items()}
    skipped = columns.pop("skipped", np.zeros(columns["loss"].shape, bool))
    if skipped.any():
        stop_if_persistent(epoch, skipped, whole=True)
        warnings.warn(_skips(epoch, skipped), stacklevel=2)
    means = {name: float(x[~skipped].astype(np.float64).mean()) for name, x in columns.items()}
    return {"epoch": epoch, **means, "skipped": int(skipped.sum())}


def plain(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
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


def verdict(
    metrics: dict[str, Any], history: History, monitor: str, mode: str | None, patience: int | None
) -> dict[str, bool]:
    """Whether this epoch is the best so far, and whether patience has run out."""
    if monitor not in metrics:
        raise ValueError(f"`monitor` is {monitor!r}, but the metrics are {sorted(metrics)}.")
    lower = mode == "min" if mode else "loss" in monitor or monitor.endswith("eer")
    sign = -1 if lower else 1
    earlier = (sign * entry[monitor] for entry in history if entry.get("best") and monitor in entry)
    best = sign * metrics[monitor] > max(earlier, default=-math.inf)
    since = best_epoch(history) or [*history, metrics][0]["epoch"] - 1
    tired = not best and patience is not None and metrics["epoch"] - since >= patience
    return {"best": best, "stop": True} if tired else {"best": best}


def best_epoch(history: History) -> int | None:
    """The last epoch that improved on all before it."""
    return next((entry["epoch"] for entry in reversed(history) if entry.get("best")), None)
