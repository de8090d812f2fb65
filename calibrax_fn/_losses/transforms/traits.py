"""Which keywords a loss takes, read from its signature, which wrappers keep."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx

from calibrax_fn._contract.typechecking import unpacked_keywords
from calibrax_fn._contract.types import REFERENCE_KEYWORDS


class Traits(NamedTuple):
    """What a loss can be passed.

    A transform passes keywords on, so its own do not tell. Its result is `Annotated` with this.
    """

    masks: bool  # A traced `where`.
    minable: bool  # `mined`.
    references: bool  # A reference set.


def unjitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function without `jax.jit` or `eqx.filter_jit`, which change no result.

    `jax.jit` would trace the flags and names that it is passed.
    """
    if isinstance(function, functools.partial | eqx.Partial):
        return functools.partial(unjitted(function.func), *function.args, **function.keywords)
    inner = getattr(function, "__wrapped__", None)
    return unjitted(inner) if inner and hasattr(type(function), "lower") else function


def declares(function: Callable[..., Any], keyword: str) -> bool:
    """Whether `function` names this parameter, itself or in `**keywords: Unpack[...]`."""
    signature = inspect.signature(function)
    return keyword in signature.parameters or keyword in unpacked_keywords(signature)


def passes_options_on(function: Callable[..., Any]) -> bool:
    """Whether `function` takes `**keywords`, without saying which."""
    signature = inspect.signature(function)
    variadic = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    return variadic and not unpacked_keywords(signature)


def takes_references(function: Callable[..., Any]) -> bool:
    """Whether a loss or a miner names all the keywords of a reference set."""
    return all(declares(function, keyword) for keyword in REFERENCE_KEYWORDS)


def bound_keywords(function: Callable[..., Any]) -> dict[str, Any]:
    """The options that `functools.partial` has given to `function`, under any wrapper."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return bound_keywords(function.func) | function.keywords
    return {}


def _annotated_traits(loss: Callable[..., Any]) -> Traits | None:
    notes = getattr(inspect.signature(loss).return_annotation, "__metadata__", ())
    return next((note for note in notes if isinstance(note, Traits)), None)


def is_transform(loss: Callable[..., Any]) -> bool:
    """Whether it was made from other losses, and hands each the keywords that it declares."""
    return _annotated_traits(loss) is not None


def traits_of(loss: Callable[..., Any]) -> Traits:
    """What the signature of a loss says that it can be passed."""
    loss = unjitted(loss)
    own = Traits(declares(loss, "where"), declares(loss, "mined"), takes_references(loss))
    return _annotated_traits(loss) or own
