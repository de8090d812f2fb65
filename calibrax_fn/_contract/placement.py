"""Running the same code on one device, inside `shard_map` and on a mesh with explicit axes."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def _varying_axes(leaf: Any) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying


def varying_like(tree: Tree, like: Any) -> Tree:
    """Mark `tree` as differing between the shards of a `shard_map` wherever `like` does.

    A loop's carry must vary from the start if it ever will. And the gradient of a value that does
    not vary is summed over the shards, which must happen once, outside any custom derivative.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))

    def mark(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(leaf)))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if axes else tree


def on_any_mesh(function: Callable[[Tree], Any], operands: Tree) -> Any:
    """`function(operands)`, with the layout of what lies in between left to the compiler.

    With explicit axes JAX refuses a product of rows with rows that are sharded the same way.
    """
    operands = varying_like(operands, operands)
    for leaf in jax.tree.leaves(operands):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                whole = NamedSharding(mesh, PartitionSpec())
                automatic = jax.sharding.auto_axes(
                    function, axes=mesh.explicit_axes, out_sharding=whole
                )
                return automatic(operands)
    return function(operands)


def free_axes() -> tuple[str, ...]:
    """The axes of the surrounding mesh, if any, over which work is still to be divided."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(axis for axis in mesh.auto_axes if mesh.shape[axis] > 1)


def free_devices() -> int:
    """How many devices those axes span."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in free_axes())


def split_along(tree: Tree, axis: int) -> Tree:
    """Ask for every array to be divided between those devices along `axis`."""
    if not free_axes():
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(*[None] * axis, free_axes()))
