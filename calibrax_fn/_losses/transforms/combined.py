"""A weighted sum of losses."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Key, Reduction, Scalar, Where
from calibrax_fn._geometry.vectors import working_dtype
from calibrax_fn._losses.params.marks import NEW_PARAMS, Frozen, renewed, trained_if, without_marks
from calibrax_fn._losses.transforms.calling import call_loss, split_key
from calibrax_fn._losses.transforms.traits import Traits, declares, passes_options_on, traits_of


class Combined(eqx.Module):
    """The parameters of each part of a `combined_loss`, and its weight, which is not trained."""

    parts: dict[str, Any]
    weights: dict[str, Float[Array, ""]] = trained_if(lambda _: False)


@typechecked
def init_combined(
    parts: Mapping[str, Any], weights: Mapping[str, Scalar] | None = None
) -> Combined:
    """The parameters of a `combined_loss`.

    Args:
        parts: The parameters of each named loss: `None` for one that learns nothing.
        weights: One for each name, finite, non-negative and not all zero. They default to 1.

    >>> float(cfn.init_combined({"a": None, "b": None}, {"a": 1, "b": 0.5}).weights["b"])
    0.5
    """
    _check_names(parts)
    weights = dict.fromkeys(parts, 1.0) if weights is None else weights
    _check_same_names("`weights`", weights, parts)
    checked = {name: options.non_negative(f"weights[{name!r}]", weights[name]) for name in parts}
    if not any(options.is_traced(weight) or weight for weight in checked.values()):
        raise ValueError("`weights` are all zero, so nothing would be trained.")
    return Combined(dict(parts), {name: jnp.asarray(w, float) for name, w in checked.items()})


@typechecked
def combined_loss(losses: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The loss `Σ weight·loss`, whose parameters come from `init_combined`.

    Each part gets its own key. With `has_aux=True` the result comes with each part's unweighted
    value under its name, and the part's own metrics under `name/metric`. Any further
    keyword, such as `ref_emb`, goes to every part.

    >>> loss = cfn.combined_loss({"pull": cfn.contrastive_loss, "rank": cfn.triplet_margin_loss})
    >>> params = cfn.init_combined({"pull": None, "rank": None}, {"pull": 0.5, "rank": 1.0})
    >>> float(loss(params, jnp.array([[0.0], [2.0]]), jnp.array([0, 0])))
    2.0
    """
    _check_names(losses)
    losses = dict(sorted(losses.items()))
    traits = Traits(*map(all, zip(*map(traits_of, losses.values()), strict=True)))

    @typechecked
    def combined(
        params: Combined | Frozen,
        emb: Any,
        labels: Any,
        key: Key | None = None,
        *,
        where: Where = None,
        reduction: Reduction = "mean",
        has_aux: bool = False,
        **shared: Any,
    ) -> Annotated[Any, traits]:
        plain = without_marks(params)
        _check_same_names("`params`", plain.parts, losses)
        given = {} if reduction == "mean" else {"reduction": reduction}
        weights = jax.lax.stop_gradient(plain.weights)
        values, aux, new_parts = {}, {}, {}
        for (name, loss), part_key in zip(losses.items(), split_key(key, len(losses)), strict=True):
            if given and not (declares(loss, "reduction") or passes_options_on(loss)):
                raise ValueError(f"The loss {name!r} does not take `reduction`.")
            values[name], part_aux = call_loss(
                loss, plain.parts[name], emb, labels, part_key, where, **given, **shared
            )
            new_parts |= {name: part_aux.pop(NEW_PARAMS)} if NEW_PARAMS in part_aux else {}
            aux |= {name: values[name].sum()} | {f"{name}/{k}": v for k, v in part_aux.items()}
        dtype = working_dtype(*values.values())
        total = sum(weights[name].astype(dtype) * v.astype(dtype) for name, v in values.items())
        total *= options.nan_unless(sum(weights.values()) > 0, dtype)
        if new_parts:
            aux[NEW_PARAMS] = renewed(params, Combined(plain.parts | new_parts, plain.weights))
        return (total, aux) if has_aux else total

    return combined


def _check_names(parts: Mapping[str, Any]) -> None:
    if not parts:
        raise ValueError("A combined loss needs at least one part.")
    if NEW_PARAMS in parts:
        raise ValueError(f"A part cannot be named {NEW_PARAMS!r}: `aux` uses that name for state.")


def _check_same_names(what: str, given: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    if set(given) != set(parts):
        raise ValueError(f"{what} must name the parts {sorted(parts)}, but names {sorted(given)}.")
