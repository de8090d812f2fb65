"""Scaling pixels in the same way for training and for inference."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real, UInt8

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray, Scalar
from calibrax_fn._geometry.vectors import working_dtype

Images: TypeAlias = (
    UInt8[AnyArray, "*batch height width channels"]
    | Float[AnyArray, "*batch height width channels"]
)
PerChannel: TypeAlias = Scalar | Sequence[Any] | Real[np.ndarray, "_"]

# Resampling can overshoot [0, 1] a little. A wrong scale misses it by far.
_SLACK = 0.25


@typechecked
def normalize_images(
    images: Images, *, mean: PerChannel = 0.0, std: PerChannel = 1.0
) -> Float[Array, "*batch height width channels"]:
    """Compute `(x − mean) / std`, where `x` is the pixels in [0, 1].

    uint8 pixels are divided by 255 first. Floats must be in [0, 1] already: values far outside it
    raise `ValueError` or, under `jit`, become NaN. Make this the first step of the model and not
    part of `augment`, because `embed` does not run `augment`.

    Args:
        images: One image or a batch, with channels last.
        mean, std: One number, or one for each channel.

    >>> white = np.full((1, 1, 1), 255, np.uint8)
    >>> [data.normalize_images(x, mean=0.5, std=0.25).item() for x in (white, white / 255)]
    [2.0, 2.0]
    """
    pixels = in_unit_range(as_float(images))

    def per_channel(name: str, check: options.Check, value: PerChannel) -> Array:
        values = jnp.asarray(check(name, value), pixels.dtype)
        if values.size not in (1, pixels.shape[-1]):
            raise ValueError(
                f"`{name}` has {values.size} values, but the last axis of the images, which must "
                f"be their channels, has {pixels.shape[-1]}."
            )
        return jnp.broadcast_to(values, pixels.shape)

    centre = per_channel("mean", options.fraction, mean)
    return (pixels - centre) / per_channel("std", options.positive, std)


def as_float(images: Images) -> Float[Array, "*batch height width channels"]:
    """Floats of at least single precision, in [0, 1] if the images were uint8."""
    if images.dtype == np.uint8:
        return jnp.asarray(images, jnp.float32) / 255
    return jnp.asarray(images, working_dtype(images))


def in_unit_range(pixels: Float[AnyArray, "*shape"]) -> Any:
    """Return the pixels. Values far outside [0, 1] raise or, if they are traced, become NaN."""
    outside = (pixels < -_SLACK) | (pixels > 1 + _SLACK)
    if options.is_traced(outside):
        return pixels * options.nan_unless(~outside, pixels.dtype)
    if outside.any():
        raise ValueError(
            f"Float images must be in [0, 1], but these span {pixels.min():g} to {pixels.max():g}."
        )
    return pixels
