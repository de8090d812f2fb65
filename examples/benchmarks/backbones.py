"""Time the backbones beside timm and transformers, from pixels or texts to embeddings.

python examples/benchmarks/backbones.py [CLINC150_DIR]    # the folder gives it real queries

PyTorch runs in inference mode and channels last, with BatchNorm fused into the convolutions and
texts sorted by length. It gets the best of several batch sizes, and `features` its default.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import timm
import torch
import transformers
from timing import best_times, header, keep_freed_memory, machine, row
from torch.fx.experimental.optimization import fuse

import calibrax_fn as cfn
from calibrax_fn import backbones

PHOTO_MODELS = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def torch_photos(name):
    if name.startswith("timm/"):
        model = fuse(timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval())
    else:
        model = transformers.AutoModel.from_pretrained(name).eval()
    model = model.to(memory_format=torch.channels_last)
    mean, std = torch.tensor([timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD])

    def embed(pixels, batch_size):
        x = ((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
        outputs = map(model, x.split(batch_size))
        return torch.cat([getattr(out, "pooler_output", out) for out in outputs]).numpy()

    return embed


def torch_texts(name):
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def embed(texts, batch_size):
        ids = tokenizer(texts, truncation=True, max_length=256).input_ids
        order, sums = torch.tensor(list(map(len, ids))).argsort(), []
        for rows in order.split(batch_size):
            batch = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[i]) for i in rows], True)
            sums.append((model(batch, batch > 0).last_hidden_state * (batch > 0)[..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums))[order.argsort()].numpy()

    return embed


def compare(name, backbone, theirs, inputs, their_sizes):
    source = inputs if backbone.takes == "texts" else cfn.stream(inputs)
    ours = partial(backbones.features, backbone, source, progress=False)
    jax.clear_caches()
    start = time.perf_counter()
    emb = ours()
    first = time.perf_counter() - start
    difference = abs(emb - theirs(inputs, their_sizes[0])).max()
    calls = {size: partial(theirs, inputs, size) for size in their_sizes if size <= len(inputs)}
    times = best_times({"ours": ours, **calls})
    own, best = times.pop("ours"), min(times.values())
    each = (f"{1000 * seconds / len(inputs):.2f}" for seconds in (own, best))
    print(
        row(
            name,
            len(inputs),
            *each,
            f"{best / own:.2f}×",
            f"{first - own:.1f}",
            f"{difference:.0e}",
        )
    )


def queries(random):
    if sys.argv[1:]:
        rows = json.loads((Path(sys.argv[1]) / "data_full.json").read_bytes())["train"]
        return [text for text, _ in rows[::15]]
    return ["word " * count for count in random.integers(3, 30, 1000)]


if __name__ == "__main__":
    keep_freed_memory()
    print(machine("torch", "timm", "transformers"), end="\n\n")
    print(
        header(
            "model",
            "inputs",
            "ms each",
            "PyTorch",
            "speed-up",
            "compiling (s)",
            "largest difference",
        )
    )
    random = np.random.default_rng(0)
    with torch.inference_mode():
        for name in PHOTO_MODELS:
            models = backbones.load(name), torch_photos(name)
            pixels = random.integers(0, 256, (32, 224, 224, 3), np.uint8)
            compare(name, *models, pixels[:1], (1,))
            compare(name, *models, pixels, (4, 16, 32))
        models, texts = (backbones.load(TEXT_MODEL), torch_texts(TEXT_MODEL)), queries(random)
        compare(TEXT_MODEL, *models, texts[:1], (1,))
        compare(TEXT_MODEL, *models, texts, (32, 128))
