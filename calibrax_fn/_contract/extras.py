"""Saying which extra brings a missing package."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of packages that are not always installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with calibrax-fn's `{extra}` extra: in a "
            f'checkout, run `pip install ".[{extra}]"`.'
        ) from error
