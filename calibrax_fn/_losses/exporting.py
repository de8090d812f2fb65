"""Letting `jax.export` serialise programs that take a loss's parameters."""

from typing import Any

import equinox as eqx
import jax

from calibrax_fn._losses.classes.adaface import AdaFaceParams
from calibrax_fn._losses.classes.center import Centers
from calibrax_fn._losses.params.containers import (
    Boundary,
    LinearHead,
    LogitScale,
    Proxies,
    RunningHistogram,
)


def _register(*examples: eqx.Module) -> None:
    """Let `jax.export` serialise programs that take this class, in each of its static variants."""
    kind = type(examples[0])
    variants = [jax.tree.structure(example).node_data()[1] for example in examples]  # pyright: ignore[reportOptionalSubscript]
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"calibrax_fn.{kind.__name__}",
        serialize_auxdata=lambda static: bytes([variants.index(static)]),
        deserialize_auxdata=lambda stored: variants[stored[0]],
    )


_SOME: Any = 0.0
_register(Proxies(_SOME))
_register(LinearHead(_SOME, _SOME))
_register(LogitScale(_SOME, _SOME, True), LogitScale(_SOME, _SOME, False))
_register(Boundary(_SOME, True), Boundary(_SOME, False))
_register(RunningHistogram(_SOME))
_register(AdaFaceParams(_SOME, _SOME, _SOME))
_register(Centers(_SOME))
