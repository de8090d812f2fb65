"""Photos that are labelled by the folder that they lie in."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from calibrax_fn._contract import options
from calibrax_fn._contract.types import Size, typechecked
from calibrax_fn.data.decoding import photo_suffixes
from calibrax_fn.data.photos import Photos
from calibrax_fn.data.tables import FilePath

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "query", "gallery"}
_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "icon\r", "license", "licence", "readme"}
_NOT_PHOTOS = {".aae", ".csv", ".db", ".ini", ".json", ".md", ".tsv", ".txt", ".xml", ".xmp"}


@typechecked
def photo_folder(root: FilePath, *, depth: Size = 1) -> Photos:
    """The photos in `<root>/<class>/` or `<root>/<split>/<class>/`, sorted by path.

    Splits are recognised by names such as `train`, `val` and `test`. Photos in folders inside a
    class belong to that class, and their folders become the `groups`. Hidden files, system files
    and notes are passed over; a warning names any other file that is left out.

    Args:
        root: The folder.
        depth: How many levels of folders name a class: 2 for `<genus>/<species>/`.

    >>> Path("insects/ant").mkdir(parents=True)
    >>> Image.new("RGB", (40, 30)).save("insects/ant/1.JPG")
    >>> data.photo_folder("insects").labels.tolist()
    ['ant']
    """
    root, levels = Path(root).absolute(), options.size("depth", depth)
    files = list(_files(root, ()))
    folders = {
        file: file.parts[len(root.parts) : -1]
        for file in files
        if file.suffix.lower() in photo_suffixes()
    }
    tops = {parts[0].lower() for parts in folders.values() if parts}
    splits = {parts[0].lower() for parts in folders.values() if len(parts) > levels} & _SPLITS
    # Beside other classes, one folder named `train` may well hold photos of trains.
    first = int(len(splits) > 1 or (len(splits) == 1 and splits == tops))
    last = first + levels
    found = {file: parts for file, parts in folders.items() if len(parts) >= last}
    left_out = [str(file.relative_to(root)) for file in files if file not in found]
    others = f"Left out, as of no known photo format or in no class's folder: {listed(left_out)}."
    if not found:
        layout = "/".join(["<class>"] * levels)
        raise ValueError(f"{root} has no photos as {layout}/<photo>. {others if left_out else ''}")
    if left_out:
        warnings.warn(f"Not all of {root} is used. {others}", stacklevel=2)

    def names(start: int, stop: int | None) -> np.ndarray:
        return np.array(["/".join(parts[start:stop]) for parts in found.values()], object)

    return Photos(
        paths=np.array(list(map(str, found)), object),
        labels=names(first, last),
        splits=names(0, 1) if first else None,
        groups=names(first, None) if any(parts[last:] for parts in found.values()) else None,
    )


def listed(files: list[str]) -> str:
    """The first few files, and how many more there are."""
    return ", ".join(files[:5]) + (f" and {len(files) - 5} more" if files[5:] else "")


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """The files that could be photos. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
            continue
        if entry.is_dir():
            yield from _files(entry, (*above, real))
        elif entry.suffix.lower() not in _NOT_PHOTOS:
            yield entry
