"""A gallery as one `.npz` file with no pickle. docs/decisions.md describes the format."""

import io
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from calibrax_fn._contract.types import typechecked
from calibrax_fn.decisions.gallery import Calibration, Gallery

FORMAT = "calibrax_fn.gallery"
FORMAT_VERSION = 1
_PLAIN = ("embeddings", "labels", "threshold", "distance", "method", "k")


@typechecked
def save_gallery(path: str | os.PathLike, gallery: Gallery) -> None:
    """Write the gallery to exactly `path`, atomically: a failed save leaves an older file whole.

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
    } | {name: getattr(gallery, name) for name in _PLAIN}
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with staged.open("xb") as stream:
            np.savez(stream, **arrays)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@typechecked
def load_gallery(path: str | os.PathLike) -> Gallery:
    """Read what `save_gallery` wrote. A damaged file raises `ValueError`.

    >>> cfn.save_gallery("pets.npz", cfn.build_gallery(jnp.eye(2), ["cat", "dog"], threshold=0.5))
    >>> cfn.load_gallery("pets.npz").threshold
    0.5
    """
    with Path(path).open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                # Whole members, so that each one's checksum is checked before it is parsed.
                read = {
                    name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
                    for name in archive.namelist()
                }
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


def _gallery(read: dict[str, np.ndarray]) -> Gallery:
    calibration = Calibration(read["calibration_parameters"], read["calibration"].item())
    plain: dict[str, Any] = {
        name: jnp.asarray(read[name]) if read[name].ndim else read[name].item() for name in _PLAIN
    }
    return Gallery(
        **plain,
        class_names=tuple(read["class_names"].tolist()),
        calibration=None if calibration.method == "none" else calibration,
    )
