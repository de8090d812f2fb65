"""The way into a loss or a miner: check the arguments, then run one cached, compiled program."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax

from calibrax_fn._contract.options import CHECKS, Check
from calibrax_fn._contract.placement import on_any_mesh
from calibrax_fn._contract.types import Function, typechecked

Arguments: TypeAlias = dict[str, Any]


def compiled_entry(
    function: Function,
    *,
    prepare: Callable[[Arguments], Arguments],
    run: Callable[[Function, Arguments], Any],
    checks: Mapping[str, Check],
) -> Function:
    """Give `function` checked arguments, and compile it once per shape even in eager calls.

    Args:
        function: The annotated function.
        prepare: Sees the arguments by name, while they are still concrete, and returns changes.
        run: Calls the function with the arguments, under `jit`.
        checks: Checks of options, beside or in place of the usual ones.
    """
    signature = spelled_out(inspect.signature(function))
    checks = {k: check for k, check in {**CHECKS, **checks}.items() if k in signature.parameters}

    def program(static: tuple[tuple[str, Any], ...], traced: Arguments) -> Any:
        return on_any_mesh(lambda arrays: run(function, dict(static) | arrays), traced)

    program.__name__ = function.__name__
    compiled = jax.jit(program, static_argnums=0)

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        arguments |= {name: check(name, arguments[name]) for name, check in checks.items()}
        arguments |= prepare(arguments)
        static = {name: value for name, value in arguments.items() if _is_static(value)}
        traced = {name: value for name, value in arguments.items() if name not in static}
        return compiled(tuple(static.items()), traced)

    vars(entry)["__signature__"] = signature
    entry.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    entry.__annotations__["return"] = signature.return_annotation
    return typechecked(entry)  # pyright: ignore[reportReturnType]


def spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """With `**keywords: Unpack[Some]` written as one keyword for each entry, `None` by default."""
    *named, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature
    entries = [
        item for some in typing.get_args(last.annotation) for item in some.__annotations__.items()
    ]
    more = [inspect.Parameter(k, last.KEYWORD_ONLY, default=None, annotation=v) for k, v in entries]
    return signature.replace(parameters=named + more)


def _is_static(value: Any) -> bool:
    # The checks have turned hyperparameters into floats, so an integer here is a size or a flag.
    return not isinstance(value, float) and jax.tree.all(
        jax.tree.map(lambda leaf: not hasattr(leaf, "shape"), value)
    )
