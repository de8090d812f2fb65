"""Timing rivals fairly on a machine whose speed drifts."""

import os
import platform
import time
from importlib.metadata import version

import jax


def best_times(calls, seconds=3.0, rounds=3):
    """The best time of each named call, in seconds.

    The calls take turns, so that drift hits all alike. Each turn is a burst, so that each is timed
    warm, and not while another library's threads still spin.
    """
    best = dict.fromkeys(calls, float("inf"))
    for call in calls.values():
        jax.block_until_ready(call())
    for _ in range(rounds):
        for name, call in calls.items():
            end = time.perf_counter() + seconds / rounds
            while (start := time.perf_counter()) < end:
                jax.block_until_ready(call())
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def print_machine(*packages):
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    print(f"{os.cpu_count()} × {platform.machine()}, {jax.devices()[0].device_kind}; {versions}\n")


def print_header(*columns):
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
