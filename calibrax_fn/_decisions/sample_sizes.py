"""How many examples it takes to say that errors are rare.

A new example is as likely to take any of the `n + 1` places among `n` others. So a threshold that
`k` of those pass is passed by a share of at most `(k + 1) / (n + 1)` of new ones, on average.
"""

import math

import numpy as np

# Lets 9 examples support a rate of 0.1, however that was rounded.
_SLACK = 1 + 1e-7


def keeps_rate(errors: np.ndarray, examples: np.ndarray | int, rate: float) -> np.ndarray:
    """Whether so many errors among so many examples keep the rate for new ones."""
    return errors + 1 <= rate * _SLACK * (examples + 1)


def check_supports(target: str, rate: float, count: int, examples: str) -> None:
    """Refuse an error rate that `count` examples cannot keep even with no error among them."""
    if rate <= 0:
        raise ValueError(f"No number of {examples} can promise {target}: allow some errors.")
    if count < (needed := math.ceil(1 / (rate * _SLACK)) - 1):
        raise ValueError(
            f"It takes at least {needed} {examples} to support {target}, but there are {count}. "
            f"Add more, or allow an error rate of 1/{count + 1} or above."
        )
