"""The pretrained models and their preprocessing, against the libraries that they come from."""

import json
import shutil

import equinox as eqx
import huggingface_hub
import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from calibrax_fn import backbones

pytestmark = pytest.mark.peers

TEXTS = [
    "How do I locate my card?",
    "",
    "Où est le café? 你好 🙂\nSECOND line\t\x00",
    "a [PAD] in the text, and at its end [PAD]",
    "far too long " * 200,
]


@pytest.fixture(scope="module")
def photos():
    """Wide, tall and tiny ones, whose crops fall on a pixel and between two."""
    china, flower = map(Image.fromarray, load_sample_images().images)
    return [china, flower.crop((0, 0, 301, 427)), flower.resize((57, 43)), china.resize((262, 256))]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield torch


def check_photos(backbone, photos, their_pixels, their_emb):
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = np.stack([backbone.preprocess(photo) for photo in photos])
    theirs = their_pixels.permute(0, 2, 3, 1).numpy()
    np.testing.assert_allclose((pixels / 255 - mean) / std, theirs, atol=1e-4, rtol=0)
    emb = backbones.features(backbone, photos)
    np.testing.assert_allclose(emb, their_emb.numpy(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_resnets(torch, photos, name):
    timm = pytest.importorskip("timm")
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(photo) for photo in photos])
    check_photos(backbones.load(name), photos, pixels, model(pixels))


@pytest.mark.parametrize("name", ["resnet34", "resnet101", "resnet152"])
def test_the_other_depths_as_timm_saves_them(torch, photos, tmp_path, name):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    narrow = {"channels": (8, 8, 8, 8), "zero_init_last": False}
    model = timm.create_model(name, num_classes=0, **narrow).eval()
    for parameter in model.parameters():
        # Without trained statistics, a deep network's activations would blow up.
        parameter *= 0.7
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 75, 75)}
    pixels = timm.data.create_transform(**config)(photos[0])[None]
    emb = backbones.features(backbones.load(tmp_path, image_size=75), photos[:1])
    expected = model(pixels).numpy()
    np.testing.assert_allclose(emb / expected.max(), expected / expected.max(), atol=1e-4, rtol=0)


def test_dinov2(torch, photos):
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    model = transformers.AutoModel.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    pixels = processor(photos, return_tensors="pt").pixel_values
    backbone = backbones.load(name)
    check_photos(backbone, photos, pixels, model(pixels).pooler_output)

    # The grid of positions is stretched one way and shrunk the other.
    strip = photos[0].resize((560, 42))
    pixels = processor(strip, do_resize=False, do_center_crop=False, return_tensors="pt")
    emb, _ = backbones.apply(backbone, None, np.array([strip]), jax.random.key(0), inference=True)
    np.testing.assert_allclose(emb, model(**pixels).pooler_output.numpy(), atol=1e-4, rtol=0)


def test_minilm_and_its_gradient(torch):
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXTS, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.enable_grad():
        sums = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
        expected = torch.nn.functional.normalize(sums)
        expected[:, 0].sum().backward()

    backbone = backbones.load(name)
    ids = backbone.preprocess(TEXTS)
    np.testing.assert_array_equal(ids, tokens.input_ids.numpy())
    emb = backbones.features(backbone, TEXTS)
    np.testing.assert_allclose(emb, expected.detach().numpy(), atol=1e-4, rtol=0)

    def total(net):
        return backbones.apply(net, None, ids, jax.random.key(0), inference=False)[0][:, 0].sum()

    ours = eqx.filter_jit(jax.grad(total))(backbone).weights["layers"][0]["query"]["weight"]
    theirs = model.encoder.layer[0].attention.self.query.weight.grad.numpy().T
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max(), rtol=0)


def added(number, content, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"added_tokens_decoder": {str(number): plain | {"content": content} | flags}}


CASED = {"type": "BertNormalizer", "clean_text": False, "handle_chinese_chars": False}
CASED |= {"strip_accents": False, "lowercase": False}
LEFT = {"max_length": 9, "strategy": "LongestFirst", "stride": 0, "direction": "Left"}
AS_SAVED = {"tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.mark.parametrize(
    ("config", "saved"),
    [
        ({}, {}),
        ({"truncation_side": "left"}, {}),
        ({}, {"truncation": LEFT}),
        ({"truncation_side": "right"}, {"truncation": LEFT}),
        ({"do_lower_case": False}, {}),
        ({"do_lower_case": False, "strip_accents": True}, {}),
        ({"strip_accents": False}, {}),
        ({"tokenize_chinese_chars": False}, {}),
        ({"do_basic_tokenize": False, "never_split": ["can't"]}, {}),
        ({}, {"normalizer": CASED}),
        (None, {"normalizer": CASED}),
        ({}, {"normalizer": None, "pre_tokenizer": {"type": "WhitespaceSplit"}}),
        ({}, {"post_processor": None, "added_tokens": []}),
        ({"cls_token": "[MASK]", "unk_token": "[unused1]"}, {}),
        ({"cls_token": "[MASK]"} | added(101, "[CLS]", special=True), {}),
        ({"additional_special_tokens": ["[unused2]"]}, {}),
        ({"add_bos_token": True, "add_eos_token": False}, {}),
        (added(4003, "card"), {}),
        (AS_SAVED | {"do_lower_case": False}, {}),
        (AS_SAVED | {"truncation_side": "left"}, {"normalizer": CASED}),
        (AS_SAVED | {"add_bos_token": False, "add_eos_token": False}, {}),
    ],
    ids=str,
)
def test_tokenizer_settings_mean_what_they_do_in_sentence_transformers(tmp_path, config, saved):
    check_tokenizer(tmp_path, "all-MiniLM-L6-v2", config, saved)


@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "XLMRobertaTokenizer"])
def test_a_multilingual_tokenizer(tmp_path, kind):
    saved = {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}}
    check_tokenizer(
        tmp_path, "paraphrase-multilingual-MiniLM-L12-v2", {"tokenizer_class": kind}, saved
    )


def check_tokenizer(tmp_path, model, config, saved):
    peer = pytest.importorskip("sentence_transformers")
    name, patterns = f"sentence-transformers/{model}", ["*.json", "model.safetensors"]
    snapshot = huggingface_hub.snapshot_download(name, allow_patterns=patterns)
    folder = shutil.copytree(snapshot, tmp_path / "model")
    for file, changes in [("tokenizer_config.json", config), ("tokenizer.json", saved)]:
        content = json.loads((folder / file).read_bytes())
        (folder / file).write_text(json.dumps({} if changes is None else content | changes))
    texts = [text for text in TEXTS if text]
    texts += ["I can't discard [MASK] [unused2] 中文", "the start " + "and on " * 200 + "the end "]
    expected = peer.SentenceTransformer(str(folder), device="cpu").encode(texts)
    emb = backbones.features(backbones.load(folder), texts)
    shutil.rmtree(folder)
    np.testing.assert_allclose(emb, expected, atol=1e-4, rtol=0)
