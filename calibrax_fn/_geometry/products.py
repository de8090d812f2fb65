"""The matrix products that all scores come from, with gradients in the form that is fastest."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._contract.types import Precision

_barrier = jax.lax.optimization_barrier


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def inner_products(
    rows: Float[Array, "rows dim"], columns: Float[Array, "columns dim"], precision: Precision
) -> Float[Array, "rows columns"]:
    """Every row with every column."""
    return jnp.inner(rows, columns, precision=precision)


@inner_products.defjvp
def _inner_products_jvp(
    precision: Precision, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (rows, columns), (d_rows, d_columns) = primals, tangents
    # The gradient is then `(rowsᵀ @ G)ᵀ`. For `Gᵀ @ rows`, XLA's CPU kernel is half as fast.
    turned = _barrier(rows.T), _barrier(d_columns.T)
    by_columns = jnp.tensordot(*turned, (0, 0), precision=precision)
    by_rows = jnp.inner(d_rows, columns, precision=precision)
    return inner_products(rows, columns, precision), by_rows + by_columns


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def gram(x: Float[Array, "batch dim"], precision: Precision) -> Float[Array, "batch batch"]:
    """`x @ x.T`, whose gradient `(G + G.T) @ x` takes one product where autodiff takes two."""
    return inner_products(x, x, precision)


@gram.defjvp
def _gram_jvp(
    precision: Precision, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    if jax.__version_info__ < (0, 11):
        # Its compiler does not tile the transpose, which then costs more than a product.
        return _inner_products_jvp(precision, (x, x), (dx, dx))
    half = jnp.inner(dx, x, precision=precision)
    return gram(x, precision), _barrier(half + half.T)
