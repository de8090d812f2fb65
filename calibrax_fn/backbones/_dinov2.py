"""DINOv2 (Oquab et al., 2023), up to its normalised class token."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from calibrax_fn.backbones._files import ModelFiles, TakeTensor, read_json, read_weights, require
from calibrax_fn.backbones._model import Backbone, fingerprint
from calibrax_fn.backbones._pixels import normalize_batch, resize_and_crop
from calibrax_fn.backbones._transformer import (
    EncoderConfig,
    dense,
    encoder_layer,
    layer_norm,
    take_affine,
)

_LAYER_NAMES = {
    "attention_norm": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "out": "attention.output.dense",
    "mlp_norm": "norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


def load_dinov2(files: ModelFiles, config: dict[str, Any], image_size: int | None) -> Backbone:
    """Load the backbone from a transformers repository."""
    require(files, config, hidden_act=["gelu"], use_swiglu_ffn=[False], qkv_bias=[True])
    require(files, config, num_channels=[3], num_register_tokens=[0])
    processor = read_json(files, "preprocessor_config.json")
    crop, shorter = processor["crop_size"]["height"], processor["size"].get("shortest_edge", 0)
    steps = {f"do_{step}": [True] for step in ("resize", "center_crop", "rescale", "normalize")}
    require(files, processor, **steps, rescale_factor=[1 / 255])
    require(files, processor, size=[{"shortest_edge": max(shorter, crop)}])
    require(files, processor, crop_size=[{"height": crop, "width": crop}])
    size, patch, dim = image_size or crop, config["patch_size"], config["hidden_size"]
    _check_sides(patch, size, size)

    def arrange(take: TakeTensor) -> PyTree:
        def layer(prefix: str) -> PyTree:
            return {
                ours: take_affine(take, f"{prefix}.{theirs}")
                for ours, theirs in _LAYER_NAMES.items()
            } | {
                "attention_scale": take(f"{prefix}.layer_scale1.lambda1"),
                "mlp_scale": take(f"{prefix}.layer_scale2.lambda1"),
            }

        patches = take_affine(take, "embeddings.patch_embeddings.projection")
        return {
            "patches": patches | {"weight": patches["weight"].swapaxes(0, 1).reshape(-1, dim)},
            "class_token": take("embeddings.cls_token"),
            "positions": take("embeddings.position_embeddings"),
            "layers": [layer(f"encoder.layer.{n}") for n in range(config["num_hidden_layers"])],
            "norm": take_affine(take, "layernorm"),
        }

    return Backbone(
        weights=read_weights(files, arrange, unused=r"\.mask_token$"),
        statistics=None,
        forward=eqx.Partial(
            _forward,
            encoder=EncoderConfig(config["num_attention_heads"], config["layer_norm_eps"], True),
            patch=patch,
            mean=tuple(processor["image_mean"]),
            std=tuple(processor["image_std"]),
        ),
        preprocess=eqx.Partial(
            resize_and_crop,
            shorter=shorter * size // crop,
            size=size,
            resample=processor["resample"],
            rounding=math.floor,
        ),
        takes="photos",
        dim=dim,
        image_size=size,
        max_length=None,
        fingerprint=fingerprint(
            mean=processor["image_mean"],
            std=processor["image_std"],
            crop=crop / shorter,
            resample=processor["resample"],
            heads=config["num_attention_heads"],
            epsilon=config["layer_norm_eps"],
        ),
    )


def _check_sides(patch: int, height: int, width: int) -> None:
    if height % patch or width % patch:
        raise ValueError(
            f"DINOv2 cuts photos into patches of {patch} pixels, so their sides must be multiples "
            f"of {patch}, but got {height} × {width}."
        )


def _forward(
    net: Backbone,
    pixels: Array,
    *,
    encoder: EncoderConfig,
    patch: int,
    mean: tuple[float, ...],
    std: tuple[float, ...],
) -> Float[Array, "batch dim"]:
    weights = net.weights
    x = normalize_batch(pixels, mean, std, weights["positions"].dtype)
    batch, height, width, _ = x.shape
    _check_sides(patch, height, width)
    rows, columns = height // patch, width // patch
    x = x.reshape(batch, rows, patch, columns, patch, 3).swapaxes(2, 3)
    x = dense(x.reshape(batch, rows * columns, patch * patch * 3), weights["patches"])
    x = jnp.concatenate([weights["class_token"].repeat(batch, 0), x], 1)
    x += _positions(weights["positions"], rows, columns)
    *layers, last = weights["layers"]
    for layer in layers:
        x = encoder_layer(x, layer, None, encoder)
    x = encoder_layer(x, last, None, encoder, keep=1)
    return layer_norm(x, weights["norm"], encoder.epsilon)[:, 0]


def _positions(table: Array, rows: int, columns: int) -> Float[Array, "1 tokens dim"]:
    """The position embeddings: the class token's, then the patches' interpolated to this grid."""
    side, dim = math.isqrt(table.shape[1] - 1), table.shape[2]
    grid, cubic = table[0, 1:].reshape(side, side, dim), jax.image.ResizeMethod.CUBIC_PYTORCH
    grid = jax.image.resize(grid, (rows, columns, dim), cubic, antialias=False)
    return jnp.concatenate([table[:, :1], grid.reshape(1, -1, dim)], 1)
