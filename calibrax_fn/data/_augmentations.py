"""Random changes to batches of images, for the trainer's `augment=`.

Each takes `(batch, height, width, channels)`, as uint8 or as floats in [0, 1], and a key. It
draws anew for each image, and keeps the shape and the dtype, so that the model sees one scale in
training and in `embed`.
"""

import math
from collections.abc import Callable

import dm_pix
import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, UInt8

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import AnyArray, Key, Scalar
from calibrax_fn._training.step import Augment
from calibrax_fn.data._pixels import as_float, in_unit_range

_MOST_CHANNELS = 4


@typechecked
def random_flip(probability: Scalar = 0.5) -> Augment:
    """Mirror left and right. Leave it out where the sides differ, as in writing or coat patterns.

    >>> image = jnp.array([0.0, 1.0]).reshape(1, 1, 2, 1)
    >>> data.random_flip(1.0)(image, jax.random.key(0)).ravel().tolist()
    [1.0, 0.0]
    """
    chance = options.fraction("probability", probability)
    return _each(lambda image, key: dm_pix.random_flip_left_right(key, image, probability=chance))


@typechecked
def random_resized_crop(*, min_area: Scalar = 0.5, max_stretch: Scalar = 4 / 3) -> Augment:
    """Enlarge a random part of each image to the size of the whole.

    Args:
        min_area: The part's share of the area is uniform between this and 1.
        max_stretch: Its aspect ratio is log-uniform within this factor of the image's, as far as
            the part then fits.

    >>> data.random_resized_crop()(np.zeros((2, 8, 6, 3), np.uint8), jax.random.key(0)).shape
    (2, 8, 6, 3)
    """
    least = options.share("min_area", min_area)
    widest = math.log(options.factor("max_stretch", max_stretch))

    def crop(image: Array, key: Array) -> Array:
        draws = _draws(key, 4, image)
        log_area = jnp.log(least + (1 - least) * (draws[0] + 1) / 2)
        stretch = draws[1] * jnp.minimum(widest, -log_area)
        sides = jnp.exp(jnp.stack([log_area - stretch, log_area + stretch]) / 2)
        return _warp(image, jnp.diag(sides), draws[2:] * (1 - sides) / 2)

    return _each(crop)


@typechecked
def affine_jitter(
    *, rotation: Scalar = 0.2, scale: Scalar = 0.1, shear: Scalar = 0.1, shift: Scalar = 0.08
) -> Augment:
    """Turn, scale, shear and shift each image a little. Its edge fills what comes into view.

    Each amount is uniform between minus and plus its option.

    Args:
        rotation: In radians.
        scale: The logarithm of the zoom, drawn for each axis.
        shear: The sideways movement of a row, per unit of its height.
        shift: As a share of the image's side, drawn for each axis.

    >>> data.affine_jitter()(np.zeros((2, 28, 28, 1), np.uint8), jax.random.key(0)).dtype
    dtype('uint8')
    """
    turn = options.number("in radians, from 0 to π", lambda x: (x >= 0) & (x <= math.pi))
    most_angle, most_zoom = turn("rotation", rotation), options.fraction("scale", scale)
    most_slant, most_shift = options.fraction("shear", shear), options.fraction("shift", shift)

    def jitter(image: Array, key: Array) -> Array:
        draws = _draws(key, 6, image)
        angle, slant = most_angle * draws[0], most_slant * draws[1]
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        matrix = jnp.array([[cos - sin * slant, -sin], [sin + cos * slant, cos]])
        return _warp(image, matrix * jnp.exp(most_zoom * draws[None, 2:4]), most_shift * draws[4:])

    return _each(jitter)


@typechecked
def colour_jitter(
    *,
    brightness: Scalar = 0.2,
    contrast: Scalar = 0.2,
    saturation: Scalar = 0.2,
    hue: Scalar = 0.0,
) -> Augment:
    """Vary the light and the colours of RGB or grey images.

    Args:
        brightness: Pixels are multiplied by a factor within this much of 1.
        contrast: So are their differences from each channel's mean.
        saturation: So is their saturation.
        hue: The largest turn of the colour wheel, in radians. Colour often tells classes apart, so
            by default there is none.

    >>> grey = jnp.full((100, 1, 1, 3), 0.5)
    >>> varied = data.colour_jitter()(grey, jax.random.key(0))
    >>> round(float(varied.min()), 1), round(float(varied.max()), 1)
    (0.4, 0.6)
    """
    named = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
    light, spread, vivid = (options.fraction(name, value) for name, value in named.items())
    turns = options.angle("hue", hue) / math.tau

    def jitter(image: Array, key: Array) -> Array:
        if image.shape[-1] not in (1, 3):
            raise ValueError(f"Colour jitter needs 1 or 3 channels, but got {image.shape[-1]}.")
        draws = _draws(key, 4, image)
        lit = dm_pix.adjust_contrast(image * (1 + light * draws[0]), 1 + spread * draws[1])
        varied = jnp.clip(lit, 0, 1)
        if image.shape[-1] == 3 and vivid:
            varied = _saturate(varied, 1 + vivid * draws[2])
        if image.shape[-1] == 3 and turns:
            varied = _turn_hue(varied, turns * draws[3])
        return jnp.clip(varied, 0, 1)

    # Clipping would hide pixels that are on another scale.
    return _each(jitter, in_unit_range)


