import json
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from calibrax_fn import backbones
from tests.backbones import tiny


def change(file, **settings):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


@pytest.mark.parametrize(
    ("kind", "file", "setting", "value"),
    [
        ("resnet", "config", "architecture", "resnet50d"),
        ("resnet", "config", "global_pool", "max"),
        ("dinov2", "config", "hidden_act", "relu"),
        ("dinov2", "config", "use_swiglu_ffn", True),
        ("dinov2", "config", "num_register_tokens", 4),
        ("dinov2", "preprocessor_config", "do_center_crop", False),
        ("dinov2", "preprocessor_config", "size", {"height": 16, "width": 16}),
        ("bert", "config", "hidden_act", "gelu_new"),
        ("bert", "config", "position_embedding_type", "relative_key"),
        ("bert", "config", "is_decoder", True),
        ("bert", "Pooling/config", "pooling_mode_cls_token", True),
        ("bert", "Pooling/config", "pooling_mode", "max"),
        ("bert", "config_sentence_transformers", "default_prompt_name", "query"),
        ("bert", "tokenizer_config", "padding_side", "left"),
        ("bert", "tokenizer_config", "split_special_tokens", True),
        ("bert", "tokenizer_config", "tokenizer_class", "BertJapaneseTokenizer"),
        ("bert", "tokenizer_config", "model_input_names", ["input_ids"]),
        ("bert", "sentence_bert_config", "do_lower_case", True),
        ("bert", "sentence_bert_config", "processing_kwargs", {"text": {"max_length": 5}}),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, kind, file, setting, value):
    change(tiny.WRITERS[kind](tmp_path) / f"{file}.json", **{setting: value})
    with pytest.raises(ValueError, match="is not supported") as refusal:
        backbones.load(tmp_path)
    assert f"`{setting}` is {value!r}" in str(refusal.value)


def test_other_architectures_and_extra_parts_are_refused(tmp_path):
    change(tiny.write_resnet(tmp_path) / "config.json", model_args={"act_layer": "silu"})
    with pytest.raises(ValueError, match="`act_layer` is 'silu'"):
        backbones.load(tmp_path)
    modules = tiny.modules("Transformer", "Pooling", "Dense")
    (tiny.write_bert(tmp_path) / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ValueError, match="'Dense'"):
        backbones.load(tmp_path)
    change(tmp_path / "config.json", model_type="mpnet")
    with pytest.raises(ValueError, match=r"is 'mpnet', and must be 'resnet18' .* or 'bert'"):
        backbones.load(tmp_path)


def test_weights_must_be_exactly_those_of_the_architecture(tmp_path):
    file = tiny.write_dinov2(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"embeddings.register_tokens": np.ones(2)}, file)
    with pytest.raises(ValueError, match=r"extra tensor, `embeddings\.register_tokens`"):
        backbones.load(tmp_path)
    save_file({k: v for k, v in tensors.items() if k != "layernorm.bias"}, file)
    with pytest.raises(ValueError, match=r"no tensor `layernorm\.bias`"):
        backbones.load(tmp_path)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_files_load_as_float32(tmp_path, dtype):
    file = tiny.write_dinov2(tmp_path) / "model.safetensors"
    tensors = {name: x.astype(dtype) for name, x in load_file(file).items()}
    save_file(tensors, file)
    expected = tensors["embeddings.cls_token"].astype(np.float32)
    loaded = backbones.load(tmp_path).weights["class_token"]
    np.testing.assert_array_equal(loaded, expected, strict=True)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(tmp_path, file):
    path = tiny.write_bert(tmp_path) / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{file} of .* is damaged"):
        backbones.load(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {file}"):
        backbones.load(tmp_path)


def test_wrong_arguments(folders, tmp_path):
    for source in (tmp_path / "absent", "./absent", "resnet18"):
        with pytest.raises(FileNotFoundError, match="neither a folder nor a name on the Hub"):
            backbones.load(source)
    for kind, options, message in [
        ("bert", {"image_size": 8}, "`image_size` does not apply"),
        ("resnet", {"max_length": 8}, "`max_length` does not apply"),
        ("bert", {"max_length": 23}, "has 22 positions"),
        ("dinov2", {"image_size": 10}, "multiples of 4, but got 10 × 10"),
        ("resnet", {"revision": "main"}, "is a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            backbones.load(folders[kind], **options)


def test_the_hubs_weights_come_last_and_from_the_same_commit(folders, tmp_path, monkeypatch):
    snapshot, asked = shutil.copytree(folders["dinov2"], tmp_path / "0123abcd"), []

    def download(name, *, revision, allow_patterns):
        asked.append((name, revision, allow_patterns))
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert backbones.load("some/model", revision="v1").dim == tiny.DIM
    change(snapshot / "config.json", hidden_act="relu")
    with pytest.raises(ValueError, match="some/model is not supported"):
        backbones.load("some/model")
    assert asked == [
        ("some/model", "v1", "*.json"),
        ("some/model", "0123abcd", "model.safetensors"),
        ("some/model", None, "*.json"),
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "a b c"),
        ({"truncation_side": "left"}, "b c d"),
        ({"do_lower_case": False}, "[UNK] b [UNK]"),
        ({"do_lower_case": False, "strip_accents": True}, "[UNK] b c"),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, "[UNK] b [UNK]"),
    ],
)
def test_the_tokenizers_config_overrules_its_saved_steps(tmp_path, settings, words):
    change(tiny.write_bert(tmp_path) / "tokenizer_config.json", **settings)
    (ids,) = backbones.load(tmp_path, max_length=5).preprocess(["A b ç d"])
    assert [tiny.WORDS[n] for n in ids] == ["[CLS]", *words.split(), "[SEP]"]


def test_an_added_token_that_the_tokenizer_lacks_is_refused(tmp_path):
    change(tiny.write_bert(tmp_path) / "added_tokens.json", covid=12)
    with pytest.raises(ValueError, match="disagree on the added token 'covid'"):
        backbones.load(tmp_path)


def test_what_checkpoints_record_is_the_same_in_every_version(folders):
    def recorded(kind, **options):
        backbone = backbones.load(folders[kind], **options)
        return backbone.image_size, backbone.max_length, backbone.fingerprint

    assert recorded("bert") == (None, 20, "a7e166d528e6e712")
    assert recorded("bert", max_length=5) == (None, 5, "a7e166d528e6e712")
    assert recorded("resnet") == (12, None, "8210a266204dd23f")
    assert recorded("dinov2", image_size=8) == (8, None, "4649b2f941b64914")


@pytest.mark.parametrize(
    ("kind", "file", "settings", "same"),
    [
        ("bert", "tokenizer_config", {"do_lower_case": False}, False),
        ("bert", "tokenizer_config", {"truncation_side": "left"}, False),
        ("bert", "config", {"num_attention_heads": 4}, False),
        ("dinov2", "preprocessor_config", {"image_mean": [0.5] * 3}, False),
        ("dinov2", "preprocessor_config", {"size": {"shortest_edge": 12}}, False),
        ("dinov2", "preprocessor_config", {"image_mean": np.float32(tiny.MEAN).tolist()}, True),
        ("bert", "tokenizer_config", {"strip_accents": True, "name_or_path": "a"}, True),
    ],
)
def test_the_fingerprint_changes_with_the_embedding(folders, tmp_path, kind, file, settings, same):
    change(tiny.WRITERS[kind](tmp_path) / f"{file}.json", **settings)
    changed, usual = backbones.load(tmp_path), backbones.load(folders[kind])
    assert (changed.fingerprint == usual.fingerprint) == same
