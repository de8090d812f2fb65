"""Which pairs of a batch are positive, and which negative."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from calibrax_fn._contract.labels import distinct_labels
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Labels, Where


class Members(NamedTuple):
    """What the masks need to know about each row or column."""

    labels: Integer[Array, "n"]
    kept: Bool[Array, "n"]
    index: Integer[Array, "n"]  # pyright: ignore[reportIncompatibleMethodOverride]


def members(labels: Labels, where: Where = None) -> Members:
    """The rows of a batch."""
    kept = jnp.ones(len(labels), bool) if where is None else jnp.asarray(where)
    return Members(jnp.asarray(labels), kept, jnp.arange(len(labels), dtype=jnp.int32))


def masks_between(
    rows: Members, columns: Members, own: Integer[Array, "rows"] | None = None
) -> tuple[Bool[Array, "rows columns"], Bool[Array, "rows columns"]]:
    """The positive and the negative pairs. A row is not paired with its `own` column."""
    valid = rows.kept[:, None] & columns.kept[None, :]
    same = rows.labels[:, None] == columns.labels[None, :]
    if own is not None:
        valid &= own[:, None] != columns.index[None, :]
    return valid & same, valid & ~same


@typechecked
def pair_masks(
    labels: Labels, *, where: Where = None
) -> tuple[Bool[Array, "batch batch"], Bool[Array, "batch batch"]]:
    """The `(positive, negative)` pairs of a batch, less the diagonal and the rows not in `where`.

    >>> positive, negative = cfn.pair_masks(jnp.array([7, 7, 3]))
    >>> positive[0].tolist(), negative[0].tolist()
    ([False, True, False], [False, False, True])
    """
    batch = members(distinct_labels(labels), where)
    return masks_between(batch, batch, batch.index)
