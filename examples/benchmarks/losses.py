"""Time each loss's value and gradient beside the peers. Needs the `peers` extra.

python examples/benchmarks/losses.py [--batch 1024] [--only triplet gsap]
"""

import argparse
import functools
import inspect
import time

import jax
import numpy as np
from peers import PEERS
from timing import best_times, print_header, print_machine, print_row

import calibrax_fn as cfn


def params_for(name, classes, dim):
    key, kind = (
        jax.random.key(0),
        str(inspect.signature(getattr(cfn, f"{name}_loss")).parameters["params"]),
    )
    if "Proxies" in kind:
        return cfn.init_proxies(classes, dim, key=key, sub_centers=3 if "sub" in name else 1)
    if "LinearHead" in kind:
        return cfn.init_linear_head(classes, dim, key=key)
    return cfn.init_logit_scale() if "LogitScale" in kind else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 1024, "per-class": 4, "dim": 128, "classes": 10_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", nargs="+", default=[])
    given = parser.parse_args()

    random = np.random.default_rng(0)
    labels = random.permutation(given.classes)[random.permutation(given.batch) // given.per_class]
    emb = random.normal(size=(given.batch, given.dim)).astype(np.float32)
    emb, labels = jax.device_put((emb, labels))

    print_machine("torch", "pytorch-metric-learning", "calibrax")
    print_header(
        "loss", "ours, ms", "fastest peer", "its ms", "times faster", "eager, ms", "compile, s"
    )
    for case, peers in PEERS.items():
        name, *variant = case.split()
        if given.only and name not in given.only:
            continue
        params = params_for(name, given.classes, given.dim)
        loss = functools.partial(
            getattr(cfn, f"{name}_loss"), **(peers[0].equals if variant else {})
        )
        eager = jax.value_and_grad(loss, (0, 1))
        start = time.perf_counter()
        jitted = jax.jit(eager).lower(params, emb, labels).compile()
        compiling = time.perf_counter() - start
        calls = {
            k: functools.partial(f, params, emb, labels)
            for k, f in (("ours", jitted), ("eager", eager))
        }
        calls |= {
            p.library: p.build(params, emb, labels) for p in peers if given.batch <= p.largest_batch
        }
        ms = {k: 1000 * seconds for k, seconds in best_times(calls, seconds=2).items()}
        ours, not_jitted = ms.pop("ours"), ms.pop("eager")
        peer = min(ms, key=ms.get)
        ratio = f"{ms[peer] / ours:.1f}"
        print_row(
            case,
            f"{ours:.1f}",
            peer,
            f"{ms[peer]:.1f}",
            ratio,
            f"{not_jitted:.1f}",
            f"{compiling:.1f}",
        )


if __name__ == "__main__":
    main()
