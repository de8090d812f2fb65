"""Image preprocessing: resizing and cropping on the host, and normalising on the device."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image

from calibrax_fn.data import normalize_images

_MAX_ASPECT_RATIO = 32


def resize_and_crop(
    photo: Any, *, shorter: int, size: int, resample: int, rounding: Callable[[float], int]
) -> UInt8[np.ndarray, "size size 3"]:
    """Resize the photo's shorter side to `shorter`, and crop the central square of side `size`.

    `rounding` places a crop that falls between two pixels, because timm and transformers differ.
    """
    if not isinstance(photo, Image.Image) or photo.mode != "RGB":
        raise TypeError(
            f"A photo must be an RGB Pillow image, as from `data.open_photo`, not {photo!r:.70}."
        )

    def centre_crop(photo: Image.Image, width: int, height: int) -> Image.Image:
        left, top = rounding((photo.width - width) / 2), rounding((photo.height - height) / 2)
        return photo.crop((left, top, left + width, top + height))

    short_side = min(photo.size)
    if max(photo.size) > _MAX_ASPECT_RATIO * short_side:
        # Cropped first, because enlarging all of a very thin photo could take gigabytes.
        photo = centre_crop(
            photo, *(min(side, _MAX_ASPECT_RATIO * short_side) for side in photo.size)
        )
    scaled = shorter * photo.width // short_side, shorter * photo.height // short_side
    return np.asarray(centre_crop(photo.resize(scaled, resample), size, size))


def normalize_batch(
    pixels: Array, mean: tuple[float, ...], std: tuple[float, ...], dtype: Any
) -> Float[Array, "batch height width 3"]:
    """Apply `normalize_images` to a batch, and cast it to the dtype of the weights."""
    floating = jnp.issubdtype(pixels.dtype, jnp.floating)
    if pixels.ndim != 4 or pixels.shape[-1] != 3 or not (floating or pixels.dtype == jnp.uint8):
        raise ValueError(
            "Photos must be `(batch, height, width, 3)`, as uint8 or as floats from 0 to 1, but "
            f"got {pixels.dtype} of shape {pixels.shape}. The backbone's `preprocess` makes them."
        )
    return normalize_images(pixels, mean=mean, std=std).astype(dtype)
