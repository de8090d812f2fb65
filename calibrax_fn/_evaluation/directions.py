"""Whether higher or lower is better, for each of the library's metrics."""

from typing import Literal

from calibrax_fn._evaluation.retrieval import COUNTS, is_retrieval_metric
from calibrax_fn._evaluation.verification import is_global_metric

_ERROR_RATES = ("eer", "far", "frr")
_OPEN_SET_SCORES = ("known_accuracy", "precision", "balanced_accuracy", "closed_set_accuracy")


def metric_direction(name: str) -> Literal["max", "min"] | None:
    """Whether to maximise or minimise a metric, given its name without any prefix.

    Returns `None` for counts, and for names that are not the library's.
    """
    if name in _ERROR_RATES:
        return "min"
    is_builtin = name in _OPEN_SET_SCORES or is_retrieval_metric(name) or is_global_metric(name)
    return "max" if is_builtin and name not in COUNTS else None
