"""Telling which architecture a model has."""

import os

from calibrax_fn._contract import options
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Size
from calibrax_fn.backbones._bert import load_bert
from calibrax_fn.backbones._dinov2 import load_dinov2
from calibrax_fn.backbones._files import locate, read_json, require
from calibrax_fn.backbones._model import Backbone
from calibrax_fn.backbones._resnet import DEPTHS, load_resnet

_LOADERS = {**dict.fromkeys(DEPTHS, load_resnet), "dinov2": load_dinov2, "bert": load_bert}


@typechecked
def load(
    source: str | os.PathLike[str],
    *,
    image_size: Size | None = None,
    max_length: Size | None = None,
    revision: str | None = None,
) -> Backbone:
    """A timm ResNet, a DINOv2 or a sentence-transformers BERT, with its own preprocessing.

    Any other architecture, or a variant that would compute something else, raises `ValueError`
    before its weights are downloaded.

    Args:
        source: A name on the Hugging Face Hub, or a folder with that repository's files.
        image_size: For photos: the side of the square that `preprocess` returns.
        max_length: For texts: `preprocess` cuts them to this many tokens.
        revision: The Hub's branch, tag or commit.

    >>> backbone = backbones.load("sentence-transformers/all-MiniLM-L6-v2")
    >>> backbone.dim, backbone.preprocess(["Hello", "Hello again"]).tolist()
    (384, [[101, 7592, 102, 0], [101, 7592, 2153, 102]])
    """
    sizes = {
        "image_size": options.size("image_size", image_size),
        "max_length": options.at_least(3)("max_length", max_length),
    }
    files = locate(source, revision)
    config = read_json(files, "config.json")
    # timm names it in one way, and transformers in the other.
    architecture = config.get("architecture", config.get("model_type"))
    require(files, {"architecture": architecture}, architecture=list(_LOADERS))
    size = sizes.pop("max_length" if architecture == "bert" else "image_size")
    for name, value in sizes.items():
        if value is not None:
            raise ValueError(f"`{name}` does not apply to {files.name}, a {architecture} model.")
    try:
        return _LOADERS[architecture](files, config, size)
    except KeyError as error:
        raise ValueError(f"The JSON files of {files.name} lack the setting {error}.") from error
