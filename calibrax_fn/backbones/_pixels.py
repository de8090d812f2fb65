"""From a photo to pixels on the host, and from pixels to a network's input on the device."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image

from calibrax_fn.data import normalize_images

_MOST_ELONGATED = 32


def central_square(
    photo: Any, *, shorter: int, size: int, resample: int, rounding: Callable[[float], int]
) -> UInt8[np.ndarray, "size size 3"]:
    """The middle of the photo, once its shorter side is scaled to `shorter`.

    `rounding` places a crop that falls between two pixels, on which the libraries disagree.
    """
    if not isinstance(photo, Image.Image) or photo.mode != "RGB":
        raise TypeError(
            f"A photo must be an RGB Pillow image, as from `data.open_photo`, not {photo!r:.70}."
        )

    def middle(photo: Image.Image, width: int, height: int) -> Image.Image:
        left, top = rounding((photo.width - width) / 2), rounding((photo.height - height) / 2)
        return photo.crop((left, top, left + width, top + height))

    least = min(photo.size)
    if max(photo.size) > _MOST_ELONGATED * least:
        # Scaling up all of a sliver could take gigabytes.
        photo = middle(photo, *(min(side, _MOST_ELONGATED * least) for side in photo.size))
    scaled = shorter * photo.width // least, shorter * photo.height // least
    return np.asarray(middle(photo.resize(scaled, resample), size, size))


def normalised(
    pixels: Array, mean: tuple[float, ...], std: tuple[float, ...], dtype: Any
) -> Float[Array, "batch height width 3"]:
    """`normalize_images` of a batch of photos, in the dtype of the weights."""
    floating = jnp.issubdtype(pixels.dtype, jnp.floating)
    if pixels.ndim != 4 or pixels.shape[-1] != 3 or not (floating or pixels.dtype == jnp.uint8):
        raise ValueError(
            "Photos must be `(batch, height, width, 3)`, as uint8 or as floats from 0 to 1, but "
            f"got {pixels.dtype} of shape {pixels.shape}. The backbone's `preprocess` makes them."
        )
    return normalize_images(pixels, mean=mean, std=std).astype(dtype)
