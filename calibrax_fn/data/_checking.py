"""Finding the photos that cannot be read, before they stop a run."""

from collections.abc import Iterable

from calibrax_fn._backend.threads import in_threads
from calibrax_fn._contract import options
from calibrax_fn._contract.progress import progress_bar
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn.data._columns import as_list
from calibrax_fn.data._decoding import SEE_ALL, decode, warn_once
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
    """The path of each photo that would stop a stream, with what is wrong with it.

    Every photo is decoded, since a file that was cut short has a sound header. A JPEG without a box
    is decoded at an eighth of its size.

    Args:
        photos: `Photos`, whose boxes are checked too, or paths.
        pixel_range: As for `open_photo`.
        num_workers: Threads that decode. By default, one for each core.
        progress: Shows a bar if it takes long.

    >>> Image.new("RGB", (40, 30)).save("ant.jpg")
    >>> data.find_bad_photos(["ant.jpg", "bee.jpg"])
    {'bee.jpg': 'The photo bee.jpg does not exist.'}
    """
    paths = photos.paths if isinstance(photos, Photos) else as_list(photos, "photos")
    boxes = photos.boxes if isinstance(photos, Photos) else None
    span, warn, bad = check_pixel_range(pixel_range), warn_once(), {}

    def fault(row: int) -> str | None:
        try:
            decode(paths[row], None if boxes is None else boxes[row], 1, span, warn)
        except (FileNotFoundError, ValueError) as error:
            return str(error).removesuffix(SEE_ALL)

    rows, workers = range(len(paths)), options.at_least(0)("num_workers", num_workers)
    chunks = (rows[start : start + _PHOTOS_AT_ONCE] for start in rows[::_PHOTOS_AT_ONCE])
    with progress_bar(len(paths), " photos", progress) as bar:
        for faults in in_threads(lambda chunk: {row: fault(row) for row in chunk}, chunks, workers):
            bad |= {str(paths[row]): found for row, found in faults.items() if found}
            bar.update(len(faults))
    return bad
