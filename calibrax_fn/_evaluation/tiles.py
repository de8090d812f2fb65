"""The score matrix, divided into square tiles that fit in the CPU's cache.

A pair's score does not depend on the tile that it is computed in, or on which of the two is the
query. So scores from different passes can be compared exactly, and a search of the queries against
each other needs only one triangle of the tiles.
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
TILE_MULTIPLE = 32


class Tiles(NamedTuple):
    """The queries or the gallery as `(tiles, rows per tile, ...)`, padded with the last row."""

    side: Side
    not_padding: Bool[Array, "tiles rows"]


def cut_into_tiles(comparison: Comparison) -> tuple[Tiles, Tiles, Bool[np.ndarray, "rows columns"]]:
    """Tile the queries and the gallery, and mark the tiles that can contain a positive pair."""
    queries = _cut(comparison.queries)
    items = queries if comparison.pairing.symmetric else _cut(comparison.items)
    a, b = (np.asarray(tiles.side.labels) for tiles in (queries, items))
    return queries, items, (a[:, :1] <= b[:, -1]) & (b[:, 0] <= a[:, -1:])


def _cut(side: Side) -> Tiles:
    count = len(side.labels)
    size = min(_TILE, count + -count % TILE_MULTIPLE)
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
    valid = wanted & jnp.logical_and(a.not_padding[:, None], b.not_padding[None, :])
    return scores_between(a.side.points, b.side.points, valid, distance)
