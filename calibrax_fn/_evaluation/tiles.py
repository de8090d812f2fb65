"""A comparison cut into square tiles that stay in cache.

A pair's score does not depend on the tile it is computed in, or on which side is the query. So a
score from one pass can be compared exactly with those of the next, and queries searched against
each other need only one triangle of tiles.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from calibrax_fn._evaluation.comparison import Comparison, Side
from calibrax_fn._evaluation.scoring import scores_between

_TILE = 512
# The length of a tile is a multiple of this.
GRAIN = 32


class Tiles(NamedTuple):
    """One side as `(tiles, rows of a tile, ...)`. The last tile is filled up with other rows."""

    side: Side
    real: Bool[Array, "tiles rows"]


def cut_into_tiles(comparison: Comparison) -> tuple[Tiles, Tiles, Bool[np.ndarray, "rows columns"]]:
    """The queries, the gallery, and which tiles of their matrix can hold a positive pair."""
    queries = _cut(comparison.queries)
    items = queries if comparison.pairing.symmetric else _cut(comparison.items)
    a, b = (np.asarray(tiles.side.labels) for tiles in (queries, items))
    return queries, items, (a[:, :1] <= b[:, -1]) & (b[:, 0] <= a[:, -1:])


def _cut(side: Side) -> Tiles:
    count = len(side.labels)
    size = min(_TILE, count + -count % GRAIN)
    slots = np.arange(count + -count % size).reshape(-1, size)
    rows = np.minimum(slots, count - 1)
    return jax.device_put(
        Tiles(Side(*(np.asarray(x)[rows] for x in side)), jnp.asarray(slots < count))
    )


def tile_scores(
    queries: Tiles, items: Tiles, i: Array, j: Array, distance: str, *, positive: bool
) -> Float[Array, "rows columns"]:
    """The scores of tile `(i, j)`'s positive or negative pairs, with `-inf` elsewhere."""
    a, b = jax.tree.map(lambda x: x[i], queries), jax.tree.map(lambda x: x[j], items)
    same = a.side.labels[:, None] == b.side.labels[None, :]
    wanted = same & (a.side.groups[:, None] != b.side.groups[None, :]) if positive else ~same
    valid = wanted & jnp.logical_and(a.real[:, None], b.real[None, :])
    return scores_between(a.side.points, b.side.points, valid, distance)
