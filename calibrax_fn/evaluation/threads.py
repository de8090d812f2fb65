"""Giving each core its own piece of an evaluation.

That beats splitting every small operation between the cores, which keeps moving a tile from one's
cache to another's, and it lets NumPy sort on one core while XLA multiplies on the next.
"""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_MOST_WORKERS = 8


def in_threads(work: Callable[[Piece], Result], pieces: Iterable[Piece]) -> Iterator[Result]:
    """`map(work, pieces)`, in order, with only a few results waiting at any time."""
    wide = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def run(piece: Piece) -> Result:
        with jax.enable_x64(wide):  # JAX keeps this setting for each thread.
            return work(piece)

    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    waiting: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for piece in pieces:
            waiting.append(pool.submit(run, piece))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
