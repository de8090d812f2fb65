"""Converting and checking inputs and labels: arrays with an example in each row, or a stream."""

import numbers
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Integer, PyTree

from calibrax_fn._contract.labels import fits_jax
from calibrax_fn._contract.positional import by_position
from calibrax_fn._training.inputs.streams import Stream, load, streamed_if_needed

_REMEDIES = {
    "inputs": "Turn texts and paths into numbers first, or pass `stream(inputs, transform=...)`.",
    "labels": "Number labels from 0 with `data.encode_labels`.",
}


class Examples(NamedTuple):
    """Inputs and labels that line up, row by row, and that JAX can hold."""

    inputs: PyTree
    labels: PyTree
    size: int


def as_examples(inputs: Any, labels: Any = None) -> Examples:
    """Check what a user has passed. Columns and data frames are read by position."""
    is_sequence = isinstance(labels, list | range) or (isinstance(labels, tuple) and len(labels))
    if is_sequence and all(isinstance(x, numbers.Number) for x in labels):
        labels = np.asarray(labels)
    inputs, labels = streamed_if_needed(inputs), jax.tree.map(by_position, labels)
    streamed = isinstance(inputs, Stream)
    stand_in = np.broadcast_to(np.float32(0), inputs.size) if streamed else inputs
    if not jax.tree.leaves(stand_in):
        raise ValueError("`inputs` holds no arrays.")
    leaves = named_leaves(stand_in, labels)
    for name, leaf in leaves:
        remedy = _REMEDIES["inputs" if name.startswith("`inputs") else "labels"]
        if not eqx.is_array(leaf) or leaf.ndim == 0:
            raise TypeError(f"{name} must be an array of examples, but is {leaf!r:.60}. {remedy}")
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUMmT":
            raise TypeError(f"{name} must be numbers, but has dtype {leaf.dtype}. {remedy}")
        if len(leaf) != len(leaves[0][1]):
            first, count = leaves[0][0], len(leaves[0][1])
            raise ValueError(f"{first} has {count} examples, but {name} has {len(leaf)}.")
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and not fits_jax(leaf):
            raise ValueError(f"{name} has integers that do not fit in JAX's 32 bits. {remedy}")
    return Examples(inputs, labels, len(leaves[0][1]))


def named_leaves(inputs: PyTree, labels: PyTree = None) -> list[tuple[str, Any]]:
    """Each array, with the name that an error should give it."""
    return [
        (f"`{name}{jax.tree_util.keystr(path)}`", leaf)
        for name, tree in (("inputs", inputs), ("labels", labels))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def is_class_labels(leaf: Any) -> bool:
    """Whether this is one integer for each example."""
    return eqx.is_array(leaf) and leaf.ndim == 1 and np.issubdtype(leaf.dtype, np.integer)


def take(data: PyTree, rows: Any) -> PyTree:
    """Some of the examples."""
    return jax.tree.map(lambda leaf: leaf[rows], data)


def fetch(inputs: PyTree, rows: np.ndarray) -> PyTree:
    """Some of the inputs, from memory or from a stream."""
    return load(inputs, rows) if isinstance(inputs, Stream) else take(inputs, rows)


def fixed_sample(size: int, count: int) -> Integer[np.ndarray, "count"]:
    """`count` random indices, the same on any machine. They repeat only if `size` is too small."""
    # NumPy promises never to change what this generator draws.
    draws = np.random.RandomState(0).randint(size, size=8 * count)
    return np.resize(list(dict.fromkeys(draws.tolist())), count)
