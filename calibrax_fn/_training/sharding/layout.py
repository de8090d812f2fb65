"""Where the arrays of a run live when it has a mesh of devices."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Integer, PyTree

from calibrax_fn._contract.options import is_traced
from calibrax_fn._losses.params.containers import is_table, table_sizes
from calibrax_fn._training.sharding import hosts
from calibrax_fn._training.state import TrainState


class Layout(NamedTuple):
    """Batches are sharded over all axes of the mesh. With `shard_classes`, so are class tables."""

    mesh: Mesh | None = None
    shard_classes: bool = False


def make_layout(mesh: Mesh | None, shard_classes: bool) -> Layout:
    """The layout, with automatic mesh axes, so that XLA shards the intermediate values."""
    if mesh is None:
        if shard_classes:
            raise ValueError("`shard_classes` needs a `mesh`.")
        return Layout()
    automatic = (AxisType.Auto,) * len(mesh.axis_names)
    return Layout(Mesh(mesh.devices, mesh.axis_names, axis_types=automatic), shard_classes)


def use_mesh(layout: Layout) -> contextlib.AbstractContextManager[Any]:
    """While tracing, let the losses and `split_along` see the mesh."""
    if layout.mesh is None:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh)


def override_caller_mesh(
    layout: Layout, state: TrainState
) -> contextlib.AbstractContextManager[Any]:
    """Set aside the caller's own `jax.set_mesh`, whose axes may be of another type than ours."""
    if layout.mesh is None or jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return use_mesh(layout) if is_traced(state.step) else jax.set_mesh(layout.mesh)


def shard(layout: Layout, tree: PyTree) -> PyTree:
    """Replicate `tree` on the mesh, except for class tables under `shard_classes`.

    An optimiser's moments have the shape of the parameters' tree, so theirs are sharded too.
    """
    mesh = layout.mesh
    if mesh is None:
        return tree

    def put(leaf: Array, spec: PartitionSpec) -> Array:
        move = jax.lax.with_sharding_constraint if is_traced(leaf) else hosts.put
        return move(leaf, NamedSharding(mesh, spec))

    def by_class(leaf: Array) -> Array:
        divides = leaf.ndim and len(leaf) % mesh.size == 0
        return put(leaf, PartitionSpec(mesh.axis_names) if divides else PartitionSpec())

    def place(node: Any) -> Any:
        return jax.tree.map(by_class, node) if is_table(node) else put(node, PartitionSpec())

    return (
        jax.tree.map(place, tree, is_leaf=is_table)
        if layout.shard_classes
        else jax.tree.map(place, tree)
    )


def check_tables(layout: Layout, loss_params: PyTree) -> None:
    """Refuse to shard a table that the devices cannot share evenly."""
    if layout.mesh is not None and layout.shard_classes:
        for classes in table_sizes(loss_params, is_table):
            if classes % layout.mesh.size:
                raise ValueError(
                    f"`shard_classes` needs the number of classes, {classes}, to be a multiple of "
                    f"the {layout.mesh.size} devices. Without `shard_classes` each device holds "
                    "the whole table, and any checkpoint resumes. A new run can instead start with "
                    "spare classes that have no examples."
                )


def local_columns(layout: Layout, batch_size: int) -> Integer[np.ndarray, "local"]:
    """The indices within a batch that this process's devices hold."""
    columns = np.arange(batch_size)
    if layout.mesh is None:
        return columns
    rows = NamedSharding(layout.mesh, PartitionSpec(layout.mesh.axis_names))
    parts = rows.addressable_devices_indices_map((batch_size,)).values()
    return np.unique(np.concatenate([columns[part] for part in parts]))


def from_local_columns(layout: Layout, batches: PyTree, batch_size: int) -> PyTree:
    """Global `(batches, batch_size, ...)` arrays, from each process's `local_columns` of them."""
    if layout.mesh is None:
        return jax.device_put(batches)
    sharding = NamedSharding(layout.mesh, PartitionSpec(None, layout.mesh.axis_names))

    def join(x: np.ndarray) -> Array:
        return jax.make_array_from_process_local_data(
            sharding, x, (len(x), batch_size, *x.shape[2:])
        )

    return jax.tree.map(join, batches)


def layout_of(leaf: Array) -> Layout:
    """The layout of the run that an array of a state comes from."""
    sharding = None if is_traced(leaf) else leaf.sharding
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    return make_layout(mesh if isinstance(mesh, Mesh) and mesh.size > 1 else None, False)
