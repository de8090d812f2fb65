"""Finding the photos that cannot be read, before they stop a run."""

from collections.abc import Iterable

from calibrax_fn._backend.threads import in_threads
from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn.data._columns import as_list
from calibrax_fn.data._decoding import FIND_BAD_PHOTOS_HINT, decode, warn_once
from calibrax_fn.data._levels import PixelRange, check_pixel_range
from calibrax_fn.data._photos import Photos

_PHOTOS_AT_ONCE = 16


@typechecked
def find_bad_photos(
    photos: Photos | Iterable,
    *,
    pixel_range: PixelRange | None = None,
    num_workers: Size | None = None,
    progress: bool = True,
) -> dict[str, str]:
    """Find the photos that would raise an error in `photo_stream`.

    Every photo is decoded, because a truncated file still has a valid header. For speed, a JPEG
    without a box is decoded at an eighth of its size.

    Args:
        photos: `Photos`, whose boxes are checked too, or a list of paths.
        pixel_range: As for `open_photo`.
        num_workers: The number of decoding threads. By default, one for each core.
        progress: Whether to show a progress bar during a long check.

    Returns:
        A dict from the path of each bad photo to its error message.

    >>> Image.new("RGB", (40, 30)).save("ant.jpg")
    >>> data.find_bad_photos(["ant.jpg", "bee.jpg"])
    {'bee.jpg': 'The photo bee.jpg does not exist.'}
    """
    paths = photos.paths if isinstance(photos, Photos) else as_list(photos, "photos")
    boxes = photos.boxes if isinstance(photos, Photos) else None
    checked_range, warn, bad = check_pixel_range(pixel_range), warn_once(), {}

    def error_of(row: int) -> str | None:
        try:
            decode(paths[row], None if boxes is None else boxes[row], 1, checked_range, warn)
        except (FileNotFoundError, ValueError) as error:
            return str(error).removesuffix(FIND_BAD_PHOTOS_HINT)

    rows, workers = range(len(paths)), options.at_least(0)("num_workers", num_workers)
    chunks = (rows[start : start + _PHOTOS_AT_ONCE] for start in rows[::_PHOTOS_AT_ONCE])
    with progress_bar(len(paths), " photos", progress) as bar:
        for errors in in_threads(
            lambda chunk: {row: error_of(row) for row in chunk}, chunks, workers
        ):
            bad |= {str(paths[row]): found for row, found in errors.items() if found}
            bar.update(len(errors))
    return bad
