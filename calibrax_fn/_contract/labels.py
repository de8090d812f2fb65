"""Bringing labels of any integer dtype to JAX without merging or wrapping any of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Integer

from calibrax_fn._contract.options import is_traced
from calibrax_fn._contract.types import REFERENCE_KEYWORDS, AnyArray


def fits_jax(labels: Integer[AnyArray, "*shape"]) -> bool:
    """Whether every label survives JAX's cast of 64-bit NumPy integers to 32 bits."""
    if not isinstance(labels, np.ndarray):
        return True
    dtype = jax.dtypes.canonicalize_dtype(labels.dtype)
    return dtype == labels.dtype or np.array_equal(labels.astype(dtype), labels)


def distinct_labels(labels: Integer[AnyArray, "batch"]) -> Integer[AnyArray, "batch"]:
    """Labels that JAX can hold, equal exactly where the given ones are."""
    return labels if fits_jax(labels) else np.unique(labels, return_inverse=True)[1]


def comparable_labels(arguments: dict[str, Any]) -> dict[str, Any]:
    """The `labels` of a call, and its `ref_labels`, ready to be compared in JAX."""
    given = [name for name in REFERENCE_KEYWORDS if arguments.get(name) is not None]
    if not given:
        return {"labels": distinct_labels(arguments["labels"])}
    if not {"ref_emb", "ref_labels"} <= set(given):
        raise ValueError(f"A reference set needs `ref_emb` and `ref_labels`, but got only {given}.")
    both = arguments["labels"], arguments["ref_labels"]
    if not any(map(is_traced, both)) and not (
        all(map(fits_jax, both)) and both[0].dtype == both[1].dtype
    ):
        codes = np.unique(
            np.concatenate([np.asarray(x, object) for x in both]), return_inverse=True
        )
        both = np.split(codes[1], [len(both[0])])
    elif not all(map(fits_jax, both)):
        raise ValueError("Labels beyond 32 bits cannot be compared with traced ones.")
    elif both[0].dtype != both[1].dtype:
        both = [jnp.asarray(x).astype(int) for x in both]
    return {"labels": both[0], "ref_labels": both[1]}


def class_indices(
    labels: Integer[AnyArray, "batch"], num_classes: int, where: Bool[AnyArray, "batch"] | None
) -> Integer[AnyArray, "batch"]:
    """Labels as rows of a table of classes. One outside it raises or, under tracing, becomes -1."""
    if is_traced(labels):
        wide = labels.astype(int)
        return jnp.where((wide >= 0) & (wide < num_classes), wide, -1)
    labels = np.asarray(labels)
    outside = (labels < 0) | (labels >= num_classes)
    if not is_traced(where):
        wrong = labels[outside if where is None else outside & np.asarray(where)]
        if wrong.size:
            raise ValueError(
                f"Label {wrong[0]} is outside the loss's table of {num_classes} classes: "
                f"labels must be from 0 to {num_classes - 1}."
            )
    return np.where(outside, -1, labels.astype(np.int32))
