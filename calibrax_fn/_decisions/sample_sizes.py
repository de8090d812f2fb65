"""How many validation examples are needed to support a target error rate.

A new example is equally likely to take each of the `n + 1` ranks among `n` others from the same
distribution. So if `k` of those `n` pass a threshold, a new example passes it with probability at
most `(k + 1) / (n + 1)`. This is the bound that conformal prediction uses.
"""

import math

import numpy as np

# A tolerance for rounding, so that 9 examples support a rate of 0.1 in any precision.
_SLACK = 1 + 1e-7


def meets_rate(errors: np.ndarray, examples: np.ndarray | int, rate: float) -> np.ndarray:
    """Whether `errors` among `examples` bound the expected error rate on new data by `rate`."""
    return errors + 1 <= rate * _SLACK * (examples + 1)


def check_sample_size(target: str, rate: float, count: int, examples: str) -> None:
    """Raise if `count` examples are too few to support `rate`, even with no error among them."""
    if rate <= 0:
        raise ValueError(f"No number of {examples} can promise {target}: allow some errors.")
    if count < (needed := math.ceil(1 / (rate * _SLACK)) - 1):
        raise ValueError(
            f"It takes at least {needed} {examples} to support {target}, but there are {count}. "
            f"Add more, or allow an error rate of 1/{count + 1} or above."
        )
