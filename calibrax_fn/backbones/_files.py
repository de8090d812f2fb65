"""Reading a model's files from the Hugging Face Hub or a folder, and checking its settings."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from huggingface_hub.errors import RepositoryNotFoundError
from jaxtyping import PyTree

TakeTensor: TypeAlias = Callable[[str], np.ndarray]

_WEIGHTS = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class ModelFiles(NamedTuple):
    """The folder with a model's JSON files. Hub weights are fetched after those are checked."""

    name: str
    folder: Path
    on_hub: bool


def locate(source: str | os.PathLike[str], revision: str | None) -> ModelFiles:
    """The folder `source` if there is one, or else the Hub's model of that name."""
    name, folder = os.fspath(source), Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"`revision` is for models on the Hub, but {name} is a folder.")
        return ModelFiles(name, folder, on_hub=False)
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(
            f"{name} is neither a folder nor a name on the Hub, such as timm/resnet18.a1_in1k."
        )
    try:
        return ModelFiles(name, _download(name, revision, "*.json"), on_hub=True)
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model on the Hub that you have access to."
        ) from error


def _download(name: str, revision: str | None, pattern: str) -> Path:
    return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=pattern))


def _path(files: ModelFiles, file: str) -> Path:
    if not (files.folder / file).is_file():
        raise FileNotFoundError(f"{files.name} has no {file}, which a backbone of its kind needs.")
    return files.folder / file


def read_json(files: ModelFiles, file: str, *, optional: bool = False) -> Any:
    """The content of a JSON file. An optional one that is absent reads as `{}`."""
    if optional and not (files.folder / file).exists():
        return {}
    try:
        return json.loads(_path(files, file).read_bytes())
    except ValueError as error:
        raise ValueError(f"The {file} of {files.name} is damaged: {error}") from error


def require(files: ModelFiles, config: Mapping[str, Any], **supported: list[Any]) -> None:
    """Raise if a setting has none of its supported values. An absent setting is accepted."""
    for setting, values in supported.items():
        if setting in config and config[setting] not in values:
            raise ValueError(
                f"{files.name} is not supported: its `{setting}` is {config[setting]!r}, and "
                f"must be {' or '.join(map(repr, values))}."
            )


def read_weights(
    files: ModelFiles, arrange: Callable[[TakeTensor], PyTree], *, unused: str
) -> PyTree:
    """Read the weights as float32, into the pytree that `arrange` builds by taking them by name.

    Every tensor that is not taken must match the pattern `unused`. Otherwise it could belong to a
    layer that this implementation would silently skip.
    """
    if files.on_hub:
        # A snapshot's folder is named for its commit, so the weights fit the JSON files.
        _download(files.name, files.folder.name, _WEIGHTS)
    try:
        tensors = safetensors.numpy.load_file(_path(files, _WEIGHTS))
    except safetensors.SafetensorError as error:
        raise ValueError(f"The {_WEIGHTS} of {files.name} is damaged: {error}") from error

    def take(name: str) -> np.ndarray:
        if name not in tensors:
            raise ValueError(f"{files.name} is not supported: it has no tensor `{name}`.")
        return tensors.pop(name).astype(np.float32, copy=False)

    weights = arrange(take)
    if extra := sorted(name for name in tensors if not re.search(unused, name)):
        raise ValueError(f"{files.name} is not supported: it has an extra tensor, `{extra[0]}`.")
    return jax.device_put(weights)
