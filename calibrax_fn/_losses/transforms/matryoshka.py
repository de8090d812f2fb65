"""Training embeddings whose leading dimensions work on their own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
from jaxtyping import PyTree

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key, Scalar, Size, Where
from calibrax_fn._losses.params.containers import is_table
from calibrax_fn._losses.params.marks import NEW_PARAMS
from calibrax_fn._losses.transforms.calling import call_loss, split_key
from calibrax_fn._losses.transforms.traits import traits_of


@typechecked
def matryoshka_loss(
    loss: Callable[..., Any], dims: Sequence[Size], weights: Sequence[Scalar] | None = None
) -> Callable[..., Any]:
    """The loss `Σ weight·loss(emb[:, :dim])` over `dims`. Weights default to 1.

    Proxies, heads and a reference set are cut to the same leading dimensions. `aux` has each
    unweighted value as `"dim=<dim>"`. Kusupati et al., "Matryoshka Representation Learning",
    NeurIPS 2022.

    >>> loss = cfn.matryoshka_loss(cfn.contrastive_loss, dims=(1, 2))
    >>> float(loss(None, jnp.array([[0.0, 0.0], [3.0, 4.0]]), jnp.array([0, 0])))
    34.0
    """
    sizes = [options.size("dims", dim) for dim in dims]
    factors = [options.non_negative("weights", w) for w in weights or [1.0] * len(sizes)]
    if not sizes or len(set(sizes)) < len(sizes) or len(factors) != len(sizes):
        raise ValueError(
            f"`dims` must be distinct, with one weight each, but got {dims} and {weights}."
        )

    @typechecked
    def nested(
        params: Any,
        emb: Any,
        labels: Any,
        key: Key | None = None,
        *,
        where: Where = None,
        has_aux: bool = False,
        **hyperparameters: Any,
    ) -> Annotated[Any, traits_of(loss)]:
        width = min(x.shape[-1] for x in jax.tree.leaves(emb))
        if max(sizes) > width:
            raise ValueError(f"`dims` goes up to {max(sizes)}, but `emb` has {width} dimensions.")
        total, aux = 0.0, {}
        for dim, factor, part_key in zip(sizes, factors, split_key(key, len(sizes)), strict=True):
            given = {
                k: _leading(v, dim) if k == "ref_emb" else v for k, v in hyperparameters.items()
            }
            short = _with_leading_tables(params, dim), _leading(emb, dim)
            value, inner_aux = call_loss(loss, *short, labels, part_key, where, **given)
            if NEW_PARAMS in inner_aux:
                raise ValueError("A loss with state of its own must go around `matryoshka_loss`.")
            total += factor * value
            aux |= {f"dim={dim}": value.sum()} | {f"dim={dim}/{k}": v for k, v in inner_aux.items()}
        return (total, aux) if has_aux else total

    return nested


def _leading(tree: PyTree, dim: int) -> PyTree:
    return jax.tree.map(lambda x: x[..., :dim], tree)


def _with_leading_tables(params: PyTree, dim: int) -> PyTree:
    def cut(node: Any) -> Any:
        return dataclasses.replace(node, weight=node.weight[..., :dim]) if is_table(node) else node

    return jax.tree.map(cut, params, is_leaf=is_table)
