"""A folder of arrays that is replaced whole or not at all, and checked before it is read.

Orbax writes the arrays into a subfolder with a fresh name. A manifest names that subfolder and
holds the digest of each file in it, so renaming the manifest into place is the one step that
commits a save. docs/checkpoints.md describes the format.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from calibrax_fn.training.hosts import agreed, is_leader, wait_for_all

FORMAT_VERSION = 1
MANIFEST = "calibrax_fn.json"
_OURS = re.compile(r"arrays-[0-9a-f]{32}(\.orbax-checkpoint-tmp.*)?|calibrax_fn\.json(\.partial)?")


class CheckpointError(ValueError):
    """A checkpoint is damaged, is not one, or does not fit the state it should go into."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut short or changed."""


def write(path: Path, arrays: dict[str, Any], record: dict[str, Any]) -> None:
    """Store `arrays` and a JSON `record`. Whatever goes wrong, the old checkpoint stays whole.

    With several processes, all call this. Each writes its shards, and the first commits.
    """
    if path.exists() and not _is_ours(path):
        raise CheckpointError(f"{path} exists and is not a checkpoint, so it is left alone.")
    # A first save is built out of sight, so that `path` never exists half-written.
    folder = path if path.exists() else path.with_name(f".{path.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    name = f"arrays-{agreed(uuid.uuid4().bytes).hex()}"
    staged = folder / f"{MANIFEST}.partial"
    try:
        _orbax().PyTreeCheckpointer().save(folder / name, arrays)
        if is_leader():
            _stage_manifest(staged, name, record)
    except BaseException:
        if is_leader() and folder == path:
            _sweep(folder, lambda entry: entry.startswith(name) or entry == staged.name)
        elif is_leader():
            remove(folder)
        raise
    if is_leader():
        staged.replace(folder / MANIFEST)
        _sync(folder)
        _sweep(folder, lambda entry: entry not in (name, MANIFEST))
        if folder != path:
            folder.rename(path)
            _sync(path.parent)
    wait_for_all()


def _stage_manifest(staged: Path, name: str, record: dict[str, Any]) -> None:
    folder = staged.parent
    # Orbax notes the absolute path in this marker, and checkpoints get shared.
    for marker in (folder / name).glob("commit_success.txt"):
        marker.write_text("committed\n")
    entries = sorted((folder / name).rglob("*"))
    digests = {f.relative_to(folder).as_posix(): _file_digest(f) for f in entries if f.is_file()}
    content = record | {"format_version": FORMAT_VERSION, "arrays": name, "files": digests}
    staged.write_text(json.dumps(content | {"digest": _digest(content)}, indent=1))
    _sync(staged, *entries, folder / name)


def read_record(path: Path) -> dict[str, Any]:
    """The manifest, checked against its own digest."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    try:
        content = json.loads((path / MANIFEST).read_bytes())
        intact = content.pop("digest") == _digest(content)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpointError(
            f"{path} is not a whole checkpoint: it has no {MANIFEST}. For a folder that `fit` "
            "wrote, use `latest_checkpoint` or `best_checkpoint`."
        ) from None
    except (ValueError, KeyError, AttributeError, TypeError):
        content, intact = {}, False
    if not intact:
        raise DamagedCheckpointError(f"The checkpoint is damaged: {path / MANIFEST} has changed.")
    if content["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade calibrax-fn."
        )
    return content


def verify(path: Path) -> dict[str, Any]:
    """The manifest, once every file has been checked against it."""
    record = read_record(path)
    for name, digest in record["files"].items():
        if not (path / name).is_file() or _file_digest(path / name) != digest:
            raise DamagedCheckpointError(
                f"The checkpoint is damaged: {path / name} is missing or has changed."
            )
    return record


def read_arrays(path: Path, record: dict[str, Any], shardings: dict[str, Any]) -> dict[str, Any]:
    """Some arrays of a checkpoint that `verify` has passed: so sharded or, for `None`, as NumPy."""
    ocp = _orbax()
    if not shardings:
        return {}
    how = {
        name: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(np.ndarray)
        for name, sharding in shardings.items()
    }
    wanted = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), how, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(path / record["arrays"], args=wanted)


def remove(path: Path) -> None:
    """Delete a checkpoint, but no file that someone else has put in its folder."""
    (path / MANIFEST).unlink(missing_ok=True)
    _sweep(path, lambda _: True)
    if not any(path.iterdir()):
        path.rmdir()


def _is_ours(path: Path) -> bool:
    """Whether `path` is a checkpoint, what a killed save left of one, or an empty folder."""
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else [""]
    return MANIFEST in names or all(map(_OURS.fullmatch, names))


def _sweep(folder: Path, unwanted: Callable[[str], bool]) -> None:
    for entry in list(folder.iterdir()):
        if _OURS.fullmatch(entry.name) and unwanted(entry.name):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _orbax() -> Any:
    import orbax.checkpoint as ocp  # Slow to import, and many programs never save.

    return ocp


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _sync(*paths: Path) -> None:
    """Wait until files and folders are on the disk, so that a power cut cannot reorder a save."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
