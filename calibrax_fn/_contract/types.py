"""The annotations of public functions, and the decorator that enforces them."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np
from beartype import beartype
from jaxtyping import Array, Bool, Float, Integer, Real, UInt32, jaxtyped
from jaxtyping import Key as KeyDtype

AnyArray: TypeAlias = Array | np.ndarray

Embeddings: TypeAlias = Real[AnyArray, "batch dim"]
Labels: TypeAlias = Integer[AnyArray, "batch"]
Where: TypeAlias = Bool[AnyArray, "batch"] | None
Similarity: TypeAlias = Real[AnyArray, "batch columns"]
PairMask: TypeAlias = Bool[AnyArray, "batch columns"]
LossValue: TypeAlias = Float[Array, ""] | Float[Array, "batch"]

Scalar: TypeAlias = float | int | np.floating | np.integer | Real[AnyArray, ""]
Size: TypeAlias = int | np.integer | Integer[AnyArray, ""]
Key: TypeAlias = KeyDtype[Array, ""] | UInt32[AnyArray, "_"]
Precision: TypeAlias = str | jax.lax.Precision

Function = TypeVar("Function", bound=Callable[..., Any])


def typechecked(function: Function) -> Function:
    """Check the arguments and the result against the annotations, shapes included."""
    return cast(Function, jaxtyped(typechecker=beartype)(function))
