"""Timing rivals fairly on a machine whose speed drifts."""

import ctypes
import os
import platform
import time
from importlib.metadata import version
from pathlib import Path

import jax

GLIBC = platform.libc_ver()[0] == "glibc"
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -3, -4, -8


def best_times(calls, seconds=3.0, rounds=3):
    """The best time of each named call, in seconds.

    The calls take turns, so that drift hits all alike. Each turn is a burst, so that each is timed
    warm, and not while another library's threads still spin. A call sits out once it has had three
    times its `seconds` and three runs, or ten seconds.
    """
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            spent = sum(times[name])
            if spent > 10 or (spent > 3 * seconds and len(times[name]) > 2):
                continue
            give_back_if_short()
            end = time.perf_counter() + seconds / rounds
            while (start := time.perf_counter()) < end:
                jax.block_until_ready(call())
                times[name].append(time.perf_counter() - start)
    return {name: min(taken) for name, taken in times.items()}


def keep_freed_memory():
    """Stop glibc from handing large buffers back to the system after every call.

    Whether it does depends on what ran before, and the page faults can triple a time, PyTorch's
    most of all. This puts every library at its best. Call it before any of them starts threads.
    """
    if GLIBC:
        for option, value in ((TRIM_THRESHOLD, -1), (MMAP_MAX, 0), (ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def map_large_buffers():
    """Keep only buffers under 32 MB, as a plain program comes to."""
    if GLIBC:
        ctypes.CDLL(None).mallopt(MMAP_MAX, 65536)
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 2**25)


def give_back_if_short():
    """Kept memory fragments, and would grow without end."""
    if GLIBC:
        resident = int(Path("/proc/self/statm").read_text().split()[1])
        if resident > os.sysconf("SC_PHYS_PAGES") / 3:
            ctypes.CDLL(None).malloc_trim(0)


def machine(*packages):
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    return f"{os.cpu_count()} × {platform.machine()}, {jax.devices()[0].device_kind}; {versions}"


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def header(*columns):
    return f"{row(*columns)}\n{row(*['---'] * len(columns))}"
