"""Short summaries of arrays that reveal a real change, but tolerate differences in rounding."""

import hashlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from calibrax_fn._contract.types import is_typed_key

# For each leaf, its shape and then a digest of its integers, or a few numbers for its floats.
Fingerprint: TypeAlias = list[list[Any]]

_MAX_ELEMENTS = 2**28
_BLOCK_ELEMENTS, _WIDTH = 2**18, 2048
# NumPy promises never to change what this generator draws.
_PROJECTION = np.random.RandomState(0).standard_normal((_WIDTH, 3)).astype(np.float32)


def fingerprint(tree: PyTree) -> Fingerprint:
    """Summarise each leaf. Beyond 2²⁸ elements, only evenly spaced rows are read."""
    prints = []
    for leaf in map(_on_host, jax.tree.leaves(tree)):
        rows = np.atleast_1d(leaf)[:: max(-(-leaf.size // _MAX_ELEMENTS), 1)]
        step = max(_BLOCK_ELEMENTS * len(rows) // max(rows.size, 1), 1)
        pieces = [rows[start : start + step] for start in range(0, len(rows), step)]
        floating = jnp.issubdtype(leaf.dtype, jnp.floating)
        prints.append([str(leaf.shape), *(_projections(pieces) if floating else [digest(pieces)])])
    return prints


def digest(tree: PyTree) -> str:
    """A hash of the bits of all leaves, as JAX would hold them."""
    hashed = hashlib.sha256()
    for leaf in map(_on_host, jax.tree.leaves(tree)):
        held = np.ascontiguousarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        hashed.update(held.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()[:24]


def are_close(first: Fingerprint, second: Fingerprint, tolerance: float) -> bool:
    """Whether the integers are equal, and each leaf of floats within `tolerance` of its norm."""

    def same(a: list[Any], b: list[Any]) -> bool:
        if a[0] != b[0] or isinstance(a[1], str) or isinstance(b[1], str):
            return a == b
        return np.allclose(a[1:], b[1:], rtol=0, atol=tolerance * a[1])

    return len(first) == len(second) and all(map(same, first, second))


def _on_host(leaf: Any) -> np.ndarray:
    typed = isinstance(leaf, jax.Array) and is_typed_key(leaf)
    return np.asarray(jax.random.key_data(leaf) if typed else leaf)


def _projections(pieces: list[np.ndarray]) -> list[float]:
    """The norm, and three random projections. Adding `d` moves each projection by about `|d|`."""
    rows: list[np.ndarray] = [np.zeros((0, 3))]
    squares = 0.0
    with np.errstate(all="ignore"):
        for piece in pieces:
            flat = np.asarray(piece, np.float32).ravel()
            whole = flat.size - flat.size % _WIDTH
            squares += float(flat @ flat)
            rows.append(flat[:whole].reshape(-1, _WIDTH) @ _PROJECTION)
            rows.append(flat[None, whole:] @ _PROJECTION[: flat.size - whole])
        stacked = np.concatenate(rows)
        signs = np.random.RandomState(1).choice([-1, 1], stacked.shape)
        return np.nan_to_num([squares**0.5, *(stacked * signs).sum(0)], posinf=0, neginf=0).tolist()
