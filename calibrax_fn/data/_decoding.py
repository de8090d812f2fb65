"""Decoding an image file to upright RGB pixels."""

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
from calibrax_fn.data._high_depth_files import MAX_PIXELS, high_depth_samples, high_depth_tiff
from calibrax_fn.data._levels import PixelRange, check_pixel_range, to_8_bits
from calibrax_fn.data._orientation import orientation_of, upright
from calibrax_fn.data._tables import FilePath

Box: TypeAlias = Sequence[Any] | Real[np.ndarray, "4"]
Transform: TypeAlias = Callable[[Image.Image], Any]
Warn: TypeAlias = Callable[[str], None]

FIND_BAD_PHOTOS_HINT = " To list all bad photos at once, call `data.find_bad_photos`."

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
    """Open a photo as an 8-bit RGB Pillow image, rotated upright by its EXIF orientation.

    Transparent pixels become white. A photo of more than 500 megapixels is refused before it is
    decoded. Every error names the file.

    Args:
        path: A JPEG, PNG, HEIC, AVIF, WebP, TIFF, BMP, GIF, JPEG 2000 or Netpbm file.
        box: `(left, top, right, bottom)` to crop to, in pixels of the upright photo. It is clipped
            to the photo. NaNs, as in `Photos.boxes`, mean the whole photo.
        pixel_range: The values of black and white in a photo with more than 8 bits per channel,
            such as `(0, 4095)` for a 12-bit sensor. Values outside the range are clipped. By
            default it is read from the file's tags, with a warning if that loses nearly all the
            contrast. 8-bit photos ignore it.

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
    """Load one photo as an array, exactly as `photo_stream` does with the same options.

    Pass either `size` or `transform`. `box` and `pixel_range` are as for `open_photo`.

    >>> Image.new("RGB", (40, 30), "red").save("red.png")
    >>> pixels = data.load_photo("red.png", size=8)
    >>> pixels.shape, pixels[0, 0].tolist()
    ((8, 8, 3), [255, 0, 0])
    """
    side = check_sizing(size, transform)
    photo = decode(path, box, side, check_pixel_range(pixel_range), warnings.warn)
    return as_array(photo, transform)


def as_array(photo: Image.Image, transform: Transform | None) -> Any:
    """The result of `transform`, or the photo's pixels if there is no transform."""
    return np.array(photo) if transform is None else transform(photo)


def check_sizing(size: Size | None, transform: Transform | None) -> int | None:
    """Require exactly one of `size` and `transform`, and return the validated `size`."""
    if (size is None) == (transform is None):
        raise ValueError("Photos come in any shape: pass either `size` or `transform`, not both.")
    return options.size("size", size)


def warn_once() -> Warn:
    """Make a thread-safe `warn` that issues only its first warning."""
    unused = threading.Lock()
    return lambda message: warnings.warn(message, stacklevel=2) if unused.acquire(False) else None


def decode(
    path: FilePath, box: Box | None, side: int | None, pixel_range: PixelRange | None, warn: Warn
) -> Image.Image:
    """The upright RGB photo, cropped to `box`, then resized and cropped to `side` if given."""
    box = None if box is None or np.isnan(box).all() else np.asarray(box)
    try:
        with _open_as_8_bits(path, pixel_range, side if box is None else None) as (photo, warning):
            rgb = _as_rgb(photo if box is None else _cropped(photo, box))
    except ModuleNotFoundError:
        raise
    except FileNotFoundError as error:
        raise _photo_error(FileNotFoundError, path, "does not exist") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        problem = f"is over the limit of {MAX_PIXELS // 10**6} megapixels"
        raise _photo_error(ValueError, path, problem) from error
    except Exception as error:  # Each decoder has its own ways to fail.
        raise _photo_error(ValueError, path, f"cannot be read: {error}") from error
    if warning:
        warn(f"The photo {path} {warning}")
    return ImageOps.fit(rgb, (side, side), Image.Resampling.BICUBIC) if side else rgb


def _photo_error(kind: type[Exception], path: FilePath, problem: str) -> Exception:
    return kind(f"The photo {path} {problem.rstrip('.')}.{FIND_BAD_PHOTOS_HINT}")


@contextlib.contextmanager
def _open_as_8_bits(
    path: FilePath, pixel_range: PixelRange | None, side: int | None
) -> Iterator[tuple[Image.Image, str | None]]:
    """Yield the upright photo, and a warning if the conversion to 8 bits lost most of its detail.

    If `side` is given, a JPEG may be decoded at a reduced size, of no less than twice `side`.
    """
    with open(path, "rb") as file:
        start = file.read(12)
    if start[4:8] == b"ftyp" and start[8:] not in (b"avif", b"avis"):
        _register_heif()
    if start[:2] in (b"II", b"MM") and (tiff := high_depth_tiff(path)):
        samples, orientation = tiff
        photo, warning = to_8_bits(samples, pixel_range)
        with _raised_pixel_limit() if _is_huge(photo) else contextlib.nullcontext():
            yield upright(photo, orientation), warning
        return
    with _opened(path) as opened:
        if side:
            # JPEG decodes much faster at a fraction of its size.
            opened.draft(None, (2 * side, 2 * side))
        samples = high_depth_samples(path, opened)
        photo, warning = (opened, None) if samples is None else to_8_bits(samples, pixel_range)
        # Netpbm has no orientation, and asking makes Pillow decode a 16-bit one slowly, in Python.
        yield upright(photo, None if opened.format == "PPM" else orientation_of(opened)), warning


@functools.cache
def _register_heif() -> None:
    with needs_extra("data"):
        import pi_heif
    pi_heif.register_heif_opener()


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[Image.Image]:
    """Open the photo without decoding it, under `MAX_PIXELS` instead of Pillow's lower limit."""
    formats: list[str] = [*_FORMATS, "HEIF"] if "HEIF" in Image.OPEN else list(_FORMATS)
    with _raised_pixel_limit():
        try:
            photo = Image.open(path, formats=formats)
        except UserWarning:
            # If warnings are errors, Pillow's warning about a malformed EXIF tag raises.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                photo = Image.open(path, formats=formats)
    with photo:
        if photo.width * photo.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # Pillow checks again as it decodes and crops. The lock also keeps huge photos from being
        # decoded in parallel, which bounds memory.
        with _raised_pixel_limit() if _is_huge(photo) else contextlib.nullcontext():
            yield photo


def _is_huge(photo: Image.Image) -> bool:
    """Whether the photo exceeds Pillow's own limit, as it is outside `_raised_pixel_limit`."""
    with _raised_pixel_limit() as previous:
        return previous is not None and photo.width * photo.height > previous


@contextlib.contextmanager
def _raised_pixel_limit() -> Iterator[int | None]:
    """Raise Pillow's global limit temporarily, since the rest of the program may rely on it."""
    with _PILLOW_LIMIT:
        previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield previous
        finally:
            Image.MAX_IMAGE_PIXELS = previous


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
