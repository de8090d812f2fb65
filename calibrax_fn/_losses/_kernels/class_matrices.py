"""Scores between the rows of a batch and a table of classes."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, PyTree

from calibrax_fn._blocked.blocks import Block, ScoreMatrix
from calibrax_fn._contract.compiled import Arguments, compiled_entry
from calibrax_fn._contract.labels import class_indices
from calibrax_fn._contract.options import angle
from calibrax_fn._contract.placement import split_along
from calibrax_fn._contract.typechecking import Function
from calibrax_fn._contract.types import Embeddings, Labels, Precision, Scalar, Where
from calibrax_fn._geometry.distances import SIMILARITY, from_products, to_points
from calibrax_fn._geometry.masks import Members, masks_between, members
from calibrax_fn._geometry.products import inner_products
from calibrax_fn._geometry.reductions import is_column, row_pick
from calibrax_fn._geometry.vectors import normalize, working_dtype
from calibrax_fn._losses.params.containers import LinearHead, Proxies, check_width
from calibrax_fn._losses.params.marks import Frozen, unfreeze, without_marks


class ClassBlock(NamedTuple):
    """Some rows of a batch, scored against some classes."""

    scores: Float[Array, "rows classes"]
    others: Bool[Array, "rows classes"]  # All but the row's own class; none for a masked row.
    own: Float[Array, "rows"]  # The score of the row's own class, or 0 if it is not among these.
    kept: Bool[Array, "rows"]
    anchors: Integer[Array, "rows"]


class Scoring(NamedTuple):
    """How a row is scored against a class that has proxies. A head gives its logits.

    A class scores its best centre or, with `softness`,
    their softmax-weighted mean at that temperature.
    """

    measure: str
    precision: Precision
    softness: Scalar | None = None


def against_classes(
    params: Proxies | LinearHead | Frozen, emb: Embeddings, batch: Members, scoring: Scoring
) -> ScoreMatrix:
    """The batch as rows and the classes as columns.

    On a mesh each device scores its own classes, so that none needs the whole table.
    """
    table = without_marks(params)
    if isinstance(table, LinearHead):
        dtype = working_dtype(emb, table.weight)
        points, centres = jnp.asarray(emb, dtype), [table.weight.astype(dtype)]
        bias = table.bias.astype(dtype)
    else:
        *centres, points = to_points(
            scoring.measure, *jnp.unstack(table.weight, axis=1), jnp.asarray(emb), where=batch.kept
        )
        bias = None
    read = functools.partial(_read_rows, scoring.measure, scoring.precision)
    shape = len(points), len(table.weight)
    shared = *split_along((centres, bias), 0), scoring.softness
    return ScoreMatrix(read, shape, (points, batch), shared, by_columns=True)


def _read_rows(measure: str, precision: Precision, rows: PyTree, shared: PyTree) -> ClassBlock:
    (points, batch), (centres, bias, softness) = rows, shared
    each = (
        from_products(measure, inner_products(points, c, precision), points, c, batch.kept[:, None])
        for c in centres
    )
    beats = jnp.greater if measure == SIMILARITY else jnp.less
    scores = _best(each, beats) if softness is None else _soft_best(list(each), softness)
    scores = split_along(scores if bias is None else scores + bias[None, :], 1)
    others = batch.kept[:, None] & ~is_column(batch.labels, scores.shape[1])
    return ClassBlock(scores, others, row_pick(scores, batch.labels), batch.kept, batch.index)


def runs_of_classes(
    params: Proxies | LinearHead | Frozen, emb: Embeddings, batch: Members, scoring: Scoring
) -> ScoreMatrix:
    """The same scores, read a run of classes at a time, each against the whole batch."""
    table = without_marks(params)
    classes = members(jnp.arange(len(table.weight), dtype=jnp.int32))
    read = functools.partial(_read_run, scoring.measure, scoring.precision)
    shared = emb, batch, scoring.softness
    return ScoreMatrix(read, (len(table.weight), len(emb)), (table, classes), shared)


def _read_run(measure: str, precision: Precision, rows: PyTree, shared: PyTree) -> ClassBlock:
    (table, classes), (emb, batch, softness) = rows, shared
    place = batch.labels.astype(jnp.int32) - classes.index[0]
    scoring = Scoring(measure, precision, softness)
    matrix = against_classes(table, emb, batch._replace(labels=place), scoring)
    block = matrix.read(matrix.rows, matrix.shared)
    own = jnp.where((place >= 0) & (place < classes.kept.sum()), block.own, 0)
    return block._replace(others=block.others & classes.kept[None, :], own=own)


def classes_against(
    params: Proxies | Frozen, emb: Embeddings, labels: Labels, where: Where, precision: Precision
) -> ScoreMatrix:
    """Cosines with the classes as rows and the batch as columns."""
    weight = without_marks(params).weight
    classes = members(jnp.arange(len(weight), dtype=labels.dtype))
    # Transposed, because XLA's CPU product is twice as fast for this gradient's shape that way.
    shared = normalize(emb).T, members(labels, where)
    read = functools.partial(_read_classes, precision)
    return ScoreMatrix(read, (len(weight), len(emb)), (weight, classes), shared)


def _read_classes(precision: Precision, rows: PyTree, shared: PyTree) -> Block:
    (weight, classes), (points, batch) = rows, shared
    each = (
        jnp.matmul(normalize(c), points, precision=precision) for c in jnp.unstack(weight, axis=1)
    )
    scores = _best(each, jnp.greater)
    return Block(scores, *masks_between(classes, batch), classes.index)


def _best(each: Iterable[Array], beats: Callable[[Array, Array], Array]) -> Array:
    """The score of each class's best centre. The first of equals wins, and gets the gradient."""
    return functools.reduce(lambda a, b: jnp.where(beats(b, a) | jnp.isnan(b), b, a), each)


def _soft_best(each: list[Array], temperature: Array) -> Array:
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, each))
    weights = [jnp.exp((s - peak) * (1 / temperature)) for s in each]
    return peak + sum(w * (s - peak) for w, s in zip(weights, each, strict=True)) / sum(weights)


def on_table(function: Function) -> Function:
    """Make public a function of a table of classes, embeddings and perhaps their labels."""

    def prepare(arguments: Arguments) -> Arguments:
        table = unfreeze(arguments["params"])
        check_width(table, arguments["emb"])
        given = [name for name in arguments if name == "labels"]
        return {name: class_indices(arguments[name], len(table.weight), None) for name in given}

    return compiled_entry(
        function, prepare=prepare, run=lambda f, a: f(**a), checks={"max_angle": angle}
    )


@on_table
def class_logits(
    params: Proxies | LinearHead | Frozen, emb: Embeddings, *, precision: Precision = "highest"
) -> Float[Array, "batch classes"]:
    """The score of every class, with no margin and no scale: for prediction.

    For proxies it is the cosine to the class's best centre; for a head, its logits.

    >>> cfn.class_logits(cfn.Proxies(jnp.eye(2)[:, None]), jnp.array([[0.0, 2.0]])).tolist()
    [[0.0, 1.0]]
    """
    unlabelled = members(jnp.zeros(len(emb), jnp.int32))
    matrix = against_classes(params, emb, unlabelled, Scoring(SIMILARITY, precision))
    return matrix.read(matrix.rows, matrix.shared).scores
