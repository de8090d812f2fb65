"""The `Backbone` pytree, and running it with or without a head."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped

from calibrax_fn._contract import options
from calibrax_fn._contract.settings import recorded
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray, Key, Size
from calibrax_fn._losses.params.marks import trained_if, unfreeze
from calibrax_fn._training.model.equinox_models import apply_equinox, needs_state


class Backbone(eqx.Module):
    """A pretrained network. Made by `load`, and run by `features` or `apply`.

    Attributes:
        weights: The trainable parameters. `weights["layers"]` lists the blocks, first to last.
        preprocess: Converts an RGB Pillow image to `(height, width, 3)` uint8 pixels, or a list of
            texts to `(texts, length)` token ids.
        takes: `"photos"` or `"texts"`.
        dim: The dimension of an embedding.
        image_size: The side of the square that `preprocess` returns, or `None` for texts.
        max_length: The number of tokens that `preprocess` truncates to, or `None` for photos.
        fingerprint: A hash of the other settings that affect the embedding, such as the vocabulary,
            the pixel normalisation and the pooling. A checkpoint loads only into a backbone with
            the same `image_size`, `max_length` and `fingerprint`.
        statistics: BatchNorm's pretrained means and variances, or `None`. They are never trained.
    """

    weights: dict[str, Any]
    forward: Callable[["Backbone", Array], Array] = eqx.field(static=True, repr=False)
    preprocess: Callable[[Any], Any] = eqx.field(static=True, repr=False)
    takes: str = eqx.field(static=True)
    dim: int = eqx.field(static=True)
    image_size: int | None = recorded()
    max_length: int | None = recorded()
    fingerprint: str = recorded()
    statistics: PyTree = trained_if(lambda _: False)


def fingerprint(**settings: Any) -> str:
    """Hash JSON values. Checkpoints store the result, so its inputs must never change."""
    # Rounded, because the same value may have been saved in single or in double precision.
    rounded = json.loads(
        json.dumps(settings), parse_float=lambda text: f"{float(text):.6g}", parse_int=str
    )
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:16]


@typechecked
def with_head(backbone: Any, dim: Size, *, key: Key) -> dict[str, Any]:
    """Add a new linear head to a backbone.

    Args:
        backbone: A backbone from `load`, which may be frozen.
        dim: The head's output dimension.
        key: The random key that initialises the head.

    Returns:
        The model `{"backbone": backbone, "head": head}`.

    >>> backbone = backbones.load("timm/resnet18.a1_in1k")
    >>> model = backbones.with_head(cfn.freeze(backbone), 128, key=jax.random.key(0))
    >>> model["head"].weight.shape
    (128, 512)
    """
    network, head = split_model(backbone)
    if head is not None:
        raise ValueError("This model has a head already.")
    head = eqx.nn.Linear(network.dim, options.size("dim", dim), key=jnp.asarray(key))
    return {"backbone": backbone, "head": head}


@typechecked
def apply(
    model: Any,
    model_state: Any,
    batch: Shaped[AnyArray, "batch *example"],
    key: Key,
    *,
    inference: bool,
) -> tuple[Float[Array, "batch dim"], Any]:
    """Run a model that has a backbone. Pass it as `apply` to `init_train_state` and `load_model`.

    The backbone behaves the same in training as in inference: it has no dropout, and BatchNorm uses
    the pretrained statistics.

    Args:
        model: A backbone, or `{"backbone": ..., "head": ...}` with any Equinox module as the head.
        model_state: The head's state, if it has any.
        batch: Token ids, or `(batch, height, width, 3)` pixels as uint8 or floats in [0, 1].
        key: The random key for the head.
        inference: Whether to run the head in inference mode.

    Returns:
        The embeddings and the new `model_state`.

    >>> backbone, key = backbones.load("timm/resnet18.a1_in1k"), jax.random.key(0)
    >>> state = cfn.init_train_state(backbone, None, optax.sgd(1), key=key, apply=backbones.apply)
    >>> cfn.embed(state, np.zeros((2, 64, 64, 3), np.uint8)).shape
    (2, 512)
    """
    backbone, head = split_model(model)
    if model_state is None and needs_state(head):
        raise ValueError(
            "The head has layers with state, such as BatchNorm, but its state is missing. Build it "
            "with `eqx.nn.make_with_state` and pass the state as `model_state`, or give `features` "
            "the whole `TrainState`."
        )
    emb = _forward(backbone, batch)
    if head is None:
        return emb, model_state
    return apply_equinox(head, model_state, emb, key, inference=inference)


@jax.jit
def _forward(backbone: Backbone, batch: Array) -> Array:
    return backbone.forward(backbone, batch)


def split_model(model: Any) -> tuple[Backbone, Any]:
    """A model's backbone and its head (or `None`), without their `freeze` wrappers."""
    match unfreeze(model):
        case Backbone() as backbone:
            return backbone, None
        case {"backbone": Backbone() as backbone, "head": head, **others} if not others:
            return backbone, head
    raise TypeError(
        "The model must be a backbone from `backbones.load`, or a dict of just a `backbone` and a "
        f"`head`, but got a {type(model).__name__}."
    )
