"""timm's ResNets (He et al., 2016), channels last, up to the average over the last feature map."""

import functools
import math
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree
from PIL import Image

from calibrax_fn.backbones._files import Files, Take, read_weights, require
from calibrax_fn.backbones._model import Backbone, fingerprint
from calibrax_fn.backbones._pixels import central_square, normalised

Maps: TypeAlias = Float[Array, "batch height width channels"]

# The convolutions in a block, and the blocks in each stage.
DEPTHS = {
    "resnet18": (2, (2, 2, 2, 2)),
    "resnet34": (2, (3, 4, 6, 3)),
    "resnet50": (3, (3, 4, 6, 3)),
    "resnet101": (3, (3, 4, 23, 3)),
    "resnet152": (3, (3, 8, 36, 3)),
}
_EPSILON = 1e-5
# The `model_args` that the weights show, that only training uses, or that are checked on their own.
_HARMLESS = {"channels", "num_classes", "drop_rate", "drop_path_rate", "zero_init_last"}
_HARMLESS |= {"global_pool", "in_chans"}


def load_resnet(files: Files, config: dict[str, Any], image_size: int | None) -> Backbone:
    """The backbone in a timm repository."""
    photo, changes = config["pretrained_cfg"], config.get("model_args", {})
    require(files, config | changes, global_pool=["avg"], in_chans=[3])
    require(files, changes, **{name: [None] for name in changes.keys() - _HARMLESS})
    require(files, photo, crop_mode=["center"], interpolation=["bicubic", "bilinear"])
    channels, height, width = photo["input_size"]
    require(files, {"input_size": [channels, height, width]}, input_size=[[3, height, height]])
    size = image_size or height
    convolutions, stages = DEPTHS[config["architecture"]]
    blocks = [(stage, i) for stage, count in enumerate(stages, 1) for i in range(count)]
    # The stem has 64 channels, and a block of three convolutions ends four times as wide.
    widens = changes.get("channels", [64])[0] * (4 if convolutions == 3 else 1) != 64

    def arrange(take: Take) -> PyTree:
        def weights(conv: str, norm: str) -> PyTree:
            kernel = take(f"{conv}.weight").transpose(2, 3, 1, 0)
            return {"kernel": kernel, "scale": take(f"{norm}.weight"), "bias": take(f"{norm}.bias")}

        def statistics(_: str, norm: str) -> PyTree:
            return {"mean": take(f"{norm}.running_mean"), "variance": take(f"{norm}.running_var")}

        def block(unit: Any, stage: int, i: int) -> PyTree:
            at = f"layer{stage}.{i}"
            path = [unit(f"{at}.conv{n + 1}", f"{at}.bn{n + 1}") for n in range(convolutions)]
            reshapes = i == 0 and (stage > 1 or widens)
            shortcut = unit(f"{at}.downsample.0", f"{at}.downsample.1") if reshapes else None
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
            mean=tuple(photo["mean"]),
            std=tuple(photo["std"]),
        ),
        preprocess=eqx.Partial(
            central_square,
            shorter=math.floor(size / photo["crop_pct"]),
            size=size,
            resample=Image.Resampling[photo["interpolation"].upper()],
            rounding=round,
        ),
        takes="photos",
        dim=len(weights["layers"][-1]["path"][-1]["bias"]),
        image_size=size,
        max_length=None,
        fingerprint=fingerprint(
            mean=photo["mean"],
            std=photo["std"],
            crop=photo["crop_pct"],
            resample=photo["interpolation"],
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
    x = normalised(pixels, mean, std, weights["stem"]["kernel"].dtype)
    x = _max_pool(jax.nn.relu(_unit(x, weights["stem"], statistics["stem"], 2)))
    for block in zip(weights["layers"], statistics["layers"], strides, strict=True):
        x = _block(x, *block)
    return x.mean((1, 2))


@functools.partial(jax.jit, static_argnums=3)
def _block(x: Maps, weights: PyTree, statistics: PyTree, stride: int) -> Maps:
    y, units = x, list(zip(weights["path"], statistics["path"], strict=True))
    for n, unit in enumerate(units):
        # In both kinds of block, the last convolution but one has the stride.
        y = _unit(jax.nn.relu(y) if n else y, *unit, stride if n == len(units) - 2 else 1)
    if weights["shortcut"] is not None:
        x = _unit(x, weights["shortcut"], statistics["shortcut"], stride)
    return jax.nn.relu(x + y)


def _unit(x: Maps, weights: PyTree, statistics: PyTree, stride: int) -> Maps:
    """A convolution, and its BatchNorm folded into one multiply-add."""
    kernel = weights["kernel"]
    if len(kernel) == 1:
        # XLA's CPU products are up to twice as fast as its 1 × 1 convolutions.
        y = x[:, ::stride, ::stride] @ kernel[0, 0]
    else:
        padding, layout = [(len(kernel) // 2, len(kernel) // 2)] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout)
    scale = weights["scale"] * jax.lax.rsqrt(statistics["variance"] + _EPSILON)
    shift = weights["bias"] - statistics["mean"] * scale
    return y * scale[None, None, None] + shift[None, None, None]


def _max_pool(x: Maps) -> Maps:
    """3 × 3 with stride 2, of values that are not negative. Slices beat `reduce_window` on CPUs."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifted = (x[:, i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3))
    return functools.reduce(jnp.maximum, shifted)
