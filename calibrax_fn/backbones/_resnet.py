"""timm's ResNets (He et al., 2016), channels last, up to the average over the last feature map."""

import functools
import math
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree
from PIL import Image

from calibrax_fn.backbones._files import ModelFiles, TakeTensor, read_weights, require
from calibrax_fn.backbones._model import Backbone, fingerprint
from calibrax_fn.backbones._pixels import normalize_batch, resize_and_crop

FeatureMaps: TypeAlias = Float[Array, "batch height width channels"]

# The convolutions in a block, and the blocks in each stage.
DEPTHS = {
    "resnet18": (2, (2, 2, 2, 2)),
    "resnet34": (2, (3, 4, 6, 3)),
    "resnet50": (3, (3, 4, 6, 3)),
    "resnet101": (3, (3, 4, 23, 3)),
    "resnet152": (3, (3, 8, 36, 3)),
}
_EPSILON = 1e-5
# These are implied by the weights' shapes, used only in training, or checked separately.
_ALLOWED_MODEL_ARGS = {"channels", "num_classes", "drop_rate", "drop_path_rate", "zero_init_last"}
_ALLOWED_MODEL_ARGS |= {"global_pool", "in_chans"}


def load_resnet(files: ModelFiles, config: dict[str, Any], image_size: int | None) -> Backbone:
    """Load the backbone from a timm repository."""
    pretrained, model_args = config["pretrained_cfg"], config.get("model_args", {})
    require(files, config | model_args, global_pool=["avg"], in_chans=[3])
    require(files, model_args, **{name: [None] for name in model_args.keys() - _ALLOWED_MODEL_ARGS})
    require(files, pretrained, crop_mode=["center"], interpolation=["bicubic", "bilinear"])
    channels, height, width = pretrained["input_size"]
    require(files, {"input_size": [channels, height, width]}, input_size=[[3, height, height]])
    size = image_size or height
    convolutions, stages = DEPTHS[config["architecture"]]
    blocks = [(stage, i) for stage, count in enumerate(stages, 1) for i in range(count)]
    # The stem has 64 channels, and a block of three convolutions ends four times as wide.
    widens = model_args.get("channels", [64])[0] * (4 if convolutions == 3 else 1) != 64

    def arrange(take: TakeTensor) -> PyTree:
        def weights(conv: str, norm: str) -> PyTree:
            kernel = take(f"{conv}.weight").transpose(2, 3, 1, 0)
            return {"kernel": kernel, "scale": take(f"{norm}.weight"), "bias": take(f"{norm}.bias")}

        def statistics(_: str, norm: str) -> PyTree:
            return {"mean": take(f"{norm}.running_mean"), "variance": take(f"{norm}.running_var")}

        def block(unit: Any, stage: int, i: int) -> PyTree:
            prefix = f"layer{stage}.{i}"
            path = [
                unit(f"{prefix}.conv{n + 1}", f"{prefix}.bn{n + 1}") for n in range(convolutions)
            ]
            reshapes = i == 0 and (stage > 1 or widens)
            shortcut = (
                unit(f"{prefix}.downsample.0", f"{prefix}.downsample.1") if reshapes else None
            )
            return {"path": path, "shortcut": shortcut}

        return [
            {"stem": unit("conv1", "bn1"), "layers": [block(unit, *place) for place in blocks]}
            for unit in (weights, statistics)
        ]

    weights, statistics = read_weights(files, arrange, unused=r"^fc\.|num_batches_tracked$")
    return Backbone(
        weights=weights,
        statistics=statistics,
        forward=eqx.Partial(
            _forward,
            strides=tuple(2 if stage > 1 and i == 0 else 1 for stage, i in blocks),
            mean=tuple(pretrained["mean"]),
            std=tuple(pretrained["std"]),
        ),
        preprocess=eqx.Partial(
            resize_and_crop,
            shorter=math.floor(size / pretrained["crop_pct"]),
            size=size,
            resample=Image.Resampling[pretrained["interpolation"].upper()],
            rounding=round,
        ),
        takes="photos",
        dim=len(weights["layers"][-1]["path"][-1]["bias"]),
        image_size=size,
        max_length=None,
        fingerprint=fingerprint(
            mean=pretrained["mean"],
            std=pretrained["std"],
            crop=pretrained["crop_pct"],
            resample=pretrained["interpolation"],
        ),
    )


def _forward(
    net: Backbone,
    pixels: Array,
    *,
    strides: tuple[int, ...],
    mean: tuple[float, ...],
    std: tuple[float, ...],
) -> Float[Array, "batch dim"]:
    weights, statistics = net.weights, net.statistics
    x = normalize_batch(pixels, mean, std, weights["stem"]["kernel"].dtype)
    x = _max_pool(jax.nn.relu(_conv_norm(x, weights["stem"], statistics["stem"], 2)))
    for block in zip(weights["layers"], statistics["layers"], strides, strict=True):
        x = _block(x, *block)
    return x.mean((1, 2))


@functools.partial(jax.jit, static_argnums=3)
def _block(x: FeatureMaps, weights: PyTree, statistics: PyTree, stride: int) -> FeatureMaps:
    y, units = x, list(zip(weights["path"], statistics["path"], strict=True))
    for n, unit in enumerate(units):
        # In both kinds of block, the second to last convolution has the stride.
        y = _conv_norm(jax.nn.relu(y) if n else y, *unit, stride if n == len(units) - 2 else 1)
    if weights["shortcut"] is not None:
        x = _conv_norm(x, weights["shortcut"], statistics["shortcut"], stride)
    return jax.nn.relu(x + y)


def _conv_norm(x: FeatureMaps, weights: PyTree, statistics: PyTree, stride: int) -> FeatureMaps:
    """A convolution, and its BatchNorm folded into one multiply-add."""
    kernel = weights["kernel"]
    if len(kernel) == 1:
        # On a CPU, XLA's matrix products are up to twice as fast as its 1 × 1 convolutions.
        y = x[:, ::stride, ::stride] @ kernel[0, 0]
    else:
        padding, layout = [(len(kernel) // 2, len(kernel) // 2)] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)
    scale = weights["scale"] * jax.lax.rsqrt(statistics["variance"] + _EPSILON)
    shift = weights["bias"] - statistics["mean"] * scale
    return y * scale[None, None, None] + shift[None, None, None]


def _max_pool(x: FeatureMaps) -> FeatureMaps:
    """3 × 3 max pooling with stride 2, for non-negative values, since the padding is 0.

    On a CPU, slices are faster than `reduce_window`.
    """
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifted = (x[:, i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3))
    return functools.reduce(jnp.maximum, shifted)