@typechecked
def compose(*augments: Augment) -> Augment:
    """Apply augmentations in order, each with its own key. Any `augment(batch, key)` fits.

    >>> augment = data.compose(data.random_flip(1.0), lambda batch, key: 1 - batch)
    >>> augment(jnp.array([0.25, 1.0]).reshape(1, 1, 2, 1), jax.random.key(0)).ravel().tolist()
    [0.0, 0.75]
    """

    def augment(batch: AnyArray, key: Key) -> AnyArray:
        for step, own in zip(augments, jax.random.split(key, len(augments)), strict=True):
            batch = step(batch, own)
        return batch

    return augment


def _each(
    change: Callable[[Array, Array], object], check: Callable[[Array], Array] = lambda x: x
) -> Augment:
    """An augmentation of batches, from a change to one float image."""
    change_all = jax.jit(
        lambda batch, key: jax.vmap(change)(batch, jax.random.split(key, len(batch)))
    )

    @typechecked
    def augment(batch: UInt8[AnyArray, "..."] | Float[AnyArray, "..."], key: Key) -> Array:
        if batch.ndim != 4 or batch.shape[-1] > _MOST_CHANNELS:
            raise ValueError(
                f"Images must be (batch, height, width, channels), with at most {_MOST_CHANNELS} "
                f"channels, but have shape {batch.shape}."
            )
        changed = change_all(check(as_float(batch)), key)
        scaled = jnp.round(255 * changed) if batch.dtype == jnp.uint8 else changed
        return scaled.astype(jnp.result_type(batch))

    return augment


def _draws(key: Array, count: int, image: Array) -> Float[Array, "count"]:
    return jax.random.uniform(key, (count,), image.dtype, -1, 1)


def _saturate(image: Array, factor: Array) -> Array:
    """Multiply HSV's saturation, up to 1: the channels move away from the brightest of them."""
    value = image.max(-1, keepdims=True)
    chroma = value - image.min(-1, keepdims=True)
    return value - (value - image) * jnp.minimum(factor, value / jnp.where(chroma > 0, chroma, 1))


def _turn_hue(image: Array, turns: Array) -> Array:
    """Add to HSV's hue.

    PIX finds the brightest channel as the one that equals the maximum. XLA may compute a pixel
    twice, rounded differently, and then none does. Comparing the channels is safe, because the
    branches agree where two of them tie.
    """
    red, green, blue = jnp.unstack(image, axis=-1)
    value = image.max(-1)
    chroma = value - image.min(-1)
    divisor = jnp.where(chroma > 0, chroma, 1)
    sixths = 6 * turns + jnp.select(
        [red >= jnp.maximum(green, blue), green >= blue],
        [(green - blue) / divisor, 2 + (blue - red) / divisor],
        4 + (red - green) / divisor,
    )
    # A channel is at its lowest within a sixth of the opposite hue, and highest beyond two.
    from_opposite = (jnp.abs((sixths - own) % 6 - 3) for own in (0, 2, 4))
    return jnp.stack([value - chroma * jnp.clip(2 - x, 0, 1) for x in from_opposite], -1)


def _warp(image: Array, matrix: Float[Array, "2 2"], shift: Float[Array, "2"]) -> Array:
    """Read each pixel from `matrix @ place + shift · size`, with places taken from the centre.

    `dm_pix.affine_transform` interpolates across the channels too, and so reads twice the pixels.
    """
    height, width, _ = image.shape
    rows = jnp.arange(height, dtype=image.dtype)[:, None] - (height - 1) / 2
    columns = jnp.arange(width, dtype=image.dtype)[None, :] - (width - 1) / 2
    places = [
        matrix[axis, 0] * rows + matrix[axis, 1] * columns + shift[axis] * size + (size - 1) / 2
        for axis, size in enumerate((height, width))
    ]
    planes = jax.vmap(lambda plane: map_coordinates(plane, places, 1, "nearest"), 2, 2)(image)
    # Rounding can carry a blend of ones just past 1.
    return jnp.where(jnp.abs(planes - 1) < 1e-6, 1, planes)
