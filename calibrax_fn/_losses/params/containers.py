"""What losses learn."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key, Scalar, Size
from calibrax_fn._losses.params.marks import state_field, trained_if


class Proxies(eqx.Module):
    """One or more learned directions for each class."""

    weight: Float[Array, "classes centres dim"]


class LinearHead(eqx.Module):
    """A dense layer from embeddings to classes."""

    weight: Float[Array, "classes dim"]
    bias: Float[Array, "classes"]


class LogitScale(eqx.Module):
    """The map `exp(log_scale) · s + bias` from a similarity to a logit."""

    log_scale: Float[Array, ""] = trained_if(lambda self: self.learnable)
    bias: Float[Array, ""] = trained_if(lambda self: self.learnable)
    learnable: bool = eqx.field(static=True, default=True)


class Boundary(eqx.Module):
    """The distance that parts positives from negatives in `margin_loss`: one, or one per class."""

    beta: Float[Array, "*classes"] = trained_if(lambda self: self.learnable)
    learnable: bool = eqx.field(static=True, default=True)


class RunningHistogram(eqx.Module):
    """The share of recent triplets at each value of `d_ap − d_an`. It is state, and not trained."""

    mass: Float[Array, "bins"] = state_field()


def is_table(node: Any) -> bool:
    """Whether a node of a pytree has one vector for each class."""
    return isinstance(node, Proxies | LinearHead)


def is_per_class(node: Any) -> bool:
    """Whether a node of a pytree has any entry for each class."""
    return is_table(node) or (isinstance(node, Boundary) and jnp.ndim(node.beta) > 0)


def table_sizes(params: Any, counts: Callable[[Any], bool] = is_per_class) -> list[int]:
    """The number of classes in each such node that `params` holds."""
    nodes = filter(counts, jax.tree.leaves(params, is_leaf=counts))
    return [len(jax.tree.leaves(node)[0]) for node in nodes]


def check_width(table: Proxies | LinearHead, emb: Any) -> None:
    """Refuse embeddings that the table of classes was not made for."""
    rank, shape = (3 if isinstance(table, Proxies) else 2), table.weight.shape
    if len(shape) != rank:
        wanted = "(classes, centres, dim)" if rank == 3 else "(classes, dim)"
        raise ValueError(f"`params.weight` must be {wanted}, but has shape {shape}.")
    if shape[-1] != emb.shape[-1]:
        raise ValueError(
            f"`emb` has {emb.shape[-1]} dimensions, but `params` was made for {shape[-1]}."
        )


@typechecked
def init_proxies(
    num_classes: Size, embedding_dim: Size, *, key: Key, sub_centers: Size = 1
) -> Proxies:
    """Proxies in uniformly random directions, of about unit length.

    >>> cfn.init_proxies(10, 64, key=jax.random.key(0)).weight.shape
    (10, 1, 64)
    """
    classes, dim = _table_shape(num_classes, embedding_dim)
    shape = classes, options.size("sub_centers", sub_centers), dim
    return Proxies(jax.random.normal(key, shape) * dim**-0.5)


@typechecked
def init_subcenters(
    num_classes: Size, embedding_dim: Size, *, key: Key, sub_centers: Size = 3
) -> Proxies:
    """`init_proxies` with several centres per class, for `subcenter_arcface_loss`.

    >>> cfn.init_subcenters(10, 64, key=jax.random.key(0)).weight.shape
    (10, 3, 64)
    """
    return init_proxies(num_classes, embedding_dim, key=key, sub_centers=sub_centers)


@typechecked
def init_linear_head(num_classes: Size, embedding_dim: Size, *, key: Key) -> LinearHead:
    """A dense layer for `softmax_loss`, with weights uniform in `±1/√dim` and zero bias.

    >>> cfn.init_linear_head(10, 64, key=jax.random.key(0)).weight.shape
    (10, 64)
    """
    classes, dim = _table_shape(num_classes, embedding_dim)
    weight = jax.random.uniform(key, (classes, dim), minval=-(dim**-0.5), maxval=dim**-0.5)
    return LinearHead(weight, jnp.zeros(classes))


@typechecked
def init_logit_scale(
    scale: Scalar = 10.0, bias: Scalar = -10.0, *, learnable: bool = True
) -> LogitScale:
    """The scale and bias of `siglip_loss`. With `learnable=False` they are never trained.

    >>> float(cfn.init_logit_scale().bias)
    -10.0
    """
    log_scale = jnp.log(jnp.asarray(options.positive("scale", scale), float))
    return LogitScale(log_scale, jnp.asarray(options.finite("bias", bias), float), learnable)


@typechecked
def init_boundary(
    beta: Scalar = 1.2, *, num_classes: Size | None = None, learnable: bool = True
) -> Boundary:
    """The boundary of `margin_loss`. With `num_classes`, an anchor uses that of its own class.

    >>> cfn.init_boundary(num_classes=10).beta.shape
    (10,)
    """
    shape = () if num_classes is None else options.size("num_classes", num_classes)
    return Boundary(jnp.full(shape, options.finite("beta", beta), float), learnable)


@typechecked
def init_running_histogram(num_bins: Size = 10) -> RunningHistogram:
    """An empty histogram for `dynamic_soft_margin_loss`.

    >>> cfn.init_running_histogram().mass.shape
    (10,)
    """
    return RunningHistogram(jnp.zeros(options.at_least(2)("num_bins", num_bins)))


def _table_shape(num_classes: Size, embedding_dim: Size) -> tuple[int, int]:
    return options.size("num_classes", num_classes), options.size("embedding_dim", embedding_dim)
