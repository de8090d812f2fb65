"""Calling any loss, with only the keywords that it declares."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from calibrax_fn._contract.facts import note_facts
from calibrax_fn._contract.options import is_traced
from calibrax_fn._contract.types import REFERENCE_KEYWORDS, AnyArray, Key, Where
from calibrax_fn._losses.params.marks import NEW_PARAMS, renewed, without_marks
from calibrax_fn._losses.transforms.traits import declares, is_transform, traits_of, unjitted

# The keyword in which the trainer passes the number of updates so far, to a loss that declares it.
OPTIMIZER_STEP = "optimizer_step"


def call_loss(
    loss: Callable[..., Any],
    params: PyTree,
    emb: PyTree,
    labels: PyTree,
    key: Key | None,
    where: Where,
    **keywords: Any,
) -> tuple[Array, dict[str, Any]]:
    """`(value, aux)` of a loss. One that takes no `where` is shown the kept rows alone."""
    loss, kept = unjitted(loss), None
    if OPTIMIZER_STEP in keywords and not (declares(loss, OPTIMIZER_STEP) or is_transform(loss)):
        del keywords[OPTIMIZER_STEP]
    if where is not None and traits_of(loss).masks:
        keywords["where"] = where
        emb = jax.tree.map(lambda rows: finite_where_masked(rows, where), emb)
    elif is_traced(where):
        raise ValueError(
            "This loss, or a part of it, has no keyword `where`, and masked rows cannot be removed "
            "for it under tracing. Declare `where`, or pass the mask as a NumPy array."
        )
    elif where is not None:
        if "mined" in keywords:
            raise ValueError("A loss that takes `mined` must also take `where` to be masked.")
        kept = np.flatnonzero(where)
        emb, labels = jax.tree.map(lambda x: x[kept], (emb, labels))
    call = functools.partial(loss, without_marks(params), emb, labels, key, **keywords)
    value, aux = _with_aux(loss, call) if declares(loss, "has_aux") else (call(), {})
    value, aux = jnp.asarray(value), dict(aux)
    if NEW_PARAMS in aux:
        aux[NEW_PARAMS] = renewed(params, aux[NEW_PARAMS])
    if "mined" in keywords:
        named = keywords.get("distance") or distance_argument(loss)
        note_facts(distance_argument=named)
    if where is not None and kept is not None and value.ndim:
        value = jnp.zeros(len(where), value.dtype).at[kept].set(value)
    return value, aux


def _with_aux(loss: Callable[..., Any], call: Callable[..., Any]) -> tuple[Any, Any]:
    """A wrapper of a built-in loss shows its `has_aux`, but may not be able to pass metrics on."""
    inner = loss.func if isinstance(loss, functools.partial) else loss
    try:
        value, aux = call(has_aux=True)
    except (TypeError, ValueError):
        if not getattr(inner, "__module__", "").startswith("calibrax_fn._losses.pairs"):
            raise
    else:
        return value, aux
    return call(), {}


def distance_argument(loss: Callable[..., Any]) -> str | None:
    """The default of the loss's keyword `distance`, or what `partial` has set it to."""
    default = getattr(inspect.signature(loss).parameters.get("distance"), "default", None)
    return default if isinstance(default, str) else None


@jax.jit
def finite_where_masked(rows: Any, where: Bool[AnyArray, "batch"]) -> Any:
    """`rows` with 1 for NaN or infinity in a masked row: even a zero weight would spread it."""
    if not jnp.issubdtype(rows.dtype, jnp.floating) or rows.shape[:1] != where.shape:
        return rows
    return jnp.where(where.reshape(-1, *[1] * (rows.ndim - 1)) | jnp.isfinite(rows), rows, 1)


def split_key(key: Key | None, count: int) -> list[Any]:
    """A key for each of several calls, or `None` for each."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def needs_references(loss: Callable[..., Any], transform: str) -> None:
    """Refuse a loss that cannot be paired with another set of rows."""
    traits = traits_of(loss)
    if not (traits.references and traits.masks):
        raise ValueError(
            f"`{transform}` needs a pair loss: one that takes `where` and the keywords of a "
            f"reference set, {', '.join(REFERENCE_KEYWORDS)}. Write your own with "
            "`custom.pair_scores` and `**shared: Unpack[custom.PairOptions]`."
        )
