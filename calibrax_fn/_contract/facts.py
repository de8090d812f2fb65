"""Facts about a loss or a miner that are found by tracing it.

An attribute on a function is lost, or wrongly copied, by the first wrapper around it. A name in its
trace is not: it shows through `jit`, `partial` and any function of the user's, and compiles to
nothing.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

Result = TypeVar("Result")
Facts = list[dict[str, Any]]

_PREFIX = "calibrax_fn "


def note_facts(**facts: Any) -> None:
    """Leave `facts` in the current trace."""
    checkpoint_name(0, _PREFIX + json.dumps(facts))


def traced_facts(call: Callable[[], Any]) -> Facts:
    """The facts that `call` leaves, in order. It is traced, and not run."""
    with jax.disable_jit(False):
        return list(_facts_in(jax.make_jaxpr(call)().jaxpr))


def _facts_in(jaxpr: core.Jaxpr) -> Iterator[dict[str, Any]]:
    for equation in jaxpr.eqns:
        name = equation.params["name"] if equation.primitive is core.primitives.name_p else ""
        if str(name).startswith(_PREFIX):
            yield json.loads(name.removeprefix(_PREFIX))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _facts_in(inner)


def attempt(probe: Callable[[], Result]) -> Result | None:
    """The result of trying out a user's function on stand-in arguments, or `None` if it raises.

    Sound code may need concrete values, or a batch of its real size. Code that is not sound raises
    again in the real call.
    """
    try:
        return probe()
    except Exception:
        return None
