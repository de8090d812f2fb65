"""The score matrices that losses and miners walk: within a batch, between two sets, or given."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from calibrax_fn._contract.types import Embeddings, Labels, PairMask, Precision, Similarity, Where
from calibrax_fn.geometry.blocks import Block, ScoreMatrix
from calibrax_fn.geometry.distances import from_products, to_points
from calibrax_fn.geometry.masks import masks_between, members
from calibrax_fn.geometry.products import gram, inner_products

# Up to this batch size all products are formed at once (16 MB), because the symmetry of the whole
# saves a third of the work. Past it they leave the cache, and each block forms its own.
_WHOLE_GRAM = 2048


def within_batch(
    emb: Embeddings, labels: Labels, where: Where, measure: str, precision: Precision
) -> ScoreMatrix:
    """`measure` between the rows of a batch."""
    batch = members(labels, where)
    (points,) = to_points(measure, jnp.asarray(emb), where=batch.kept)
    products = gram(points, precision) if len(points) <= _WHOLE_GRAM else None
    read = functools.partial(_read_within, measure, precision)
    return ScoreMatrix(read, (len(points),) * 2, (points, batch, products), (points, batch))


def _read_within(measure: str, precision: Precision, rows: PyTree, shared: PyTree) -> Block:
    (points, anchors, products), (columns, others) = rows, shared
    if products is None:
        products = inner_products(points, columns, precision)
    positive, negative = masks_between(anchors, others, same_set=True)
    scores = from_products(measure, products, points, columns, positive | negative)
    return Block(scores, positive, negative, anchors.index)


def given_scores(
    scores: Similarity | Float[Array, "batch columns"],
    positive_mask: PairMask,
    valid_mask: PairMask | None,
) -> ScoreMatrix:
    """A matrix that the caller has computed."""
    height, width = scores.shape
    valid = jnp.ones(scores.shape, bool) if valid_mask is None else jnp.asarray(valid_mask)
    anchors = jnp.arange(height, dtype=jnp.int32)
    rows = Block(jnp.asarray(scores), valid & positive_mask, valid & ~positive_mask, anchors)
    return ScoreMatrix(_read_given, (height, width), rows, None)


def _read_given(rows: Block, _: None) -> Block:
    return rows
