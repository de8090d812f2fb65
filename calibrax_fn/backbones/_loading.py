"""Loading a backbone, with the loader that its architecture needs."""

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
    """Load a pretrained timm ResNet, DINOv2 or sentence-transformers BERT, with its preprocessing.

    Any other architecture, or a variant that this implementation would compute differently, raises
    `ValueError` before its weights are downloaded.

    Args:
        source: A model's name on the Hugging Face Hub, or a folder with that repository's files.
        image_size: For image models, the side of the square that `preprocess` returns.
        max_length: For text models, the number of tokens that `preprocess` truncates to.
        revision: A branch, tag or commit on the Hub.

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
    # timm uses the first key, and transformers the second.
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
