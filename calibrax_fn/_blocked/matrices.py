"""The score matrices that losses and miners walk: within a batch, between two sets, or given."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from calibrax_fn._blocked.blocks import Block, ScoreMatrix
from calibrax_fn._contract.placement import free_axes
from calibrax_fn._contract.types import (
    Embeddings,
    Labels,
    PairMask,
    Precision,
    Reference,
    Similarity,
    Where,
)
from calibrax_fn._geometry.distances import from_products, to_points
from calibrax_fn._geometry.masks import masks_between, members
from calibrax_fn._geometry.products import gram, inner_products

# Up to this batch size all products are formed at once (6 MB), because the symmetry of the whole
# saves a third of the work. Past it they leave the cache, and each block forms its own.
_WHOLE_GRAM = 1250
_LEAST_TO_FOLD = 512


def batch_pairs(
    emb: Embeddings,
    labels: Labels,
    where: Where,
    measure: str,
    precision: Precision,
    reference: Reference,
) -> ScoreMatrix:
    """`measure` from the rows of a batch to each other, or to a reference set if there is one."""
    batch, products = members(labels, where), None
    ref_emb, ref_labels, ref_self = (
        reference.get(k) for k in ("ref_emb", "ref_labels", "ref_self")
    )
    if ref_emb is None or ref_labels is None:
        (points,) = to_points(measure, jnp.asarray(emb), where=batch.kept)
        columns, others, own = points, batch, batch.index
        if len(points) <= _WHOLE_GRAM and not free_axes():
            products = gram(points, precision)
    else:
        others = members(ref_labels, reference.get("ref_where"))
        sets = jnp.asarray(emb), jnp.asarray(ref_emb)
        points, columns = to_points(measure, *sets, where=others.kept)
        own = jnp.full(len(points), -1) if ref_self is None else jnp.asarray(ref_self)
    rows = points, batch, own.astype(jnp.int32), products
    read = functools.partial(_read_pairs, measure, precision)
    return ScoreMatrix(read, (len(points), len(columns)), rows, (columns, others))


def worth_folding(matrix: ScoreMatrix) -> bool:
    """Whether `half_of_pairs` saves more than its three programs cost."""
    return matrix.shape[0] >= _LEAST_TO_FOLD


def half_of_pairs(
    emb: Embeddings, labels: Labels, where: Where, measure: str, precision: Precision
) -> list[tuple[int, ScoreMatrix]]:
    """Three quarters of a batch's pairs, each with how often it counts in a symmetric sum."""
    kept, half = members(labels, where).kept, len(emb) // 2
    first, second = ((emb[s], labels[s], kept[s]) for s in (slice(half), slice(half, None)))
    across = Reference(ref_emb=second[0], ref_labels=second[1], ref_where=second[2])
    quarters = (1, first, Reference()), (1, second, Reference()), (2, first, across)
    return [(n, batch_pairs(*rows, measure, precision, others)) for n, rows, others in quarters]


def _read_pairs(measure: str, precision: Precision, rows: PyTree, shared: PyTree) -> Block:
    (points, anchors, own, products), (columns, others) = rows, shared
    if products is None:
        products = inner_products(points, columns, precision)
    positive, negative = masks_between(anchors, others, own)
    scores = from_products(measure, products, points, columns, positive | negative)
    return Block(scores, positive, negative, anchors.index)


def given_matrix(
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
