"""From a photo's file to upright RGB pixels."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Real
from PIL import Image, ImageOps

from calibrax_fn._contract import options
from calibrax_fn._contract.extras import needs_extra
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn.data._deep_files import MOST_PIXELS, deep_samples, deep_tiff
from calibrax_fn.data._levels import PixelRange, check_pixel_range, to_8_bits
from calibrax_fn.data._orientation import orientation_of, upright
from calibrax_fn.data._tables import FilePath

Box: TypeAlias = Sequence[Any] | Real[np.ndarray, "4"]
Transform: TypeAlias = Callable[[Image.Image], Any]
Warn: TypeAlias = Callable[[str], None]

SEE_ALL = " To list all bad photos at once, call `data.find_bad_photos`."

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_HEIF_SUFFIXES = {".heic", ".heics", ".heif", ".heifs", ".hif"}
_PILLOW_LIMIT = threading.RLock()


@functools.cache
def photo_suffixes() -> set[str]:
    """The suffixes of the formats that can be read."""
    known = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
    return known | _HEIF_SUFFIXES | {".mpo"}


@typechecked
def open_photo(
    path: FilePath, *, box: Box | None = None, pixel_range: PixelRange | None = None
) -> Image.Image:
    """A photo as an 8-bit RGB Pillow image, turned upright by its EXIF orientation.

    What is transparent becomes white. A photo of more than 500 megapixels is refused from its
    header, and any error names the file.

    Args:
        path: A JPEG, PNG, HEIC, AVIF, WebP, TIFF, BMP, GIF, JPEG 2000 or Netpbm file.
        box: `(left, top, right, bottom)` to crop to, in pixels of the upright photo. What lies
            outside the photo is cut off. NaNs, as in `Photos.boxes`, mean the whole photo.
        pixel_range: The lowest and highest value of a photo with more than 8 bits a sample, such
            as `(0, 4095)` for a 12-bit sensor. Values outside it are clipped. By default the file's
            tags tell, with a warning if nearly all levels are lost. 8-bit photos ignore it.

    >>> Image.new("L", (40, 30)).save("grey.png")
    >>> photo = data.open_photo("grey.png", box=(10, 0, 30, 30))
    >>> photo.mode, photo.size
    ('RGB', (20, 30))
    """
    return decode(path, box, None, check_pixel_range(pixel_range), warnings.warn)


@typechecked
def load_photo(
    path: FilePath,
    *,
    size: Size | None = None,
    transform: Transform | None = None,
    box: Box | None = None,
    pixel_range: PixelRange | None = None,
) -> Any:
    """One photo as an array, exactly as `photo_stream` gives it with these options.

    >>> Image.new("RGB", (40, 30), "red").save("red.png")
    >>> pixels = data.load_photo("red.png", size=8)
    >>> pixels.shape, pixels[0, 0].tolist()
    ((8, 8, 3), [255, 0, 0])
    """
    side = check_sizing(size, transform)
    photo = decode(path, box, side, check_pixel_range(pixel_range), warnings.warn)
    return as_array(photo, transform)


def as_array(photo: Image.Image, transform: Transform | None) -> Any:
    """What the transform makes of the photo, or else its pixels."""
    return np.array(photo) if transform is None else transform(photo)


def check_sizing(size: Size | None, transform: Transform | None) -> int | None:
    """The side of the square, unless there is a transform in its place."""
    if (size is None) == (transform is None):
        raise ValueError("Photos come in any shape: pass either `size` or `transform`, not both.")
    return options.size("size", size)


def warn_once() -> Warn:
    """A `warn` for many photos, of which the first speaks for all."""
    unused = threading.Lock()
    return lambda message: warnings.warn(message, stacklevel=2) if unused.acquire(False) else None


def decode(
    path: FilePath, box: Box | None, side: int | None, pixel_range: PixelRange | None, warn: Warn
) -> Image.Image:
    """The upright RGB photo, cut to its box, and then to a square if there is a `side`."""
    box = None if box is None or np.isnan(box).all() else np.asarray(box)
    try:
        with _in_8_bits(path, pixel_range, side if box is None else None) as (photo, loss):
            rgb = _as_rgb(photo if box is None else _cropped(photo, box))
    except ModuleNotFoundError:
        raise
    except FileNotFoundError as error:
        raise _naming(FileNotFoundError, path, "does not exist") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        fault = f"is over the limit of {MOST_PIXELS // 10**6} megapixels"
        raise _naming(ValueError, path, fault) from error
    except Exception as error:  # Each decoder has its own ways to fail.
        raise _naming(ValueError, path, f"cannot be read: {error}") from error
    if loss:
        warn(f"The photo {path} {loss}")
    return ImageOps.fit(rgb, (side, side), Image.Resampling.BICUBIC) if side else rgb


def _naming(kind: type[Exception], path: FilePath, fault: str) -> Exception:
    return kind(f"The photo {path} {fault.rstrip('.')}.{SEE_ALL}")


@contextlib.contextmanager
def _in_8_bits(
    path: FilePath, pixel_range: PixelRange | None, side: int | None
) -> Iterator[tuple[Image.Image, str | None]]:
    """The upright photo, perhaps shrunk to twice `side`, and what it lost, if that is much."""
    with open(path, "rb") as file:
        start = file.read(12)
    if start[4:8] == b"ftyp" and start[8:] not in (b"avif", b"avis"):
        _teach_pillow_heif()
    if start[:2] in (b"II", b"MM") and (tiff := deep_tiff(path)):
        samples, orientation = tiff
        photo, loss = to_8_bits(samples, pixel_range)
        with _our_limit() if _is_huge(photo) else contextlib.nullcontext():
            yield upright(photo, orientation), loss
        return
    with _opened(path) as opened:
        if side:
            # JPEG decodes much faster at a fraction of its size.
            opened.draft(None, (2 * side, 2 * side))
        samples = deep_samples(path, opened)
        photo, loss = (opened, None) if samples is None else to_8_bits(samples, pixel_range)
        # Netpbm has no orientation, and asking would have Pillow decode a deep one in Python.
        yield upright(photo, None if opened.format == "PPM" else orientation_of(opened)), loss


@functools.cache
def _teach_pillow_heif() -> None:
    with needs_extra("data"):
        import pi_heif
    pi_heif.register_heif_opener()


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[Image.Image]:
    """The photo, not yet decoded, under our limit on its size and not Pillow's lower one."""
    formats: list[str] = [*_FORMATS, "HEIF"] if "HEIF" in Image.OPEN else list(_FORMATS)
    with _our_limit():
        try:
            photo = Image.open(path, formats=formats)
        except UserWarning:
            # Where warnings are errors, Pillow's remark on a malformed EXIF tag stops it.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                photo = Image.open(path, formats=formats)
    with photo:
        if photo.width * photo.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        # Pillow checks again as it decodes and crops. Such photos take turns, which bounds memory.
        with _our_limit() if _is_huge(photo) else contextlib.nullcontext():
            yield photo


def _is_huge(photo: Image.Image) -> bool:
    """Whether it is over the limit that Pillow has while we do not hold it."""
    with _our_limit() as usual:
        return usual is not None and photo.width * photo.height > usual


@contextlib.contextmanager
def _our_limit() -> Iterator[int | None]:
    """Pillow's limit is a global, which the rest of the program may rely on: put it back."""
    with _PILLOW_LIMIT:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS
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
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")
