"""The facts about a machine that the bits of a run depend on."""

import os
import platform

import equinox
import jax
import jaxlib
import numpy as np
import optax

from calibrax_fn._version import __version__


def environment() -> dict[str, str]:
    """Versions, hardware and flags, as a checkpoint records them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
    return {
        "calibrax-fn": __version__,
        **{module.__name__: module.__version__ for module in (jax, jaxlib, equinox, optax)},
        "processor": " ".join([platform.machine(), *extensions]),
        "cores": str(cores),
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "default float": str(jax.dtypes.canonicalize_dtype(float)),
    }
