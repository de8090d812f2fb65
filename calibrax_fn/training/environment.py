"""The facts about a machine that the bits of a run depend on."""

import os
import platform
from importlib.metadata import version

import jax
import numpy as np


def environment() -> dict[str, str]:
    """Versions, hardware and flags, as a checkpoint records them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
    facts = {name: version(name) for name in ("calibrax-fn", "jax", "jaxlib", "equinox", "optax")}
    return facts | {
        "processor": " ".join([platform.machine(), *extensions]),
        "cores": str(cores),
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "default float": str(jax.dtypes.canonicalize_dtype(float)),
    }
