"""Tiny models with random weights, in the files of the real ones, and each in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import erf, softmax

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
WORDS = "[PAD] [UNK] [CLS] [SEP] a b c d e f g h".split()
DIM, HEADS, LAYERS = 8, 2, 2
ENCODER = {"hidden_size": DIM, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
ENCODER |= {"hidden_act": "gelu", "layer_norm_eps": 1e-3}


def write(folder, shapes, documents):
    random = np.random.default_rng(0)

    def draw(name, shape):
        if len(shape) == 1 and not name.endswith(("bias", "running_mean")):
            return random.uniform(0.5, 1.5, shape)
        return random.normal(size=shape) / np.sqrt(np.prod(shape[1:]) if shape[1:] else 9)

    tensors = {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    for name, content in documents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def read(folder):
    return {k: v.astype(float) for k, v in load_file(folder / "model.safetensors").items()}


def affine(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def write_resnet(folder, architecture="resnet18"):
    def unit(conv, norm, inputs, outputs, side):
        vectors = "weight", "bias", "running_mean", "running_var"
        kernel = {f"{conv}.weight": (outputs, inputs, side, side)}
        return kernel | {f"{norm}.{name}": (outputs,) for name in vectors}

    counts, sides = ([2] * 4, [3, 3]) if architecture == "resnet18" else ([3, 4, 6, 3], [1, 3, 1])
    shapes = unit("conv1", "bn1", 3, DIM, 7) | affine("fc", 5, DIM)
    for stage, count in enumerate(counts, 1):
        for at in (f"layer{stage}.{i}" for i in range(count)):
            for n, side in enumerate(sides, 1):
                shapes |= unit(f"{at}.conv{n}", f"{at}.bn{n}", DIM, DIM, side)
        if stage > 1 or len(sides) == 3:
            at = f"layer{stage}.0.downsample"
            shapes |= unit(f"{at}.0", f"{at}.1", DIM, DIM, 1)
    photo = {"input_size": [3, 12, 12], "interpolation": "bicubic", "crop_pct": 0.75}
    config = {"architecture": architecture, "pretrained_cfg": photo | {"mean": MEAN, "std": STD}}
    return write(folder, shapes, {"config.json": config})


def resnet(w, pixels):
    def windows(x, side, stride):
        x = np.pad(x, [(side // 2, side // 2)] * 2 + [(0, 0)])
        view = np.lib.stride_tricks.sliding_window_view(x, (side, side), (0, 1))
        return view[::stride, ::stride]

    def unit(x, conv, norm, stride=1):
        kernel = w[f"{conv}.weight"]
        x = np.einsum("yxcij,ocij->yxo", windows(x, kernel.shape[-1], stride), kernel)
        x = (x - w[f"{norm}.running_mean"]) / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        return x * w[f"{norm}.weight"] + w[f"{norm}.bias"]

    x = unit((pixels / 255 - MEAN) / STD, "conv1", "bn1", 2).clip(0)
    x = windows(x, 3, 2).max((-2, -1))
    for at in sorted({name[:8] for name in w if name.startswith("layer")}):
        stride = 2 if at in ("layer2.0", "layer3.0", "layer4.0") else 1
        if f"{at}.conv3.weight" in w:
            y = unit(x, f"{at}.conv1", f"{at}.bn1").clip(0)
            y = unit(y, f"{at}.conv2", f"{at}.bn2", stride).clip(0)
            y = unit(y, f"{at}.conv3", f"{at}.bn3")
        else:
            y = unit(x, f"{at}.conv1", f"{at}.bn1", stride).clip(0)
            y = unit(y, f"{at}.conv2", f"{at}.bn2")
        if f"{at}.downsample.0.weight" in w:
            x = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean((0, 1))


def layer_shapes(attention, up, down, *norms):
    shapes = {}
    for at in (f"encoder.layer.{n}" for n in range(LAYERS)):
        for name in (
            f"{attention}.query",
            f"{attention}.key",
            f"{attention}.value",
            "output.dense",
        ):
            shapes |= affine(f"{at}.attention.{name}", DIM, DIM)
        shapes |= affine(f"{at}.{up}", 12, DIM) | affine(f"{at}.{down}", DIM, 12)
        shapes |= affine(f"{at}.{norms[0]}", DIM) | affine(f"{at}.{norms[1]}", DIM)
    return shapes


def dense(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def norm(w, name, x):
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-3)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def attend(w, at, inner, x):
    parts = [dense(w, f"{at}.attention.{inner}.{name}", x) for name in ("query", "key", "value")]
    heads = zip(*(np.split(part, HEADS, 1) for part in parts))
    mixed = [softmax(q @ k.T / np.sqrt(DIM / HEADS), 1) @ v for q, k, v in heads]
    return dense(w, f"{at}.attention.output.dense", np.hstack(mixed))


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def write_dinov2(folder):
    shapes = layer_shapes("attention", "mlp.fc1", "mlp.fc2", "norm1", "norm2")
    shapes |= affine("embeddings.patch_embeddings.projection", DIM, 3, 4, 4)
    shapes |= {"embeddings.cls_token": (1, 1, DIM), "embeddings.position_embeddings": (1, 10, DIM)}
    shapes |= affine("layernorm", DIM) | {"embeddings.mask_token": (1, DIM)}
    for n in range(LAYERS):
        shapes |= {f"encoder.layer.{n}.layer_scale{i}.lambda1": (DIM,) for i in (1, 2)}
    photo = {"crop_size": {"height": 12, "width": 12}, "size": {"shortest_edge": 16}}
    photo |= {"resample": 3, "image_mean": MEAN, "image_std": STD}
    config = ENCODER | {"model_type": "dinov2", "patch_size": 4}
    return write(folder, shapes, {"config.json": config, "preprocessor_config.json": photo})


def dinov2(w, pixels):
    x, at = (pixels / 255 - MEAN) / STD, "embeddings.patch_embeddings.projection"
    patches = [x[i : i + 4, j : j + 4] for i in (0, 4, 8) for j in (0, 4, 8)]
    x = np.einsum("nijc,ocij->no", patches, w[f"{at}.weight"]) + w[f"{at}.bias"]
    x = np.vstack([w["embeddings.cls_token"][0], x]) + w["embeddings.position_embeddings"][0]
    for at in (f"encoder.layer.{n}" for n in range(LAYERS)):
        x += attend(w, at, "attention", norm(w, f"{at}.norm1", x)) * w[f"{at}.layer_scale1.lambda1"]
        hidden = gelu(dense(w, f"{at}.mlp.fc1", norm(w, f"{at}.norm2", x)))
        x += dense(w, f"{at}.mlp.fc2", hidden) * w[f"{at}.layer_scale2.lambda1"]
    return norm(w, "layernorm", x)[0]


def modules(*names):
    return [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in names]


def write_bert(folder):
    norms = "attention.output.LayerNorm", "output.LayerNorm"
    shapes = layer_shapes("self", "intermediate.dense", "output.dense", *norms)
    shapes |= affine("embeddings.LayerNorm", DIM) | affine("pooler.dense", DIM, DIM)
    for name, rows in {"word": len(WORDS), "position": 22, "token_type": 2}.items():
        shapes[f"embeddings.{name}_embeddings.weight"] = rows, DIM
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    model = {"type": "WordPiece", "vocab": {word: i for i, word in enumerate(WORDS)}}
    model |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": 0, "content": "[PAD]", "special": True} | flags],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": model | {"max_input_chars_per_word": 100},
    }
    documents = {
        "config.json": ENCODER | {"model_type": "bert", "max_position_embeddings": 22},
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        "Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        "sentence_bert_config.json": {"max_seq_length": 20},
        "tokenizer.json": tokenizer,
    }
    return write(folder, shapes, documents)


def bert(w, text):
    ids = [WORDS.index(word) for word in ["[CLS]", *text.split()[:18], "[SEP]"]]
    word, position, kind = (
        w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm(w, "embeddings.LayerNorm", word[ids] + position[: len(ids)] + kind[0])
    for at in (f"encoder.layer.{n}" for n in range(LAYERS)):
        x = norm(w, f"{at}.attention.output.LayerNorm", x + attend(w, at, "self", x))
        y = dense(w, f"{at}.output.dense", gelu(dense(w, f"{at}.intermediate.dense", x)))
        x = norm(w, f"{at}.output.LayerNorm", x + y)
    return x.mean(0) / np.linalg.norm(x.mean(0))


WRITERS = {"resnet": write_resnet, "dinov2": write_dinov2, "bert": write_bert}
