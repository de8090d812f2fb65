"""A folder of arrays that is replaced whole or not at all, and checked before it is read.

Orbax writes the arrays into a subfolder with a fresh name. A manifest names that subfolder and
holds the digest of each file in it, so renaming the manifest into place is the one step that
commits a save. That happens only once the arrays have been read back. docs/checkpoints.md
describes the format.
"""

import contextlib
import functools
import glob
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from calibrax_fn._training.checkpoint.folders import CheckpointError, check_writable, locked, sync
from calibrax_fn._training.sharding import hosts

FORMAT_VERSION = 1
MANIFEST = "calibrax_fn.json"
_OWN_FILE = re.compile(
    r"arrays-[0-9a-f]{32}(\.orbax-checkpoint-tmp.*)?|calibrax_fn\.json(\.partial)?"
)


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut short or changed."""


def write(path: Path, arrays: dict[str, Any], record: dict[str, Any]) -> None:
    """Store `arrays` and a JSON `record`. Whatever goes wrong, the old checkpoint stays whole.

    With several processes, all call this. Each writes its shards and reads them back, and
    process 0 commits.
    """
    check_path(path)
    with hosts.failing_together():
        if path.exists() and not _holds_only_checkpoint(path):
            raise CheckpointError(f"{path} exists and is not a checkpoint, so it is left alone.")
        path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f".{path.name}.lock"), path):
        # A first save is built under a hidden name, so that `path` never exists half-written.
        folder = path if path.exists() else path.with_name(f".{path.name}.partial")
        name = f"arrays-{hosts.broadcast_bytes(uuid.uuid4().bytes).hex()}"
        staged = folder / f"{MANIFEST}.partial"
        try:
            check_writable(folder)
            _write_arrays(folder / name, arrays)
            with hosts.failing_together():
                _check_reads_back(folder / name, arrays)
                if hosts.is_leader():
                    _stage_manifest(staged, name, record)
        except BaseException:
            if hosts.is_leader() and folder == path:
                _remove_own_files(
                    folder, lambda entry: entry.startswith(name) or entry == staged.name
                )
            elif hosts.is_leader() and folder.exists():
                remove(folder)
            raise
        with hosts.failing_together():
            if hosts.is_leader():
                _commit(staged, name, path)


def check_path(path: Path) -> None:
    """Refuse a path that Orbax would misread."""
    for part in ["**", "\\"] if os.name == "posix" else ["**"]:
        if part in str(path):
            raise CheckpointError(
                f"Checkpoints cannot be stored under a path that holds {part}, as {path} does: "
                "choose another folder."
            )


def _write_arrays(folder: Path, arrays: dict[str, Any]) -> None:
    # Orbax globs the path to merge its OCDBT database, and finds nothing under `[64, 32]`.
    checkpointer = _orbax().PyTreeCheckpointer(use_ocdbt=not glob.has_magic(str(folder)))
    logger = logging.getLogger("absl")
    logger.addFilter(_is_not_about_merging)
    try:
        checkpointer.save(folder, arrays)
    finally:
        logger.removeFilter(_is_not_about_merging)


def _is_not_about_merging(record: logging.LogRecord) -> bool:
    """Orbax warns that it has no database to merge even when it was told to write none."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _check_reads_back(folder: Path, arrays: dict[str, Any]) -> None:
    """Read the arrays back as a later run would, and compare their bytes."""

    def local_bytes(array: Any) -> list[np.ndarray]:
        shards = getattr(array, "addressable_shards", None)
        parts = [array] if shards is None else [shard.data for shard in shards]
        return [np.ascontiguousarray(part).view(np.uint8) for part in parts]

    failure = f"The checkpoint just written to {folder.parent} does not read back, and is dropped"
    try:
        read = read_arrays(folder, {k: getattr(v, "sharding", None) for k, v in arrays.items()})
    except Exception as error:
        raise CheckpointError(f"{failure}: {error}") from error
    for name, array in arrays.items():
        if not all(map(np.array_equal, local_bytes(read[name]), local_bytes(array))):
            raise CheckpointError(f"{failure}: array {name} has other values.")


