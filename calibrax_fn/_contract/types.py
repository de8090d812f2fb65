"""The annotations of public functions, and the decorator that enforces them."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, cast

import jax
import jax.numpy as jnp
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


class Reference(TypedDict, total=False):
    """Another set of rows to pair a batch with, in place of the batch itself.

    Attributes:
        ref_emb, ref_labels: The set. Every row of the batch is paired with every row of it.
        ref_where: Its rows that count.
        ref_self: For each row of the batch, its own place in the set, or -1. That pair is left out.
    """

    ref_emb: Real[AnyArray, "references dim"] | None
    ref_labels: Integer[AnyArray, "references"] | None
    ref_where: Bool[AnyArray, "references"] | None
    ref_self: Integer[AnyArray, "batch"] | None


REFERENCE_KEYWORDS = tuple(Reference.__annotations__)


class Loss(Protocol):
    """A loss on a batch. `inspect.signature` and `help` show its own hyperparameters."""

    def __call__(
        self,
        params: Any,
        emb: Embeddings,
        labels: Labels,
        key: Key | None = None,
        *,
        where: Where = None,
        reduction: str = "mean",
        **hyperparameters: Any,
    ) -> Any: ...


class Twin(Protocol):
    """A pair loss on a matrix of scores."""

    def __call__(
        self,
        params: Any,
        similarity: Similarity,
        positive_mask: PairMask,
        valid_mask: PairMask | None = None,
        *,
        reduction: str = "mean",
        **hyperparameters: Any,
    ) -> Any: ...


Function = TypeVar("Function", bound=Callable[..., Any])


def typechecked(function: Function) -> Function:
    """Check the arguments and the result against the annotations, shapes included."""
    return cast(Function, jaxtyped(typechecker=beartype)(function))


def is_typed_key(leaf: Any) -> bool:
    """Whether an array holds keys from `jax.random.key`, which NumPy cannot."""
    return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
