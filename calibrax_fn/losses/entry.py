"""The guarantees that all losses share, so that the body of each is only its formula."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._contract.entry import Arguments, compiled_entry
from calibrax_fn._contract.labels import class_indices, comparable_labels
from calibrax_fn._contract.options import Check, is_traced
from calibrax_fn._contract.types import Function, LossValue
from calibrax_fn.geometry.blocks import Block, ScoreMatrix, map_blocks, sum_blocks
from calibrax_fn.geometry.reductions import mean_of
from calibrax_fn.geometry.vectors import kept_rows, kept_sets, working_dtype
from calibrax_fn.losses.class_sampling import sample_rate, with_sampled_classes
from calibrax_fn.losses.freezing import unfreeze, without_marks
from calibrax_fn.losses.params import LinearHead, Proxies
from calibrax_fn.losses.traits import traits_of, with_traits
from calibrax_fn.miners.mined import named_rows

# For each row of a block: the sum of its terms, and how many they are.
Terms = tuple[Float[Array, "rows"], Array]


def loss_function(
    *, distance: str | None = None, pairwise: bool = True, **checks: Check
) -> Callable[[Function], Function]:
    """Make a loss, or its twin on a similarity matrix, public.

    The body runs under `jit`. Its floats all have one dtype, masked rows and invalid entries are
    zero, and `params` is free of `freeze` marks. For a loss over classes, `where` already holds
    what a miner selected, and the table is already cut to `sample_rate`. Bad values under tracing
    turn the result into NaN afterwards.

    Args:
        distance: What a miner should measure with, if the loss has no option of that name.
        pairwise: Whether it compares rows with each other, and not with classes.
        **checks: Checks of options, beside or in place of the usual ones.
    """

    def decorate(function: Function) -> Function:
        public = compiled_entry(
            function, prepare=_prepare, run=_run, checks={"sample_rate": sample_rate} | checks
        )
        traits = traits_of(functools.partial(public, distance=distance))
        return with_traits(public, traits._replace(pairwise=pairwise))

    return decorate


def reduce_rows(
    formula: Callable[..., Terms],
    matrix: ScoreMatrix,
    reduction: str,
    chunk_size: Any = None,
    **options: Any,
) -> LossValue:
    """The loss whose terms are given by `formula(block, **options)` for each block of rows.

    The formula must give 0 for a row with no valid pair, and take all traced values as options.
    """

    def terms(block: Block, options: Arguments) -> Terms:
        return formula(block, **options)

    if 0 in matrix.shape:
        return jnp.zeros(matrix.shape[0] if reduction == "none" else (), _dtype_of(matrix))
    if reduction == "none":
        return map_blocks(terms, matrix, options, chunk_size)[0]
    total, count = sum_blocks(terms, matrix, options, chunk_size)
    return total if reduction == "sum" else mean_of(total, count)


def _dtype_of(tree: Any) -> Any:
    return working_dtype(*filter(eqx.is_inexact_array, jax.tree.leaves(tree)))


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


def _prepare(arguments: Arguments) -> Arguments:
    mined = arguments.get("mined")
    if mined is not None and not is_traced(mined.overflow) and mined.overflow:
        raise ValueError(
            "An anchor has more positives than the miner has room for: raise `max_positives`."
        )
    if "labels" not in arguments:
        return {}
    table, labels = unfreeze(arguments["params"]), arguments["labels"]
    if not isinstance(table, Proxies | LinearHead):
        return comparable_labels(arguments)
    check_width(table, arguments["emb"])
    return {"labels": class_indices(labels, len(table.weight), arguments["where"])}


def _run(function: Callable[..., Array], arguments: Arguments) -> Array:
    data = "emb" if "emb" in arguments else "similarity"
    where, mined = arguments.get("where"), arguments.get("mined")
    sets = kept_sets(arguments) or {data: kept_rows(arguments[data], None)}
    if arguments.get("valid_mask") is not None:
        sets[data] = jnp.where(arguments["valid_mask"], sets[data], 0)
    params = without_marks(arguments["params"])
    dtype = _dtype_of((sets, params))
    floats = {k: v for k, v in arguments.items() if eqx.is_inexact_array(v)} | sets
    floats, params = jax.tree.map(lambda a: a.astype(dtype), (floats, params))
    arguments = arguments | floats | {"params": params}

    good = [jnp.isfinite(value).all() for value in floats.values()]
    if mined is not None:
        good.append(~mined.overflow)
    if isinstance(params, Proxies | LinearHead):
        size = len(sets[data])
        kept = jnp.ones(size, bool) if where is None else where
        good.append((~kept | (arguments["labels"] >= 0)).all())
        arguments["where"] = kept if mined is None else kept & named_rows(mined, size)
        arguments |= with_sampled_classes(arguments)

    # A factor reaches the gradient too, which a `where` on the result would not. The one on the
    # data covers rows that the formula's own selects cut off.
    factor = jnp.where(functools.reduce(jnp.logical_and, good), 1, jnp.nan).astype(dtype)
    value = function(**arguments | {data: arguments[data] * factor}) * factor
    return jnp.where(where, value, 0) if value.ndim and where is not None else value
