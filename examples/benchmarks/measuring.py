"""What is measured of one case, and how."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import torch
from timing import best_times, give_back_if_short


class Case(NamedTuple):
    name: str
    ours: partial
    peers: dict[str, Callable]
    floor: Callable | None = None
    jit: bool = True  # Whether ours is one program. It is then timed with `jit` and without.


class Result(NamedTuple):
    """Times are in seconds, and memory is in bytes."""

    name: str
    ours: float
    eager: float | None
    floor: float | None
    compiling: float | None
    memory: int | None
    peer: str | None
    theirs: float | None
    their_memory: int | None


def peak_memory(call):
    """XLA's working memory for a peer in JAX, and else the most that PyTorch holds at once."""
    if hasattr(call, "program"):
        return call.program.compile().memory_analysis().temp_size_in_bytes
    give_back_if_short()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes), default=None)


def finished(call):
    """PyTorch, like JAX, returns before a GPU is done."""
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result


def compiled(call):
    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(call.func).lower(*call.args).compile()
    return time.perf_counter() - start, program


def measure(cases, seconds):
    """All cases take turns, so that each is timed at several moments of the run."""
    calls, programs = {}, {}
    for case in cases:
        own = {"ours": case.ours} | ({"floor": case.floor} if case.floor else {})
        if case.jit:
            compiling, program = compiled(case.ours)
            if compiling > 1.5:  # The best of two, where it matters.
                compiling = min(compiling, compiled(case.ours)[0])
            programs[case.name] = compiling, program.memory_analysis().temp_size_in_bytes
            own |= {"ours": partial(program, *case.ours.args), "eager": case.ours}
        theirs = {who: partial(finished, call) for who, call in case.peers.items()}
        calls |= {(case.name, who): call for who, call in (own | theirs).items()}
    best = best_times(calls, seconds, rounds=6)
    for case in cases:
        ours = (best.get((case.name, who)) for who in ("ours", "eager", "floor"))
        peer = min(case.peers, key=lambda who: best[case.name, who], default=None)
        theirs = best.get((case.name, peer))
        # Tracing the allocations of a very slow peer would take longer still.
        memory = peak_memory(case.peers[peer]) if case.jit and peer and theirs < 2 else None
        yield Result(case.name, *ours, *programs.get(case.name, (None, None)), peer, theirs, memory)
