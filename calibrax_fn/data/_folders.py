"""Listing photos whose labels are the names of their folders."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from calibrax_fn._contract import options
from calibrax_fn._contract.paths import local_path
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn.data._decoding import photo_suffixes
from calibrax_fn.data._layouts import find_split_depth
from calibrax_fn.data._photos import Photos
from calibrax_fn.data._tables import FilePath

_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
_SYSTEM_FOLDERS |= {"system volume information"}
_SYSTEM_FILES = {"icon\r", "license", "licence", "readme"}
_NOT_PHOTOS = {".aae", ".csv", ".db", ".ini", ".json", ".md", ".tsv", ".txt", ".xml", ".xmp"}


@typechecked
def photo_folder(root: FilePath, *, depth: Size = 1, split_depth: Size | None = None) -> Photos:
    """List the photos in `<root>/<class>/` or `<root>/<split>/<class>/`, sorted by path.

    Photos in a class's subfolders belong to that class, and the subfolders become their `groups`.
    If the top-level folders could be either classes or splits, an error asks for `split_depth`.
    Hidden files, system files and text or metadata files are ignored. Any other file that is left
    out is named in a warning.

    Args:
        root: The dataset's folder.
        depth: How many levels of folders make up a class name: 2 for `<genus>/<species>/`.
        split_depth: How many levels of folders lie above the classes and name a split: 0 for
            `<class>/`, 1 for `<split>/<class>/`. By default it is inferred from the layout.

    >>> Path("insects/ant").mkdir(parents=True)
    >>> Image.new("RGB", (40, 30)).save("insects/ant/1.JPG")
    >>> data.photo_folder("insects").labels.tolist()
    ['ant']
    """
    root, levels = local_path(root).absolute(), options.size("depth", depth)
    files = list(_files(root, ()))
    folders = {
        file: file.parts[len(root.parts) : -1]
        for file in files
        if file.suffix.lower() in photo_suffixes()
    }
    first = options.at_least(0)("split_depth", split_depth)
    if first is None:
        first = find_split_depth(root, list(folders.values()), levels)
    last = first + levels
    found = {file: parts for file, parts in folders.items() if len(parts) >= last}
    left_out = [str(file.relative_to(root)) for file in files if file not in found]
    others = (
        f"Left out, as of no known photo format or in no class's folder: {first_few(left_out)}."
    )
    if not found:
        layout = "/".join(["<split>"] * first + ["<class>"] * levels)
        remedy = "If its top folders are the classes, pass `split_depth=0`. " if first else ""
        raise ValueError(
            f"{root} has no photos as {layout}/<photo>. {remedy}If a table has the labels, use "
            f"`photo_table`. {others if left_out else ''}"
        )
    if left_out:
        warnings.warn(f"Not all of {root} is used. {others}", stacklevel=2)

    def names(start: int, stop: int | None) -> np.ndarray:
        return np.array(["/".join(parts[start:stop]) for parts in found.values()], object)

    return Photos(
        paths=np.array(list(map(str, found)), object),
        labels=names(first, last),
        splits=names(0, first) if first else None,
        groups=names(first, None) if any(parts[last:] for parts in found.values()) else None,
    )


def first_few(files: list[str]) -> str:
    """The first few files, and how many more there are."""
    return ", ".join(files[:5]) + (f" and {len(files) - 5} more" if files[5:] else "")


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """The files that could be photos. Symbolic links are followed, unless they form a cycle."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        name = entry.name.lower()
        if name.startswith(".") or name in _SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            yield from _files(entry, (*above, real))
        elif name not in _SYSTEM_FILES and entry.suffix.lower() not in _NOT_PHOTOS:
            yield entry