def _stage_manifest(staged: Path, name: str, record: dict[str, Any]) -> None:
    folder = staged.parent
    # Orbax notes the absolute path in this marker, and checkpoints get shared.
    for marker in (folder / name).glob("commit_success.txt"):
        marker.write_text("committed\n")
    entries = sorted((folder / name).rglob("*"))
    digests = {f.relative_to(folder).as_posix(): _file_digest(f) for f in entries if f.is_file()}
    content = record | {"format_version": FORMAT_VERSION, "arrays": name, "files": digests}
    staged.write_text(json.dumps(content | {"digest": _digest(content)}, indent=1))
    sync(staged, *entries, folder / name)
    _read_manifest(staged)


def _commit(staged: Path, name: str, path: Path) -> None:
    folder = staged.parent
    staged.replace(folder / MANIFEST)
    sync(folder)
    _remove_own_files(folder, lambda entry: entry not in (name, MANIFEST))
    if folder != path:
        folder.rename(path)
        sync(path.parent)


def read_record(path: Path) -> dict[str, Any]:
    """The manifest, checked against its own digest."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if not (path / MANIFEST).exists():
        raise DamagedCheckpointError(
            f"{path} is not a whole checkpoint: it has no {MANIFEST}. For a folder that `fit` "
            "wrote, use `latest_checkpoint` or `best_checkpoint`."
        )
    content = _read_manifest(path / MANIFEST)
    if content["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade calibrax-fn."
        )
    return content


def _read_manifest(file: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError, KeyError, AttributeError, TypeError):
        content = json.loads(file.read_bytes())
        if content.pop("digest") == _digest(content):
            return content
    raise DamagedCheckpointError(f"The checkpoint is damaged: {file} has changed.")


def verify(path: Path) -> dict[str, Any]:
    """The manifest, once every file has been checked against it."""
    record = read_record(path)
    for name, digest in record["files"].items():
        if not (path / name).is_file() or _file_digest(path / name) != digest:
            raise DamagedCheckpointError(
                f"The checkpoint is damaged: {path / name} is missing or has changed."
            )
    return record


def read_arrays(folder: Path, shardings: dict[str, Any]) -> dict[str, Any]:
    """Read the named arrays, each with the given sharding or, for `None`, as NumPy."""
    ocp = _orbax()
    if not shardings:
        return {}
    how = {
        name: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(np.ndarray)
        for name, sharding in shardings.items()
    }
    wanted = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), how, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(folder, args=wanted)


@contextlib.contextmanager
def readable(folder: Path) -> Iterator[Path]:
    """A checkpoint's subfolder, or a repaired copy if its database was never merged.

    Releases 0.1 and 0.2 stored such folders under paths with brackets. One process's part of a
    database is a whole database itself.
    """
    parts = list(folder.glob("ocdbt.process_*"))
    if len(parts) != 1 or (folder / "manifest.ocdbt").exists():
        check_path(folder)
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for source in (folder, parts[0]):
            without_parts = shutil.ignore_patterns(parts[0].name)
            shutil.copytree(source, copy, ignore=without_parts, dirs_exist_ok=True)
        yield Path(copy)


def remove(path: Path) -> None:
    """Delete a checkpoint, but no file that someone else has put in its folder."""
    (path / MANIFEST).unlink(missing_ok=True)
    _remove_own_files(path, lambda _: True)
    if not any(path.iterdir()):
        path.rmdir()


def _holds_only_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint, what a killed save left of one, or an empty folder."""
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else [""]
    return MANIFEST in names or all(map(_OWN_FILE.fullmatch, names))


def _remove_own_files(folder: Path, unwanted: Callable[[str], bool]) -> None:
    for entry in list(folder.iterdir()):
        if _OWN_FILE.fullmatch(entry.name) and unwanted(entry.name):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


@functools.cache
def _orbax() -> Any:
    """Imported on first use: it is slow to import, and many programs never save."""
    with warnings.catch_warnings():
        # Orbax names this class as it is imported, and JAX 0.12 deprecates it.
        warnings.filterwarnings(
            "ignore", r"jax\.sharding\.SingleDeviceSharding", DeprecationWarning
        )
        import orbax.checkpoint as ocp

    return ocp


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
