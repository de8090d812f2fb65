"""The matrix products that all scores come from."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._contract.types import Precision


def inner_products(
    rows: Float[Array, "rows dim"], columns: Float[Array, "columns dim"], precision: Precision
) -> Float[Array, "rows columns"]:
    """Every row with every column."""
    return jnp.inner(rows, columns, precision=precision)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def gram(x: Float[Array, "batch dim"], precision: Precision) -> Float[Array, "batch batch"]:
    """`x @ x.T`, whose gradient `(G + G.T) @ x` takes one product where autodiff takes two."""
    return inner_products(x, x, precision)


@gram.defjvp
def _gram_jvp(
    precision: Precision, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    half = inner_products(dx, x, precision)
    # On its own a transpose is tiled for the cache. Fused with its neighbours it is not.
    barrier = jax.lax.optimization_barrier
    return gram(x, precision), barrier(half + barrier(barrier(half).T))
