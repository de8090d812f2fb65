"""Running a model in bfloat16, while its parameters, statistics and loss stay in float32."""

import contextlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


class _FullPrecision(eqx.nn.StatefulLayer):
    """BatchNorm between two casts. Running means that move by 1% would round away in bfloat16."""

    layer: eqx.nn.BatchNorm

    def __call__(self, x: Array, state: Any, **keywords: Any) -> tuple[Array, Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        y, state = self.layer(x.astype(float), state, **keywords)
        return y.astype(x.dtype), state


def check_compute_dtype(dtype: Any) -> np.dtype | None:
    """bfloat16, or `None` to leave the model as it is."""
    if dtype is not None and jnp.dtype(dtype).name not in ("bfloat16", "float32"):
        raise ValueError(
            f"`compute_dtype` must be bfloat16 or float32, but got {jnp.dtype(dtype)}. Gradients "
            "in float16 would underflow without loss scaling."
        )
    return None if dtype is None else jnp.dtype(dtype)


def cast_floats(tree: PyTree, dtype: Any) -> PyTree:
    """A model, its inputs or its outputs, with their floats in `dtype`."""

    def is_norm(node: Any) -> bool:
        return isinstance(node, eqx.nn.BatchNorm)

    def cast(node: Any) -> Any:
        if is_norm(node):
            return _FullPrecision(layer=node)  # pyright: ignore[reportCallIssue]
        floating = eqx.is_array(node) and jnp.issubdtype(node.dtype, jnp.floating)
        return node.astype(dtype) if floating else node

    return jax.tree.map(cast, tree, is_leaf=is_norm)


@contextlib.contextmanager
def explaining_mixed_dtypes(compute_dtype: Any) -> Iterator[None]:
    """Say what to do when a model makes float32 values of its own, and a layer refuses them."""
    try:
        yield
    except TypeError as error:
        if compute_dtype is not None and "same dtypes" in str(error):
            error.add_note(
                "`compute_dtype` casts parameters and float inputs only. Where the model turns "
                "integers into floats, as in `pixels / 255`, cast them to its weights' dtype."
            )
        raise
