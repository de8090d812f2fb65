"""The scores of a batch against a table of classes, which a classification loss reduces."""

from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Real

from calibrax_fn._contract.facts import note_facts
from calibrax_fn._contract.types import (
    AnyArray,
    Distance,
    Embeddings,
    Key,
    Labels,
    Precision,
    Scalar,
    Where,
)
from calibrax_fn._geometry.reductions import lookup
from calibrax_fn._losses._kernels.class_sampling import sampled_classes
from calibrax_fn._losses.params.containers import LinearHead, Proxies, check_width
from calibrax_fn._losses.params.marks import Frozen, without_marks
from calibrax_fn._miners.mined import Mined, named_rows


class ClassOptions(TypedDict, total=False):
    """The keywords that all losses over classes share.

    Attributes:
        sample_rate: The share of the classes to score, as in partial FC. Below 1 it needs a `key`.
        mined: A miner's selection. Only the rows that it names count.
        precision: `"highest"`, the default, asks for full float32 products.
    """

    sample_rate: Scalar
    mined: Mined | None
    precision: Precision


class CrossEntropyOptions(ClassOptions, total=False):
    """`ClassOptions`, and two more for a loss that is a cross-entropy.

    Attributes:
        label_smoothing: The share of the target that is spread evenly over all classes.
        class_weights: A factor on the terms of each class. The mean still divides by the rows.
    """

    label_smoothing: Scalar
    class_weights: Real[AnyArray, "classes"] | None


class ClassScores(NamedTuple):
    """A batch and a table of classes, whose scores have not been computed yet.

    Attributes:
        table: The classes to score: all of them, or the sample.
        emb, labels: The batch. The labels are rows of `table`.
        where: The rows that count: those that are not masked, and that a miner has named.
        num_classes: How many classes there are, sampled or not.
        distance, precision, label_smoothing: As they were given.
        row_weights: Each row's entry of `class_weights`.
    """

    table: Proxies | LinearHead
    emb: Embeddings
    labels: Labels
    where: Bool[Array, "batch"]
    num_classes: int
    distance: Distance | None
    precision: Precision
    label_smoothing: Any
    row_weights: Any


def class_scores(
    table: Proxies | LinearHead | Frozen,
    emb: Embeddings,
    labels: Labels,
    key: Key | None = None,
    where: Where = None,
    *,
    distance: Distance | None = None,
    **shared: Unpack[CrossEntropyOptions],
) -> ClassScores:
    """The scores of each row against each class: a head's logits, or cosines to the best proxy.

    Args:
        table: The classes.
        emb, labels, key, where: The loss's own arguments.
        distance: For proxies, score by this distance and not by the cosine.
        **shared: The loss's shared keywords.

    >>> proxies = cfn.init_proxies(10, 3, key=jax.random.key(0))
    >>> custom.class_scores(proxies, jnp.eye(3), jnp.arange(3)).where.tolist()
    [True, True, True]
    """
    classes, mined = without_marks(table), shared.get("mined")
    check_width(classes, emb)
    natural = "euclidean" if isinstance(classes, LinearHead) else "cosine"
    note_facts(distance=distance or natural, mined=mined is not None)
    kept = jnp.ones(len(emb), bool) if where is None else jnp.asarray(where)
    kept = kept if mined is None else kept & named_rows(mined, len(emb))
    count, weights = len(classes.weight), shared.get("class_weights")
    row_weights = 1.0 if weights is None else per_row(weights, labels, count, name="class_weights")
    chosen = sampled_classes(count, labels, kept, shared.get("sample_rate", 1), key)
    if chosen is not None:
        # No class is taken twice, so the gradient's scatter has no sum whose order could vary.
        classes = jax.tree.map(
            lambda x: x.at[chosen].get(unique_indices=True, indices_are_sorted=True), classes
        )
        labels = jnp.searchsorted(chosen, labels)
    precision, smoothing = shared.get("precision", "highest"), shared.get("label_smoothing")
    return ClassScores(
        classes, emb, labels, kept, count, distance, precision, smoothing, row_weights
    )


def per_row(values: Any, labels: Labels, num_classes: int, *, name: str = "values") -> Any:
    """For each row, the value of its class. A scalar stays as it is.

    Args:
        values: A scalar, or one value for each class.
        labels, num_classes: The loss's labels, and how many classes there are.
        name: What an error calls `values`.

    >>> custom.per_row(jnp.array([0.25, 0.5]), jnp.array([1, 1, 0]), 2).tolist()
    [0.5, 0.5, 0.25]
    """
    if not getattr(values, "ndim", 0):
        return values
    if len(values) != num_classes:
        raise ValueError(f"`{name}` has {len(values)} values, but there are {num_classes} classes.")
    return lookup(values, labels)
