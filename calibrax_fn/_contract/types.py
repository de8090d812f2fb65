"""The annotations of public functions."""

from typing import Any, Literal, Protocol, TypeAlias, TypedDict, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer, Real, UInt32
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
Reduction: TypeAlias = Literal["mean", "sum", "none"]
Distance: TypeAlias = Literal["euclidean", "euclidean_squared", "l2", "l2_squared", "cosine"]
PrecisionName: TypeAlias = Literal[
    "highest", "high", "default", "float32", "tensorfloat32", "bfloat16"
]
Precision: TypeAlias = PrecisionName | jax.lax.Precision


class Reference(TypedDict, total=False):
    """A reference set: the rows that a batch is compared with, in place of itself.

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


@runtime_checkable
class Loss(Protocol):
    """A loss on a batch, as the trainer and the transforms call it."""

    def __call__(self, params: Any, emb: Any, labels: Any, key: Any, /) -> Any: ...


def is_typed_key(leaf: Any) -> bool:
    """Whether an array holds keys from `jax.random.key`, which NumPy cannot."""
    return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
