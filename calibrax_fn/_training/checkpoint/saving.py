"""Saving a training state, and loading it back bit for bit."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from calibrax_fn._contract.paths import local_path
from calibrax_fn._contract.settings import settings_of
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import is_typed_key
from calibrax_fn._losses.params.marks import unmarked
from calibrax_fn._training.checkpoint import storage
from calibrax_fn._training.checkpoint.environment import environment
from calibrax_fn._training.checkpoint.folders import CheckpointError
from calibrax_fn._training.history import History
from calibrax_fn._training.sharding import hosts
from calibrax_fn._training.state import TrainState, get_model, init_train_state


class Progress(NamedTuple):
    """The metrics so far: one entry per finished epoch, and per batch of the current one."""

    history: History
    log: dict[str, list[Any]]
    run: dict[str, Any] | None = None  # See `identity`. Releases 0.1 and 0.2 did not record it.


@typechecked
def save_checkpoint(path: str | os.PathLike, state: TrainState) -> None:
    """Write `state` to the folder `path`, atomically. A checkpoint already there is replaced.

    >>> key = jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optax.sgd(1), key=key)
    >>> cfn.save_checkpoint("saved", state)
    """
    write_state(local_path(path), state, Progress([], {}))


@typechecked
def load_checkpoint(path: str | os.PathLike, like: TrainState) -> TrainState:
    """The saved state, with the structure, static parts and device placement of `like`.

    Raises `CheckpointError` if the files are damaged, or `like` differs in a leaf's shape or dtype,
    or in a setting such as a backbone's `image_size`. Warns if the machine differs in a way that
    can change the bits of further training.

    >>> key = jax.random.key(0)
    >>> state = cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optax.sgd(1), key=key)
    >>> cfn.save_checkpoint("saved", state)
    >>> bool(eqx.tree_equal(cfn.load_checkpoint("saved", like=state), state))
    True
    """
    return read_state(local_path(path), like)[0]


@typechecked
def load_model(
    path: str | os.PathLike,
    like: Any,
    *,
    model_state: Any = None,
    apply: Callable[..., Any] | None = None,
) -> TrainState:
    """The trained model of a checkpoint, with no need for its optimiser or its loss's parameters.

    Args:
        path: From `save_checkpoint`, `best_checkpoint` or `latest_checkpoint`.
        like: A model of the same architecture, with any weights.
        model_state, apply: As for `init_train_state`.

    Returns:
        A state for `embed`, `get_model` and `get_model_state`. It cannot be trained on.

    >>> like = eqx.nn.Linear(3, 2, key=jax.random.key(0))
    >>> trained = cfn.load_model(cfn.best_checkpoint("finished-run"), like)
    >>> cfn.embed(trained, jnp.eye(3)).shape
    (3, 2)
    """
    blank = init_train_state(
        like, None, optax.identity(), key=jax.random.key(0), model_state=model_state, apply=apply
    )
    fields = "model", "model_state", "epoch", "step"
    return _read_fields(local_path(path), storage.verify(local_path(path)), blank, fields)


def write_state(path: Path, state: TrainState, progress: Progress) -> None:
    """Save the state, with the history and the record of its run."""
    leaves = _by_name(state)
    described = [
        _describe(name, leaf) | {"weak": jax.typeof(leaf).weak_type} for name, leaf in leaves
    ]
    # Orbax takes neither typed keys nor empty arrays.
    arrays = {str(index): _storable(leaf) for index, (_, leaf) in enumerate(leaves) if leaf.size}
    facts = {"settings": settings_of(get_model(state)), "environment": environment()}
    storage.write(path.resolve(), arrays, {"leaves": described, **facts, **progress._asdict()})


def read_state(path: Path, like: TrainState) -> tuple[TrainState, Progress]:
    """Load a state to resume from, with the history and the record of its run."""
    record = storage.verify(path)
    state = _read_fields(path, record, like, [field.name for field in dataclasses.fields(like)])
    recorded, current = record["environment"], environment()
    changes = [
        f"{k} was {recorded[k]!r} and is {current[k]!r}"
        for k in current
        if recorded.get(k, current[k]) != current[k]
    ]
    if changes:
        warnings.warn(
            f"Training on from {path} may not match an unbroken run bit for bit: "
            f"{'; '.join(changes)}.",
            stacklevel=3,
        )
    return state, Progress(record["history"], record["log"], record.get("run"))


def _read_fields(
    path: Path, record: dict[str, Any], like: TrainState, fields: Sequence[str]
) -> TrainState:
    """`like`, with these of its fields taken from a verified checkpoint."""

    def chosen(name: str) -> bool:
        return re.split(r"[.\[]", name)[1] in fields

    saved = {
        entry["name"]: (str(index), entry)
        for index, entry in enumerate(record["leaves"])
        if chosen(entry["name"])
    }
    wanted = {name: leaf for name, leaf in _by_name(like) if chosen(name)}
    # Releases 0.1 and 0.2 kept no remainders for weights in bfloat16, and the optimiser's
    # moments for them were in bfloat16 too.
    if "settings" not in record and like.remainders is not None and "remainders" in fields:
        like = dataclasses.replace(like, remainders=jax.tree.map(jnp.zeros_like, like.remainders))
        wanted = {name: x for name, x in wanted.items() if not name.startswith(".remainders")}
        for name, (_, entry) in saved.items():
            if name.startswith(".opt_state") and entry["dtype"] == "bfloat16" and name in wanted:
                entry["dtype"] = str(wanted[name].dtype)
    for name in [*wanted, *saved]:
        has = _dtype_and_shape(saved[name][1]) if name in saved else "absent"
        needs = _dtype_and_shape(_describe(name, wanted[name])) if name in wanted else "absent"
        if has != needs:
            raise CheckpointError(
                f"{path} is from another model, loss or optimiser: the leaf `state{name}` is "
                f"{has} there and {needs} here."
            )
    _check_settings(path, record.get("settings", {}), settings_of(get_model(like)))
    # A sharded table goes straight to its devices, since no one of them may have room for it.
    shardings = {
        saved[name][0]: None if leaf.sharding.is_fully_replicated else leaf.sharding
        for name, leaf in wanted.items()
        if leaf.size
    }
    with storage.readable(path.resolve() / record["arrays"]) as folder:
        arrays = storage.read_arrays(folder, shardings)

    def restore(name: str, leaf: Array) -> Array:
        if name not in wanted or not leaf.size:
            return leaf
        index, entry = saved[name]
        value = jnp.asarray(arrays[index], None if is_typed_key(leaf) else leaf.dtype)
        if is_typed_key(leaf):
            value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaf))
        elif entry["weak"]:
            weak_zero = jnp.asarray(np.zeros((), value.dtype).item())
            value = jnp.full_like(weak_zero, value, shape=value.shape)
        return hosts.put(value, leaf.sharding) if getattr(leaf, "committed", False) else value

    return jax.tree.structure(like).unflatten(restore(*item) for item in _by_name(like))


def _check_settings(path: Path, recorded: dict[str, Any], current: dict[str, Any]) -> None:
    for name in sorted(recorded.keys() & current.keys()):
        if recorded[name] != current[name]:
            raise CheckpointError(
                f"{path} was trained with `model{name}` at {recorded[name]!r}, but here it is "
                f"{current[name]!r}, and its weights would give other embeddings. Build the "
                "model as it was built for training."
            )


def _storable(leaf: Array) -> Array | np.ndarray:
    """NumPy if it is replicated. Of a sharded array, each process writes its own shards."""
    data = jax.random.key_data(leaf) if is_typed_key(leaf) else leaf
    return np.asarray(data) if data.is_fully_replicated else data


def _by_name(tree: PyTree) -> list[tuple[str, Array]]:
    # Wrappers such as `Frozen` are left out of the names, so a model loads with or without them.
    leaves = jax.tree.leaves_with_path(unmarked(tree))
    return [(jax.tree_util.keystr(path), _as_array(leaf)) for path, leaf in leaves]


def _as_array(leaf: Any) -> Array:
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def _describe(name: str, leaf: Array) -> dict[str, Any]:
    return {"name": name, "shape": list(leaf.shape), "dtype": str(leaf.dtype)}


def _dtype_and_shape(entry: dict[str, Any]) -> str:
    return f"{entry['dtype']}{entry['shape']}"
