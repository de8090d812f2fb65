"""Running pieces of work ahead of their consumer, on the standard library's thread pool."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_MOST_WORKERS = 8


def in_threads(
    work: Callable[[Piece], Result], pieces: Iterable[Piece], workers: int | None = None
) -> Iterator[Result]:
    """`map(work, pieces)`, in order, at most `workers + 1` pieces ahead. 0 workers is plain `map`.

    By default there is a worker for each core. That beats splitting every small operation between
    the cores, which keeps moving its data from one's cache to another's.
    """
    if workers == 0:
        yield from map(work, pieces)
        return
    wide = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def run(piece: Piece) -> Result:
        with jax.enable_x64(wide):  # JAX keeps this setting for each thread.
            return work(piece)

    workers = workers or min(os.cpu_count() or 1, _MOST_WORKERS)
    waiting: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for piece in pieces:
            waiting.append(pool.submit(run, piece))
            if len(waiting) > workers + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
