"""The way into a loss or a miner: check the arguments, then run one cached, compiled program."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax

from calibrax_fn._contract.options import CHECKS, Check
from calibrax_fn._contract.placement import on_any_mesh
from calibrax_fn._contract.typechecking import (
    Function,
    check_keywords,
    typechecked,
    unpacked_keywords,
)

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
    signature, checks = inspect.signature(function), {**CHECKS, **checks}
    shared = unpacked_keywords(signature)
    rest = next((k for k, p in signature.parameters.items() if p.kind is p.VAR_KEYWORD), None)
    if rest and not shared:
        raise TypeError(
            f"Annotate `**{rest}` of `{function.__name__}` with the keywords that it stands for, "
            f"as in `**{rest}: Unpack[custom.PairOptions]`."
        )

    def program(static: tuple[tuple[str, Any], ...], traced: Arguments) -> Any:
        return on_any_mesh(lambda arrays: run(function, dict(static) | arrays), traced)

    program.__name__ = function.__name__
    compiled = jax.jit(program, static_argnums=0)

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        keywords = arguments.pop(rest) if rest else {}
        check_keywords(function.__name__, keywords, shared)
        arguments |= keywords
        for name, value in arguments.items():
            if name in checks and value is not None:
                arguments[name] = checks[name](name, value)
        arguments |= prepare(arguments)
        static = {name: value for name, value in arguments.items() if _is_static(value)}
        traced = {name: value for name, value in arguments.items() if name not in static}
        return compiled(tuple(static.items()), traced)

    return typechecked(entry)  # pyright: ignore[reportReturnType]


def _is_static(value: Any) -> bool:
    # The checks have turned hyperparameters into floats, so an integer here is a size or a flag.
    return not isinstance(value, float) and jax.tree.all(
        jax.tree.map(lambda leaf: not hasattr(leaf, "shape"), value)
    )
