"""What all miners share: checked arguments, masked rows and no gradient."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from calibrax_fn._contract.compiled import Arguments, compiled_entry
from calibrax_fn._contract.labels import comparable_labels
from calibrax_fn._contract.options import Check
from calibrax_fn._contract.typechecking import Function
from calibrax_fn._geometry.vectors import kept_sets, working_dtype


def miner_function(**checks: Check) -> Callable[[Function], Function]:
    """Make a miner public. Its body gets promoted embeddings, with masked rows set to zero."""
    return lambda body: compiled_entry(body, prepare=comparable_labels, run=_run, checks=checks)


def _run(function: Callable[..., Any], arguments: Arguments) -> Any:
    sets = kept_sets(arguments)
    floats = {k: v for k, v in arguments.items() if eqx.is_inexact_array(v)} | sets
    dtype = working_dtype(*sets.values())
    floats = {name: jax.lax.stop_gradient(x.astype(dtype)) for name, x in floats.items()}
    return function(**arguments | floats)
