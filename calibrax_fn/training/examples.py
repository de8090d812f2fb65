"""Data as pytrees of arrays, with one example per entry of the first axis."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract.labels import fits_jax
from calibrax_fn.training.streams import Stream, load

_RENUMBER = "Number labels from 0 with `np.unique(labels, return_inverse=True)`."


def named_leaves(inputs: PyTree, labels: PyTree = None) -> list[tuple[str, Any]]:
    """Each array, with the name that an error should give it."""
    return [
        (f"`{name}{jax.tree_util.keystr(path)}`", leaf)
        for name, tree in (("inputs", inputs), ("labels", labels))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def example_count(inputs: PyTree, labels: PyTree = None) -> int:
    """How many examples there are. Data that JAX cannot hold, or that does not line up, raises."""
    if isinstance(inputs, Stream):
        inputs = np.broadcast_to(np.float32(0), inputs.size)
    leaves = named_leaves(inputs, labels)
    if not jax.tree.leaves(inputs):
        raise ValueError("`inputs` holds no arrays.")
    for name, leaf in leaves:
        if not eqx.is_array(leaf) or leaf.ndim == 0:
            raise TypeError(f"{name} must be an array of examples, but is {leaf!r:.60}.")
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU":
            raise TypeError(f"{name} must be numbers, but has dtype {leaf.dtype}. {_RENUMBER}")
        if len(leaf) != len(leaves[0][1]):
            first, count = leaves[0][0], len(leaves[0][1])
            raise ValueError(f"{first} has {count} examples, but {name} has {len(leaf)}.")
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and not fits_jax(leaf):
            raise ValueError(f"{name} has integers that do not fit in JAX's 32 bits. {_RENUMBER}")
    return len(leaves[0][1])


def take(data: PyTree, rows: Any) -> PyTree:
    """Some of the examples."""
    return jax.tree.map(lambda leaf: leaf[rows], data)


def fetch(inputs: PyTree, rows: np.ndarray) -> PyTree:
    """Some of the inputs, from memory or from a stream."""
    return load(inputs, rows) if isinstance(inputs, Stream) else take(inputs, rows)
