"""Converting samples of more than 8 bits to the 256 levels that a network takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Real
from PIL import Image

PixelRange: TypeAlias = Sequence[Any] | Real[np.ndarray, "2"]

# The fraction of the 16-bit range that 12-bit values fill.
_NARROW_FRACTION = 1 / 16
_REMEDY = "Pass its lowest and highest value as `pixel_range`, such as (0, 4095) for 12 bits."


class Samples(NamedTuple):
    """The pixel values in a file, and what its tags say about them.

    Attributes:
        ranges: The ranges that the tags suggest. The first that contains all the values is used.
        opacity: From 0 to 1, if the photo has transparency.
        inverted: Whether the lowest value is white.
    """

    values: Real[np.ndarray, "height width colours"]
    ranges: list[tuple[float, float]]
    opacity: Float[np.ndarray, "height width 1"] | None = None
    inverted: bool = False


def check_pixel_range(pixel_range: PixelRange | None) -> tuple[float, float] | None:
    """Validate the range, and return it as two floats."""
    if pixel_range is None:
        return None
    if len(pixel_range) != 2 or not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise ValueError(
            f"`pixel_range` must be (lowest, highest), such as (0, 4095), but got {pixel_range}."
        )
    return float(pixel_range[0]), float(pixel_range[1])


def to_8_bits(samples: Samples, stated: PixelRange | None) -> tuple[Image.Image, str | None]:
    """Convert to an 8-bit image on a white background.

    If the tagged range loses nearly all the detail, the second result is a warning, to be prefixed
    with the photo's name. Otherwise it is `None`.
    """
    values = samples.values
    darkest, brightest = float(values.min()), float(values.max())
    if math.isnan(darkest):
        raise ValueError("some of its values are NaN.")
    fitting = [
        (low, high) for low, high in samples.ranges if low <= darkest <= brightest <= high != low
    ]
    if stated is None and not fitting:
        low, high = samples.ranges[-1]
        raise ValueError(
            f"its values span {darkest:g} to {brightest:g}, not {low} to {high}. {_REMEDY}"
        )
    low, high = fitting[0] if stated is None else stated
    levels = np.clip((values.astype(np.float32) - low) * np.float32(255 / (high - low)), 0, 255)
    warning = None
    if (
        stated is None
        and brightest - darkest <= _NARROW_FRACTION * (high - low)
        and _loses_detail(values, levels, high)
    ):
        warning = (
            f"has values from {darkest:g} to {brightest:g} of a possible {low} to {high}, so "
            f"nearly all its levels are lost in 8 bits. {_REMEDY}"
        )
    if samples.inverted:
        levels = 255 - levels
    if samples.opacity is not None:
        levels = 255 + (levels - 255) * samples.opacity
    pixels = np.round(levels).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), warning


def _loses_detail(values: np.ndarray, levels: np.ndarray, highest: float) -> bool:
    """Whether a low-contrast photo has detail finer than 8 bits, unlike one saved from 8 bits."""
    dark = highest == 65535 and values.max() <= _NARROW_FRACTION * highest and (values % 257).any()
    return bool(dark) or len(np.unique(values)) > 4 * len(np.unique(np.round(levels)))
