"""A gallery as one `.npz` file with no pickle. docs/decisions.md describes the format."""

import contextlib
import errno
import io
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from calibrax_fn._contract.paths import local_path
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._decisions.gallery import Calibration, Gallery

FORMAT = "calibrax_fn.gallery"
FORMAT_VERSION = 1
_STORED_AS_IS = ("embeddings", "labels", "threshold", "distance", "method", "k")
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM)


@typechecked
def save_gallery(path: str | os.PathLike, gallery: Gallery) -> None:
    """Write the gallery to `path` atomically, so that a failed save leaves an older file intact.

    No suffix is added to `path`. The new file is read back and verified before it is moved into
    place. An existing file is replaced only if it is a gallery or is empty.

    >>> cfn.save_gallery("pets.npz", cfn.build_gallery(jnp.eye(2), ["cat", "dog"]))
    >>> np.load("pets.npz")["class_names"].tolist()
    ['cat', 'dog']
    """
    names: list[Any] = list(gallery.class_names)
    dtype = str if isinstance(names[0], str) else np.uint64 if max(names) >= 2**63 else np.int64
    if np.array(names, object).astype(dtype).tolist() != names:
        raise ValueError("A class name ends in a NUL character, which NumPy cannot store.")
    calibration = gallery.calibration or Calibration(np.zeros((2, 0)), "none")
    arrays = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "class_names": np.array(names, dtype),
        "calibration": calibration.method,
        "calibration_parameters": calibration.parameters,
    } | {name: getattr(gallery, name) for name in _STORED_AS_IS}
    if gallery.enrolled_since:
        arrays["enrolled_since"] = gallery.enrolled_since
    path = local_path(path).resolve()
    if path.exists() and not _is_replaceable(path):
        raise FileExistsError(
            f"{path} exists, and is not a gallery file. Choose another name, or delete it first."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with staged.open("xb") as stream:
            np.savez(stream, **arrays)
            stream.flush()
            with _ignore_unsupported():
                os.fsync(stream.fileno())
        if not _reads_back(staged, arrays):
            raise OSError(
                f"The gallery did not read back as it was written, so {path} is unchanged. Check "
                "the disk, or save elsewhere."
            )
        if path.exists():
            with _ignore_unsupported():
                shutil.copymode(path, staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@typechecked
def load_gallery(path: str | os.PathLike) -> Gallery:
    """Read a gallery that `save_gallery` wrote. A damaged file raises `ValueError`.

    >>> cfn.save_gallery("pets.npz", cfn.build_gallery(jnp.eye(2), ["cat", "dog"], threshold=0.5))
    >>> cfn.load_gallery("pets.npz").threshold
    0.5
    """
    with local_path(path).open("rb") as stream:
        try:
            read = _members(stream)
            version = int(read["format_version"]) if read["format"] == FORMAT else None
            if version == FORMAT_VERSION:
                return _gallery(read)
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a gallery file: {error!r}.") from error
    if version is None:
        raise ValueError(f"{path} is not a gallery file.")
    raise ValueError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
        "upgrade calibrax-fn."
    )


def _members(file: Path | BinaryIO) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        # Members are read whole, so that each one's checksum is checked before it is parsed.
        return {
            name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
        }


def _reads_back(path: Path, arrays: dict[str, Any]) -> bool:
    try:
        read = _members(path)
        return all(read[k].tobytes() == np.asarray(v).tobytes() for k, v in arrays.items())
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
        return False


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return np.load(io.BytesIO(archive.read("format.npy"))).tolist() == FORMAT
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
        return path.stat().st_size == 0


@contextlib.contextmanager
def _ignore_unsupported() -> Iterator[None]:
    """Ignore operations that some mounted file systems lack. A failed write still raises."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _gallery(read: dict[str, np.ndarray]) -> Gallery:
    calibration = Calibration(read["calibration_parameters"], read["calibration"].item())
    fields: dict[str, Any] = {
        name: jnp.asarray(read[name]) if read[name].ndim else read[name].item()
        for name in _STORED_AS_IS
    }
    return Gallery(
        **fields,
        class_names=tuple(read["class_names"].tolist()),
        calibration=None if calibration.method == "none" else calibration,
        enrolled_since=int(read.get("enrolled_since", 0)),
    )
