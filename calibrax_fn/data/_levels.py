"""From samples of more than 8 bits to the 256 levels that a network sees."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Real
from PIL import Image

PixelRange: TypeAlias = Sequence[Any] | Real[np.ndarray, "2"]

# What 12 bits fill of 16.
_NARROW = 1 / 16
_REMEDY = "Pass its lowest and highest value as `pixel_range`, such as (0, 4095) for 12 bits."


class Samples(NamedTuple):
    """The values in a file, and what its tags say of them.

    Attributes:
        ranges: The ranges that the tags suggest. The first that holds all values is the one.
        opacity: From 0 to 1, if the photo has transparency.
        inverted: Whether the lowest value is white.
    """

    values: Real[np.ndarray, "height width colours"]
    ranges: list[tuple[float, float]]
    opacity: Float[np.ndarray, "height width 1"] | None = None
    inverted: bool = False


def check_pixel_range(pixel_range: PixelRange | None) -> tuple[float, float] | None:
    """The range as two numbers."""
    if pixel_range is None:
        return None
    if len(pixel_range) != 2 or not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise ValueError(
            f"`pixel_range` must be (lowest, highest), such as (0, 4095), but got {pixel_range}."
        )
    return float(pixel_range[0]), float(pixel_range[1])


def to_8_bits(samples: Samples, stated: PixelRange | None) -> tuple[Image.Image, str | None]:
    """The picture on white and, if its tags lose nearly all its levels, the end of a warning."""
    values = samples.values
    least, most = float(values.min()), float(values.max())
    if math.isnan(least):
        raise ValueError("some of its values are NaN.")
    holding = [(low, high) for low, high in samples.ranges if low <= least <= most <= high != low]
    if stated is None and not holding:
        low, high = samples.ranges[-1]
        raise ValueError(f"its values span {least:g} to {most:g}, not {low} to {high}. {_REMEDY}")
    low, high = holding[0] if stated is None else stated
    levels = np.clip((values.astype(np.float32) - low) * np.float32(255 / (high - low)), 0, 255)
    loss = None
    if stated is None and most - least <= _NARROW * (high - low) and _merges(values, levels, high):
        loss = (
            f"has values from {least:g} to {most:g} of a possible {low} to {high}, so nearly all "
            f"its levels are lost in 8 bits. {_REMEDY}"
        )
    if samples.inverted:
        levels = 255 - levels
    if samples.opacity is not None:
        levels = 255 + (levels - 255) * samples.opacity
    pixels = np.round(levels).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), loss


def _merges(values: np.ndarray, levels: np.ndarray, highest: float) -> bool:
    """Whether a narrow picture has detail between its levels, unlike one saved from 8 bits."""
    dark = highest == 65535 and values.max() <= _NARROW * highest and (values % 257).any()
    return bool(dark) or len(np.unique(values)) > 4 * len(np.unique(np.round(levels)))
