"""Examples that are read as they are needed."""

import numbers
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Integer, PyTree

from calibrax_fn._contract import options
from calibrax_fn._contract.labels import fits_jax
from calibrax_fn._contract.positional import by_position
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size


class Stream(eqx.Module):
    """A source of examples, and how to read it. Made by `stream`."""

    source: Any
    size: int
    num_workers: int
    transform: Callable[[Any], Any] | None
    chunk_bytes: int


@typechecked
def stream(
    source: Any,
    *,
    num_workers: Size = 1,
    transform: Callable[[Any], Any] | None = None,
    chunk_bytes: Size = 2**24,
) -> Stream:
    """Inputs for the trainer and `embed` that are loaded ahead of the device, a chunk at a time.

    A memory map, or an object with `len` and indexing, is streamed with these defaults even when
    it is passed as it is.

    Args:
        source: `source[i]` is example `i`: an array or a pytree of arrays, always of one shape. Or
            a pytree of arrays, columns or data frames, with one example per row.
        num_workers: Threads that each load a chunk. With more than one, the source must be safe to
            read from several at once. With 0 the caller's thread loads.
        transform: Applied to each example as it is loaded; for example `lambda item: item[0]`, for
            a source of `(input, label)` pairs.
        chunk_bytes: About how much one chunk holds. It is at least two batches.

    >>> key = jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optax.sgd(1), key=key)
    >>> cfn.embed(state, cfn.stream(range(1000), transform=lambda i: np.full(3, i / 10))).shape
    (1000, 2)
    """
    source = _by_position(source)
    if _is_columns(source):
        sizes = {len(leaf) for leaf in jax.tree.leaves(source)}
        if len(sizes) > 1:
            raise ValueError(f"The arrays of `source` differ in length: {sorted(sizes)}.")
        source, size = jax.tree.map(np.asarray, source), sizes.pop()
    elif _is_indexed(source):
        size = len(source)
    else:
        raise TypeError(f"A source needs `len` and indexing, but got {source!r:.60}.")
    workers = options.at_least(0)("num_workers", num_workers)
    return Stream(source, size, workers, transform, options.size("chunk_bytes", chunk_bytes))


def streamed_if_needed(inputs: Any) -> Any:
    """A `Stream` for inputs that are not in memory, and otherwise arrays."""
    if isinstance(inputs, Stream):
        return inputs
    inputs = jax.tree.map(by_position, inputs)
    leaves = jax.tree.leaves(inputs)
    single = len(leaves) == 1 and leaves[0] is inputs
    source = single and not eqx.is_array(inputs) and _is_indexed(inputs)
    return stream(inputs) if source or any(isinstance(x, np.memmap) for x in leaves) else inputs


def _by_position(source: Any) -> Any:
    """Convert columns to arrays. A list holds examples, perhaps millions, and is left as it is."""
    return source if isinstance(source, list) else jax.tree.map(by_position, source)


def _is_indexed(source: Any) -> bool:
    return (
        hasattr(source, "__len__")
        and hasattr(source, "__getitem__")
        and not isinstance(source, str)
    )


def _is_columns(source: Any) -> bool:
    """Whether it is arrays with an example in each row. A list holds examples instead."""
    leaves = [] if isinstance(source, list) else jax.tree.leaves(source)
    return bool(leaves) and all(eqx.is_array(leaf) and leaf.ndim for leaf in leaves)


def whole_columns(data: Stream) -> PyTree:
    """All the examples as arrays, if the source is arrays with no `transform`. Otherwise `None`."""
    return data.source if data.transform is None and _is_columns(data.source) else None


def load(data: Stream, rows: Integer[np.ndarray, "*rows"]) -> PyTree:
    """The examples at `rows`, as NumPy arrays whose leading axes are those of `rows`."""
    if whole_columns(data) is not None:
        loaded = jax.tree.map(lambda leaf: leaf.take(rows, 0), data.source)
        _check_numbers(loaded, int(rows.flat[0]), loaded)
    else:
        loaded = _one_by_one(data, rows, _is_columns(data.source))
    if not all(fits_jax(leaf) for leaf in jax.tree.leaves(loaded) if leaf.dtype.kind in "iu"):
        raise ValueError("The source has integers that do not fit in JAX's 32 bits.")
    return loaded


def _one_by_one(data: Stream, rows: Integer[np.ndarray, "*rows"], columns: bool) -> PyTree:
    loaded, first = None, None
    for place, index in zip(np.ndindex(rows.shape), rows.ravel().tolist(), strict=True):
        example = _example(data, index, columns)
        if first is None:
            first = index, _dtypes_and_shapes(example)
            loaded = jax.tree.map(lambda x: np.empty(rows.shape + x.shape, x.dtype), example)
        if _dtypes_and_shapes(example) != first[1]:
            raise ValueError(
                f"All examples must have one shape and dtype, but example {index} is "
                f"{_dtypes_and_shapes(example)} and example {first[0]} is {first[1]}."
            )
        for target, leaf in zip(*map(jax.tree.leaves, (loaded, example)), strict=True):
            target[place] = leaf
    return loaded


def _example(data: Stream, index: int, columns: bool) -> PyTree:
    def is_vector(node: Any) -> bool:
        return isinstance(node, list) and bool(node) and isinstance(node[0], numbers.Number)

    try:
        item = jax.tree.map(lambda x: x[index], data.source) if columns else data.source[index]
        item = item if data.transform is None else data.transform(item)
        example = jax.tree.map(lambda x: np.asarray(by_position(x)), item, is_leaf=is_vector)
    except Exception as error:
        raise RuntimeError(f"Example {index} could not be loaded: {error!r}") from error
    _check_numbers(example, index, item)
    return example


def _check_numbers(example: PyTree, index: int, item: Any) -> None:
    leaves = jax.tree.leaves(example)
    if not leaves or any(leaf.dtype.kind in "OSU" for leaf in leaves):
        raise TypeError(
            f"Example {index} must be numbers, but is {item!r:.80}: pass a `transform`."
        )


def _dtypes_and_shapes(example: PyTree) -> PyTree:
    return jax.tree.map(lambda x: (x.dtype, x.shape), example)


def batches_per_chunk(data: Stream, batch_size: int) -> int:
    """How many batches fit in `chunk_bytes`, and at least two."""
    example = sum(leaf.nbytes for leaf in jax.tree.leaves(load(data, np.zeros(1, int))))
    return max(2, data.chunk_bytes // max(example * batch_size, 1))
