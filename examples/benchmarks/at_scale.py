"""Time and peak memory of evaluation on large sets, each case in a process of its own.

python examples/benchmarks/at_scale.py [ITEMS CLASSES]
"""

import multiprocessing
import resource
import sys
import time

import jax
import numpy as np
from timing import header, machine, row

import calibrax_fn as cfn

CASES = {
    "top_k": lambda emb, _: cfn.top_k(emb),
    "retrieval_metrics": cfn.retrieval_metrics,
    "global_metrics": cfn.global_metrics,
}


def clusters(items, classes, dim=128):
    """Unit vectors in overlapping classes of equal size: two of one class have cosine about 0.4."""
    random = np.random.default_rng(0)
    labels = random.permutation(items) % classes
    emb = random.standard_normal((items, dim), np.float32)
    emb += 0.8 * random.standard_normal((classes, dim), np.float32)[labels]
    return emb / np.linalg.norm(emb, axis=1, keepdims=True), labels


def measure(name, items, classes):
    data, start = clusters(items, classes), time.perf_counter()
    jax.block_until_ready(CASES[name](*data))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(row(f"{items:,}", f"{classes:,}", name, f"{seconds:.1f}", f"{peak / 1e9:.2f}"))


if __name__ == "__main__":
    sizes = [(20_000, 4_000), (200_000, 40_000), (120_000, 6)]
    print(machine("numpy"), end="\n\n")
    print(header("items", "classes", "what", "seconds", "peak GB"))
    for size in [tuple(map(int, sys.argv[1:]))] if sys.argv[1:] else sizes:
        for name in CASES:
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(name, *size)
            )
            process.start()
            process.join()
