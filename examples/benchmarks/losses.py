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
from timing import best_times, keep_freed_memory, print_header, print_machine, print_row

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


def products_alone(params, emb):
    """The floor: the product for the scores, and those that any exact dense gradient needs."""
    if not hasattr(params, "weight"):
        return functools.partial(jax.jit(lambda x: (x @ x.T) @ x), emb)
    table = params.weight.reshape(-1, emb.shape[1])
    return functools.partial(jax.jit(lambda x, w: ((s := x @ w.T) @ w, s.T @ x)), emb, table)


def rivals(case, emb, labels, classes):
    """The calls to time for one row of the table, and how long ours takes to compile."""
    (name, *variant), peers = case.split(), PEERS[case]
    arguments = params_for(name, classes, emb.shape[1]), emb, labels
    loss = functools.partial(getattr(cfn, f"{name}_loss"), **(peers[0].equals if variant else {}))
    eager, start = jax.value_and_grad(loss, (0, 1)), time.perf_counter()
    jitted = jax.jit(eager).lower(*arguments).compile()
    compiling = time.perf_counter() - start
    calls = {p.library: p.build(*arguments) for p in peers if len(emb) <= p.largest_batch}
    calls |= {"ours": lambda: jitted(*arguments), "eager": lambda: eager(*arguments)}
    return calls | {"floor": products_alone(*arguments[:2])}, compiling


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 1024, "per-class": 4, "dim": 128, "classes": 10_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--default-allocator", action="store_true", help="as a plain program runs")
    given = parser.parse_args()
    if not given.default_allocator:
        keep_freed_memory()

    random = np.random.default_rng(0)
    labels = random.permutation(given.classes)[random.permutation(given.batch) // given.per_class]
    emb = random.normal(size=(given.batch, given.dim)).astype(np.float32)
    emb, labels = jax.device_put((emb, labels))

    cases = [case for case in PEERS if not given.only or case.split()[0] in given.only]
    built = {case: rivals(case, emb, labels, given.classes) for case in cases}
    # All cases take turns, so that each is timed at several moments of the run.
    calls = {(case, who): call for case in cases for who, call in built[case][0].items()}
    best = best_times(calls, seconds=2.4, rounds=8)

    print_machine("torch", "pytorch-metric-learning", "calibrax")
    columns = "ours", "fastest peer", "peer's", "times faster", "floor", "eager", "compile, s"
    print_header("loss (times in ms)", *columns)
    for case, (calls, compiling) in built.items():
        ms = {who: 1000 * best[case, who] for who in calls}
        ours, eager, floor = (ms.pop(who) for who in ("ours", "eager", "floor"))
        peer = min(ms, key=ms.get)
        figures = ms[peer], ms[peer] / ours, floor, eager, compiling
        print_row(case, f"{ours:.1f}", peer, *(f"{x:.1f}" for x in figures))


if __name__ == "__main__":
    main()
