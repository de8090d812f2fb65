"""Short summaries of arrays, which tell a change from the rounding of another machine."""

import hashlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract.types import is_typed_key

# For each leaf, its shape and then a digest of its integers, or a few numbers for its floats.
Fingerprint: TypeAlias = list[list[Any]]

_MOST_NUMBERS = 2**27
_WIDTH, _PROJECTIONS = 2048, 3


def fingerprint(tree: PyTree) -> Fingerprint:
    """Of a larger array than 2²⁷ numbers, it covers evenly spaced rows that hold about so many."""
    prints = []
    for leaf in map(_on_host, jax.tree.leaves(tree)):
        step = -(-leaf.size // _MOST_NUMBERS)
        rows = leaf[::step] if step > 1 else leaf
        floating = jnp.issubdtype(leaf.dtype, jnp.floating)
        prints.append([str(leaf.shape), *(_projections(rows) if floating else [digest(rows)])])
    return prints


def digest(tree: PyTree) -> str:
    """A hash of the bits of all leaves, as JAX would hold them."""
    hashed = hashlib.sha256()
    for leaf in map(_on_host, jax.tree.leaves(tree)):
        held = np.ascontiguousarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        hashed.update(held.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()[:24]


def alike(first: Fingerprint, second: Fingerprint, tolerance: float) -> bool:
    """Whether the integers are equal, and each leaf of floats within `tolerance` of its norm."""

    def same(a: list[Any], b: list[Any]) -> bool:
        if a[0] != b[0] or isinstance(a[1], str) or isinstance(b[1], str):
            return a == b
        return np.allclose(a[1:], b[1:], rtol=0, atol=tolerance * a[1])

    return len(first) == len(second) and all(map(same, first, second))


def _on_host(leaf: Any) -> np.ndarray:
    typed = isinstance(leaf, jax.Array) and is_typed_key(leaf)
    return np.asarray(jax.random.key_data(leaf) if typed else leaf)


def _projections(values: np.ndarray) -> list[float]:
    """The norm, and random projections: a change of any kind moves each by about its own norm."""
    flat = np.asarray(values, np.float32).ravel()
    whole = flat.size - flat.size % _WIDTH
    body, tail = flat[:whole].reshape(-1, _WIDTH), flat[whole:]
    with np.errstate(all="ignore"):
        across = _DIRECTIONS[:, : len(tail)] @ tail
        rows = np.vstack([body @ _DIRECTIONS.T, across], dtype=np.float64)
        squares = np.einsum("ij,ij->i", body, body).sum(dtype=np.float64) + tail @ tail
        down = np.random.RandomState(1).standard_normal(rows.shape) if whole else 1
        found = [np.sqrt(squares), *(rows * down).sum(0)]
    return np.nan_to_num(found, posinf=0, neginf=0).tolist()


# NumPy promises never to change what this generator draws.
_DIRECTIONS = np.random.RandomState(0).standard_normal((_PROJECTIONS, _WIDTH)).astype(np.float32)
