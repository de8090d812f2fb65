"""The guarantees that all losses share, so that the body of each is only its formula."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._blocked.blocks import Block, ScoreMatrix, map_blocks, sum_blocks
from calibrax_fn._contract.compiled import Arguments, compiled_entry, spelled_out
from calibrax_fn._contract.facts import with_facts
from calibrax_fn._contract.labels import class_indices, comparable_labels
from calibrax_fn._contract.options import Check, is_traced, nan_unless
from calibrax_fn._contract.types import Function, LossValue
from calibrax_fn._geometry.reductions import mean_of
from calibrax_fn._geometry.vectors import kept_rows, kept_sets, working_dtype
from calibrax_fn._losses._kernels.class_sampling import (
    per_class_options,
    sample_rate,
    with_sampled_classes,
)
from calibrax_fn._losses.params.containers import LinearHead, Proxies, is_table, table_sizes
from calibrax_fn._losses.params.marks import renewed, unfreeze, without_marks
from calibrax_fn._losses.transforms.calling import NEW_PARAMS
from calibrax_fn._miners.mined import MinedIndices, named_rows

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

    run, checks = functools.partial(_run, distance, pairwise), {"sample_rate": sample_rate} | checks
    return lambda function: compiled_entry(function, prepare=_prepare, run=run, checks=checks)


def joined(
    shell: Callable[..., Any],
    formula: Callable[..., Any],
    without: Collection[str] = (),
) -> Callable[..., Any]:
    """The function `shell`, under the name and with the hyperparameters of `formula`.

    Args:
        shell: Has the arguments that a family of losses shares, and takes the rest as `**options`.
        formula: Takes what the shell has built, `params` if the loss has any, and its keywords.
        without: Keywords of either that the loss does not have.
    """
    ours, theirs = spelled_out(inspect.signature(shell)), inspect.signature(formula)
    first, *shared = ours.parameters.values()
    first = theirs.parameters.get("params", first)
    own = [p for p in theirs.parameters.values() if p.kind is p.KEYWORD_ONLY]
    place = [p.name for p in shared].index("reduction") + 1
    listed = [p for p in [first, *shared[:place], *own, *shared[place:]] if p.name not in without]
    result = Any if "has_aux" in theirs.parameters else LossValue
    function = functools.update_wrapper(shell, formula)
    vars(function)["__signature__"] = inspect.Signature(listed, return_annotation=result)
    return function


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
    traced, static = eqx.partition(options, eqx.is_array)

    def terms(block: Block, traced: Arguments) -> Terms:
        return formula(block, **eqx.combine(traced, static))

    if 0 in matrix.shape:
        return no_terms(matrix, reduction)
    if reduction == "none":
        return map_blocks(terms, matrix, traced, chunk_size)[0]
    total, count = sum_blocks(terms, matrix, traced, chunk_size)
    return total if reduction == "sum" else mean_of(total, count)


def no_terms(matrix: ScoreMatrix, reduction: str) -> LossValue:
    """The loss of an empty matrix."""
    return jnp.zeros(matrix.shape[0] if reduction == "none" else (), _dtype_of(matrix))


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
    if isinstance(mined, MinedIndices) and not is_traced(mined.overflow) and mined.overflow:
        raise ValueError(
            "An anchor has more positives than the miner has room for: raise `max_positives`."
        )
    if arguments.get("labels") is None:
        return {}
    table = unfreeze(arguments["params"])
    if is_table(table):
        check_width(table, arguments["emb"])
    comparable = comparable_labels(arguments)
    if not (sizes := table_sizes(table)):
        return comparable
    for name, values in per_class_options(arguments).items():
        if len(values) != sizes[0]:
            raise ValueError(
                f"`{name}` has {len(values)} values, but there are {sizes[0]} classes."
            )
    masks = {"labels": "where", "ref_labels": "ref_where"}
    return {k: class_indices(arguments[k], sizes[0], arguments[masks[k]]) for k in comparable}


def _run(
    distance: str | None, pairwise: bool, function: Callable[..., Any], arguments: Arguments
) -> Any:
    data, marked = "emb" if "emb" in arguments else "similarity", arguments["params"]
    where, mined = arguments.get("where"), arguments.get("mined")
    sets = kept_sets(arguments) or {data: kept_rows(arguments[data], None)}
    if arguments.get("valid_mask") is not None:
        sets[data] = jnp.where(arguments["valid_mask"], sets[data], 0)
    params = without_marks(marked)
    params = params if getattr(params, "learnable", True) else jax.lax.stop_gradient(params)
    dtype = _dtype_of((sets, params))
    floats = {k: v for k, v in arguments.items() if eqx.is_inexact_array(v)} | sets
    floats, params = jax.tree.map(lambda a: a.astype(dtype), (floats, params))
    arguments = arguments | floats | {"params": params}

    good = [jnp.isfinite(value).all() for value in jax.tree.leaves(floats)]
    if isinstance(mined, MinedIndices):
        good.append(~mined.overflow)
    if data == "emb" and table_sizes(params):
        good.append(jnp.all(arguments["labels"] >= 0, where=where))
    if is_table(params):
        size = len(sets[data])
        kept = jnp.ones(size, bool) if where is None else where
        arguments["where"] = kept if mined is None else kept & named_rows(mined, size)
        arguments |= with_sampled_classes(arguments)

    # A factor reaches the gradient too, which a `where` on the result would not. The one on the
    # data covers rows that the formula's own selects cut off.
    factor = nan_unless(functools.reduce(jnp.logical_and, good), dtype)
    result = function(**arguments | {data: jax.tree.map(lambda x: x * factor, arguments[data])})
    value, *aux = result if arguments.get("has_aux") else [result]
    value = (
        jnp.where(where, value * factor, 0) if value.ndim and where is not None else value * factor
    )
    paired = pairwise and data == "emb"
    value = with_facts(
        value,
        distance=arguments.get("distance", distance),
        mined=mined is not None,
        sides=[len(sets[name]) for name in ("emb", "ref_emb") if paired and name in sets],
    )
    if aux and NEW_PARAMS in aux[0]:
        aux[0][NEW_PARAMS] = renewed(marked, aux[0][NEW_PARAMS])
    return (value, *aux) if aux else value
