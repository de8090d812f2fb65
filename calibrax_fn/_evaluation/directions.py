"""Whether more or less of each of the library's metrics is better."""

from typing import Literal

from calibrax_fn._evaluation.retrieval import COUNTS, is_retrieval_metric
from calibrax_fn._evaluation.verification import is_global_metric

_ERROR_RATES = ("eer", "far", "frr")
_OPEN_SET_SCORES = ("known_accuracy", "precision", "balanced_accuracy", "closed_set_accuracy")


def metric_direction(name: str) -> Literal["max", "min"] | None:
    """The better direction of a metric's name with no prefix. None for counts and other names."""
    if name in _ERROR_RATES:
        return "min"
    ours = name in _OPEN_SET_SCORES or is_retrieval_metric(name) or is_global_metric(name)
    return "max" if ours and name not in COUNTS else None
