"""A backbone as data, and running it with or without a head."""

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
        weights: What fine-tuning changes. `weights["layers"]` lists the blocks, first to last.
        preprocess: From an RGB Pillow image to `(height, width, 3)` uint8 pixels, or from a list
            of texts to `(texts, length)` token ids.
        takes: `"photos"` or `"texts"`.
        dim: The size of an embedding.
        image_size: The side of the square that `preprocess` returns, or `None` for texts.
        max_length: The tokens that `preprocess` cuts a text to, or `None` for photos.
        fingerprint: A digest of what else shapes the embedding and is no weight, such as the
            vocabulary, the pixels' mean or the pooling. A checkpoint only loads into a backbone
            with the same `image_size`, `max_length` and `fingerprint`.
        statistics: What fine-tuning never changes: BatchNorm's means and variances, or `None`.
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
    """A digest of JSON values. Checkpoints hold it, so what goes into it must never change."""
    # Programs write the same mean with the digits of single or of double precision.
    rounded = json.loads(
        json.dumps(settings), parse_float=lambda text: f"{float(text):.6g}", parse_int=str
    )
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:16]


@typechecked
def with_head(backbone: Any, dim: Size, *, key: Key) -> dict[str, Any]:
    """`{"backbone": backbone, "head": a new linear layer to dim}`. The backbone may be frozen.

    >>> backbone = backbones.load("timm/resnet18.a1_in1k")
    >>> model = backbones.with_head(cfn.freeze(backbone), 128, key=jax.random.key(0))
    >>> model["head"].weight.shape
    (128, 512)
    """
    plain, head = parts(backbone)
    if head is not None:
        raise ValueError("This model has a head already.")
    head = eqx.nn.Linear(plain.dim, options.size("dim", dim), key=jnp.asarray(key))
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
    """The `apply` to give `init_train_state` and `load_model`.

    The backbone computes the same in training as in inference: it has no dropout, and BatchNorm
    uses the pretrained statistics.

    Args:
        model: A backbone, or `{"backbone": ..., "head": ...}` with any Equinox module for a head.
        model_state: The head's state, if it has any.
        batch: Token ids, or `(batch, height, width, 3)` pixels: uint8, or floats from 0 to 1.

    >>> backbone, key = backbones.load("timm/resnet18.a1_in1k"), jax.random.key(0)
    >>> state = cfn.init_train_state(backbone, None, optax.sgd(1), key=key, apply=backbones.apply)
    >>> cfn.embed(state, np.zeros((2, 64, 64, 3), np.uint8)).shape
    (2, 512)
    """
    backbone, head = parts(model)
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


def parts(model: Any) -> tuple[Backbone, Any]:
    """The backbone of a model and its head, or `None`, without their `freeze` marks."""
    match unfreeze(model):
        case Backbone() as backbone:
            return backbone, None
        case {"backbone": Backbone() as backbone, "head": head, **others} if not others:
            return backbone, head
    raise TypeError(
        "The model must be a backbone from `backbones.load`, or a dict of just a `backbone` and a "
        f"`head`, but got a {type(model).__name__}."
    )
