"""From a photo's file to upright RGB pixels."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pillow_heif
from jaxtyping import Real
from PIL import Image, ImageOps

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Size, typechecked
from calibrax_fn.data.tables import FilePath

Box: TypeAlias = Sequence[Any] | Real[np.ndarray, "4"]
Transform: TypeAlias = Callable[[Image.Image], Any]

# Phones reach 200 megapixels, and cameras that shift their sensor just over 400.
_MOST_PIXELS = 500_000_000
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_PILLOW_LIMIT = threading.RLock()


@functools.cache
def photo_suffixes() -> dict[str, str]:
    """The format that each suffix of a photo stands for, once Pillow has been taught HEIC."""
    pillow_heif.register_heif_opener()
    known = Image.registered_extensions() | {".mpo": "JPEG"}
    return {suffix: name for suffix, name in known.items() if name in _FORMATS}


@typechecked
def open_photo(path: FilePath, *, box: Box | None = None) -> Image.Image:
    """A photo as an 8-bit RGB Pillow image, turned upright by its EXIF orientation.

    What is transparent becomes white. A photo of more than 500 megapixels is refused from its
    header, and any error names the file.

    Args:
        path: A JPEG, PNG, HEIC, AVIF, WebP, TIFF, BMP, GIF, JPEG 2000 or Netpbm file.
        box: `(left, top, right, bottom)` to crop to, in pixels of the upright photo. What lies
            outside the photo is cut off. NaNs, as in `Photos.boxes`, mean the whole photo.

    >>> Image.new("L", (40, 30)).save("grey.png")
    >>> photo = data.open_photo("grey.png", box=(10, 0, 30, 30))
    >>> photo.mode, photo.size
    ('RGB', (20, 30))
    """
    return _decode(path, box, None)


@typechecked
def load_photo(
    path: FilePath,
    *,
    size: Size | None = None,
    transform: Transform | None = None,
    box: Box | None = None,
) -> Any:
    """One photo as an array, exactly as `photo_stream` gives it with these options.

    >>> Image.new("RGB", (40, 30), "red").save("red.png")
    >>> pixels = data.load_photo("red.png", size=8)
    >>> pixels.shape, pixels[0, 0].tolist()
    ((8, 8, 3), [255, 0, 0])
    """
    side = check_sizing(size, transform)
    photo = _decode(path, box, side)
    return np.array(photo) if transform is None else transform(photo)


def check_sizing(size: Size | None, transform: Transform | None) -> int | None:
    """The side of the square, unless there is a transform in its place."""
    if (size is None) == (transform is None):
        raise ValueError("Photos come in any shape: pass either `size` or `transform`, not both.")
    return options.size("size", size)


def _decode(path: FilePath, box: Box | None, side: int | None) -> Image.Image:
    box = None if box is None or np.isnan(box).all() else box
    try:
        with _opened(path) as photo:
            if side and box is None:
                # JPEG decodes much faster at a fraction of its size.
                photo.draft(None, (2 * side, 2 * side))
            ImageOps.exif_transpose(photo, in_place=True)
            rgb = _as_rgb(photo if box is None else _cropped(photo, box))
            return ImageOps.fit(rgb, (side, side), Image.Resampling.BICUBIC) if side else rgb
    except FileNotFoundError as error:
        raise FileNotFoundError(f"The photo {path} does not exist.") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limit = _MOST_PIXELS // 10**6
        raise ValueError(f"The photo {path} is over the limit of {limit} megapixels.") from error
    except Exception as error:  # Each decoder has its own ways to fail.
        raise ValueError(f"The photo {path} cannot be read: {error}") from error


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[Image.Image]:
    """The photo, not yet decoded, under our limit on its size and not Pillow's lower one."""
    with _our_limit() as usual:
        photo = Image.open(path, formats=sorted(set(photo_suffixes().values())))
    with photo:
        pixels = photo.width * photo.height
        if pixels > _MOST_PIXELS:
            raise Image.DecompressionBombError
        # Pillow checks again as it decodes and crops. Such photos take turns, which bounds memory.
        with _our_limit() if usual and pixels > usual else contextlib.nullcontext():
            yield photo


@contextlib.contextmanager
def _our_limit() -> Iterator[int | None]:
    """Pillow's limit is a global, which the rest of the program may rely on: put it back."""
    with _PILLOW_LIMIT:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, _MOST_PIXELS
        try:
            yield usual
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _cropped(photo: Image.Image, box: Box) -> Image.Image:
    left, top, right, bottom = np.clip(np.round(box), 0, photo.size * 2).astype(int).tolist()
    if left >= right or top >= bottom:
        raise ValueError(
            f"the box {np.asarray(box).tolist()} (left, top, right, bottom) holds none of its "
            f"{photo.width} × {photo.height} pixels."
        )
    return photo.crop((left, top, right, bottom))


def _as_rgb(photo: Image.Image) -> Image.Image:
    # Pillow's own conversion clips deep greys at 255, where they must be scaled.
    if photo.mode.startswith(("I", "F")):
        grey, white = np.asarray(photo, np.float32), 1 if photo.mode == "F" else 65535
        if not 0 <= grey.min() <= grey.max() <= white:
            raise ValueError(f"its values span {grey.min():g} to {grey.max():g}, not 0 to {white}.")
        photo = Image.fromarray(np.round(grey * (255 / white)).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")
