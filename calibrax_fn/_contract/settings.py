"""The settings of a model, such as its image size, that must match its trained weights."""

import dataclasses
import json
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

# Fields that can change what an Equinox layer computes without changing a weight's shape.
_LAYER_SETTINGS = {"stride", "padding", "dilation", "kernel_size", "num_heads", "activation", "fn"}
_LAYER_SETTINGS |= {"final_activation", "groups"}


def recorded() -> Any:
    """A static field for a number or a string. A checkpoint refuses a model with another value."""
    return eqx.field(static=True, metadata={"recorded": True})


def settings_of(model: PyTree, at: str = "") -> dict[str, Any]:
    """The recorded fields in a model, and the strides and activations of its Equinox layers."""
    settings = {}
    if isinstance(model, eqx.Module):
        is_layer = type(model).__module__.startswith("equinox.nn")
        for field in dataclasses.fields(model):
            if "recorded" in field.metadata or (is_layer and field.name in _LAYER_SETTINGS):
                settings |= _described(f"{at}.{field.name}", getattr(model, field.name))
    children = jax.tree.leaves_with_path(model, is_leaf=lambda node: node is not model)
    for path, child in children:
        if path:
            settings |= settings_of(child, at + jax.tree_util.keystr(path))
    return settings


def _described(name: str, value: Any) -> dict[str, Any]:
    if not callable(value):
        return {name: json.loads(json.dumps(value, default=int))}
    # Only JAX's own activations have names that say what they compute.
    known = getattr(value, "__name__", "")
    return {name: known} if getattr(jax.nn, known, None) is value else {}
