"""Cosine similarity and the distances, all from inner products."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from calibrax_fn._contract.compiled import compiled_entry
from calibrax_fn._contract.options import nan_unless
from calibrax_fn._contract.placement import varying_like
from calibrax_fn._contract.typechecking import Function
from calibrax_fn._contract.types import AnyArray, Distance, Precision
from calibrax_fn._geometry.products import gram, inner_products
from calibrax_fn._geometry.vectors import (
    kept_rows,
    normalize,
    rough_centre,
    with_slope_of,
    working_dtype,
)

# Beside the distances, a measure may be the cosine similarity, or the raw inner product.
SIMILARITY, PRODUCT = "similarity", "product"


def keeps_lengths(measure: str) -> bool:
    """Whether it is on the raw vectors, and not on unit ones."""
    return measure.startswith("euclidean")


def to_points(
    measure: str, *sets: Float[Array, "_ dim"], where: Bool[Array, "_"] | None = None
) -> list[Float[Array, "_ dim"]]:
    """The vectors whose inner products give `measure`. `where` marks the last set's real rows."""
    dtype = working_dtype(*sets)
    if measure == PRODUCT:
        return [x.astype(dtype) for x in sets]
    if keeps_lengths(measure):
        others = [jnp.ones(len(x), bool) for x in sets[:-1]]
        real = None if where is None else jnp.concatenate([*others, where])
        centre = rough_centre(jnp.concatenate([x.astype(dtype) for x in sets]), real)
        return [x.astype(dtype) - centre for x in sets]
    return [normalize(x.astype(dtype)) for x in sets]


def from_products(
    measure: str,
    products: Float[Array, "rows columns"],
    rows: Float[Array, "rows dim"],
    columns: Float[Array, "columns dim"],
    needed: Bool[Array, "#rows #columns"],
) -> Float[Array, "rows columns"]:
    """`measure` between points, given their products. It is accurate wherever it is `needed`."""
    if measure in (SIMILARITY, PRODUCT):
        return products
    if measure == "cosine":
        return 1 - products
    size = jnp.square(rows).sum(1, keepdims=True) + jnp.square(columns).sum(1)[None]
    squared = size - 2 * products
    if measure == "l2_squared":
        return squared
    squared = _without_cancellation(squared, *jax.lax.stop_gradient((size, rows, columns)), needed)
    return squared if measure == "euclidean_squared" else safe_sqrt(squared)


@jax.custom_jvp
def _without_cancellation(
    squared: Float[Array, "rows columns"],
    size: Float[Array, "rows columns"],
    rows: Float[Array, "rows dim"],
    columns: Float[Array, "columns dim"],
    needed: Bool[Array, "#rows #columns"],
) -> Float[Array, "rows columns"]:
    """Squared distances, from differences where `‖a‖² + ‖b‖² − 2ab` has lost half its digits."""
    eps = float(jnp.finfo(squared.dtype).eps)

    def lost(squared: Array) -> Array:
        return squared < eps**0.5 * size

    def from_differences(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        exact = jax.lax.map(lambda row: jnp.square(row[None] - columns).sum(1), rows)
        # Points closer than their own rounding have no direction between them to follow.
        exact = jnp.where(exact <= eps**2 * size, 0, exact)
        # Entry by entry, so that no distance depends on what else is in its block.
        better = jnp.where(lost(carry[1]), exact, carry[1])
        return jnp.zeros_like(cancelled), with_slope_of(better, carry[1])

    cancelled = (needed & lost(squared)).any()
    # A loop of at most one trip, because `vmap` runs both branches of a `cond`.
    start = varying_like((cancelled, squared), squared)
    return jax.lax.while_loop(lambda carry: carry[0], from_differences, start)[1]


_without_cancellation.defjvp(lambda primals, moved: (_without_cancellation(*primals), moved[0]))


@jax.custom_jvp
def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`sqrt(x)`, but 0 with zero gradient where rounding has taken `x` to 0 or below."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


# The gradient then keeps the root alone.
safe_sqrt.defjvps(
    lambda dx, root, _: dx * jnp.where(root == 0, 0, 0.5 / jnp.where(root == 0, 1, root))
)


def sine(cos: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`sin θ` from `cos θ`, with a finite gradient at both poles."""
    return safe_sqrt((1 - cos) * (1 + cos))


def cos_of_sum(cos: Float[Array, "*shape"], angle: Any) -> Float[Array, "*shape"]:
    """`cos(θ + angle)` from `cos θ`."""
    return cos * jnp.cos(angle) - sine(cos) * jnp.sin(angle)


def _matrix(measure: str, a: Array, b: Array | None, precision: Precision) -> Array:
    """NaN in the pairs of a row that is not finite. Masking those out masks its gradient too."""
    sets = [a] if b is None else [a, b]
    finite = [jnp.isfinite(x).all(1) for x in sets]
    matrix = _finite_matrix(measure, precision, *map(kept_rows, sets, finite))
    good = finite[0][:, None] & finite[-1][None, :]
    return jnp.where(good, matrix, nan_unless(good, matrix.dtype))


def _finite_matrix(measure: str, precision: Precision, a: Array, b: Array | None = None) -> Array:
    if b is None:
        (a,) = to_points(measure, a)
        apart = ~jnp.eye(len(a), dtype=bool)
        matrix = from_products(measure, gram(a, precision), a, a, apart)
        return matrix if measure == SIMILARITY else jnp.where(apart, matrix, 0)
    a, b = to_points(measure, a, b)
    return from_products(measure, inner_products(a, b, precision), a, b, jnp.ones((1, 1), bool))


def _public(function: Function) -> Function:
    return compiled_entry(function, prepare=lambda _: {}, run=lambda f, a: f(**a), checks={})


@_public
def cosine_similarity(
    a: Real[AnyArray, "rows dim"],
    b: Real[AnyArray, "columns dim"] | None = None,
    *,
    precision: Precision = "highest",
) -> Float[Array, "rows columns"]:
    """The cosine between every row of `a` and every row of `b`, which is `a` if left out.

    A zero row has similarity 0 to everything.

    >>> cfn.cosine_similarity(jnp.array([[2.0, 0.0], [0.0, 3.0]])).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    return _matrix(SIMILARITY, jnp.asarray(a), None if b is None else jnp.asarray(b), precision)


@_public
def pairwise_distances(
    a: Real[AnyArray, "rows dim"],
    b: Real[AnyArray, "columns dim"] | None = None,
    *,
    distance: Distance = "euclidean",
    precision: Precision = "highest",
) -> Float[Array, "rows columns"]:
    """The distance from every row of `a` to every row of `b`, which is `a` if left out.

    `"euclidean"` and `"euclidean_squared"` are on the raw vectors, and stay accurate for close
    points far from the origin. `"l2"`, `"l2_squared"` and `"cosine"` (`1 − s`) are on unit vectors.
    The roots have zero gradient where two points coincide.

    >>> cfn.pairwise_distances(jnp.array([[1000.0, 1000.0], [1003.0, 1004.0]])).tolist()
    [[0.0, 5.0], [5.0, 0.0]]
    """
    matrix = _matrix(distance, jnp.asarray(a), None if b is None else jnp.asarray(b), precision)
    return jnp.where(matrix < 0, 0, matrix)
