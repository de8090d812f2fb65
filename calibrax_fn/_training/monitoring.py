"""Which epoch is the best, and when to stop early."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from calibrax_fn._evaluation.directions import metric_direction
from calibrax_fn._losses.params.marks import unmarked
from calibrax_fn._losses.transforms.combined import Combined
from calibrax_fn._losses.transforms.memory_bank import MemoryBank
from calibrax_fn._training.history import History, best_epoch


class Monitor(NamedTuple):
    """A metric, its better direction, and how long to wait for it to improve."""

    name: str
    mode: str
    patience: int | None


def make_monitor(
    name: str | None,
    mode: str | None,
    patience: int | None,
    logged: list[str] | None,
    callback: Callable[..., Any] | None,
    loss_params: Any,
) -> Monitor | None:
    """The monitor for `fit`'s arguments. `logged` names an epoch's own metrics, if known."""
    if name is None:
        if patience is not None or mode is not None:
            raise ValueError(
                "`patience` and `mode` need `monitor`, the name of the metric to follow."
            )
        return None
    validated = _callback_metrics(callback)
    if logged is not None and validated is not None:
        _check_reported(name, [*logged, *validated])
    return Monitor(name, mode or _known_mode(name, loss_params, validated), patience)


def _callback_metrics(callback: Callable[..., Any] | None) -> tuple[str, ...] | None:
    """The names that a callback will report. Only `validation_callback` tells them beforehand."""
    if callback is None:
        return ()
    is_validation = inspect.isfunction(callback) and not hasattr(callback, "__wrapped__")
    is_validation = is_validation and callback.__module__.startswith("calibrax_fn")
    return inspect.signature(callback).parameters["names"].default if is_validation else None


def _check_reported(name: str, reported: Any) -> None:
    """Refuse a name that is not among the metrics."""
    if name not in reported:
        raise ValueError(f"`monitor` is {name!r}, but the metrics are {sorted(reported)}.")


def _known_mode(name: str, loss_params: Any, validated: tuple[str, ...] | None) -> str:
    """`"min"` or `"max"` for one of the library's own metrics. Any other name is refused."""
    first, *rest = name.split("/")
    if first == "loss":
        mode = "min" if _is_part_of_loss(rest, unmarked(loss_params)) else None
    else:
        # A `prefix` need not end in a slash.
        starts = range(len(name)) if name in (validated or ()) else [name.rfind("/") + 1]
        modes = ("min" if name[at:] == "loss" else metric_direction(name[at:]) for at in starts)
        mode = next(filter(None, modes), None)
    if mode is None:
        raise ValueError(
            f"`monitor` is {name!r}, which is not one of the library's own metrics, so it is not "
            'known whether more or less is better. Check its spelling, or pass `mode="max"` or '
            '`mode="min"`.'
        )
    return mode


def _is_part_of_loss(path: list[str], params: Any) -> bool:
    """Whether `loss/<path>` is the value of a part of a combined or a Matryoshka loss."""
    for step in path:
        if isinstance(params, MemoryBank):
            params = params.params
        if isinstance(params, Combined) and step in params.parts:
            params = params.parts[step]
        elif not re.fullmatch(r"dim=\d+", step):
            return False
    return True


def compare_with_best(
    metrics: dict[str, Any], history: History, monitor: Monitor
) -> dict[str, bool]:
    """Whether this epoch is the best so far, and whether patience has run out."""
    name, mode, patience = monitor
    _check_reported(name, metrics)
    if not isinstance(metrics[name], int | float) or math.isnan(metrics[name]):
        raise ValueError(
            f"`monitor` is {name!r}, which is {metrics[name]!r:.60} in epoch {metrics['epoch']}, "
            "so epochs cannot be compared by it. A share of no queries is NaN: check the "
            "validation set, or monitor another metric."
        )
    sign = -1 if mode == "min" else 1
    earlier = [sign * entry[name] for entry in history if entry.get("best") and name in entry]
    best = not earlier or sign * metrics[name] > max(earlier)
    waited = metrics["epoch"] - (best_epoch(history) or 0)
    patience_exhausted = not best and patience is not None and waited >= patience
    return {"best": best, "stop": True} if patience_exhausted else {"best": best}
