"""What all miners share: checked arguments, masked rows and no gradient."""

from collections.abc import Callable
from typing import Any

import jax

from calibrax_fn._contract.entry import Arguments, compiled_entry
from calibrax_fn._contract.labels import distinct_labels
from calibrax_fn._contract.types import Function
from calibrax_fn.geometry.vectors import kept_rows


def miner_function(function: Function) -> Function:
    """Make a miner public. Its body gets promoted embeddings, with masked rows set to zero."""
    return compiled_entry(function, prepare=_prepare, run=_run, checks={})


def _prepare(arguments: Arguments) -> Arguments:
    return {"labels": distinct_labels(arguments["labels"])}


def _run(function: Callable[..., Any], arguments: Arguments) -> Any:
    emb = kept_rows(arguments["emb"], arguments["where"])
    floats = {"emb": emb} | {
        name: arguments[name].astype(emb.dtype) for name in arguments if name.endswith("margin")
    }
    return function(**arguments | jax.lax.stop_gradient(floats))
