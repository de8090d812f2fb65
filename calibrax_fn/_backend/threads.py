"""Running pieces of work ahead of their consumer, on the standard library's thread pool."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import jax

from calibrax_fn._contract.options import jit_is_off

Piece = TypeVar("Piece")
Result = TypeVar("Result")
Setting: TypeAlias = Callable[[Any], contextlib.AbstractContextManager]

_MOST_WORKERS = 8

# JAX keeps its settings for each thread. Those that it exports as context managers show their
# `value`, so ones that it adds are found too. `thread_guard` is about the thread that set it.
_OPTIONS: list[Any] = [
    option
    for name, option in vars(jax).items()
    if callable(option) and hasattr(type(option), "value") and name != "thread_guard"
]


def in_threads(
    work: Callable[[Piece], Result], pieces: Iterable[Piece], workers: int | None = None
) -> Iterator[Result]:
    """`map(work, pieces)`, in order, at most `workers + 1` pieces ahead. 0 workers is plain `map`.

    By default there is a worker for each core. That beats splitting every small operation between
    the cores, which keeps moving its data from one's cache to another's. The workers have the
    caller's JAX settings, such as its default device, precision and mesh.
    """
    if workers == 0:
        yield from map(work, pieces)
        return
    callers = _settings()

    def run(piece: Piece) -> Result:
        with contextlib.ExitStack() as stack:
            for setting, own in _settings().items():
                if own != callers[setting]:
                    stack.enter_context(setting(callers[setting]))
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


def _settings() -> dict[Setting, Any]:
    """This thread's value of each JAX setting, under the context manager that sets it."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # Under tracing there is only the abstract mesh.
        mesh = None
    return {option: option.value for option in _OPTIONS} | {
        jax.disable_jit: jit_is_off(),
        jax.set_mesh: None if mesh is None or mesh.empty else mesh,
        jax.sharding.use_abstract_mesh: jax.sharding.get_abstract_mesh(),
    }
