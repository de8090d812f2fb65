"""The settings of a model that its weights are only good for."""

from typing import Any

import equinox as eqx


def recorded() -> Any:
    """A static field, a number or a string, that a checkpoint records and will not load without."""
    return eqx.field(static=True, metadata={"recorded": True})
