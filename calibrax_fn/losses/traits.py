"""What transforms and the trainer need to know about a loss, built in or the user's own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from calibrax_fn._contract.types import REFERENCE_KEYWORDS, Function


class Traits(NamedTuple):
    """Facts about a loss that its signature does not always show."""

    masks: bool  # It takes a traced `where`.
    minable: bool  # It takes `mined`.
    references: bool  # It takes a reference set.
    distances: frozenset[str] = frozenset()  # What it, or each of its parts, measures with.
    pairwise: bool = False  # It needs two rows of one class in a batch to learn.
    max_positives: int | None = None  # How many positives of an anchor its miner has room for.


def unjitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function inside `jax.jit`, which would trace the flags and names that it is passed."""
    jitted = isinstance(function, jax.stages.Wrapped)
    return unjitted(function.__wrapped__) if jitted else function  # pyright: ignore[reportAttributeAccessIssue]


def declares(function: Callable[..., Any], keyword: str) -> bool:
    """Whether `function` names this parameter. `**kwargs` does not count."""
    return keyword in inspect.signature(function).parameters


def passes_options_on(function: Callable[..., Any]) -> bool:
    """Whether `function` takes `**keywords`."""
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def takes_references(function: Callable[..., Any]) -> bool:
    """Whether a loss or a miner names all the keywords of a reference set."""
    return all(declares(function, keyword) for keyword in REFERENCE_KEYWORDS)


def bound_keywords(function: Callable[..., Any]) -> dict[str, Any]:
    """The options that `functools.partial` has given to `function`."""
    if isinstance(function, functools.partial):
        return bound_keywords(function.func) | function.keywords
    return {}


def with_traits(function: Function, traits: Traits) -> Function:
    """Record `traits` on a loss that has just been defined."""
    vars(function)["traits"] = traits
    return function


def traits_of(loss: Callable[..., Any]) -> Traits:
    """The recorded traits of a loss or, for the user's own, what its signature shows."""
    loss = unjitted(loss)
    if isinstance(loss, functools.partial):
        traits, distance = traits_of(loss.func), loss.keywords.get("distance")
        return traits._replace(distances=frozenset([distance])) if distance else traits
    recorded = getattr(loss, "traits", None)
    if isinstance(recorded, Traits):
        return recorded
    distance = getattr(inspect.signature(loss).parameters.get("distance"), "default", None)
    distances = frozenset([distance] if isinstance(distance, str) else [])
    return Traits(
        declares(loss, "where"), declares(loss, "mined"), takes_references(loss), distances
    )
