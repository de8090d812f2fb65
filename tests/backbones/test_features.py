import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from PIL import Image

import calibrax_fn as cfn
from calibrax_fn import backbones, data
from tests.backbones import tiny

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 24, 3), np.uint8)
CROPS = PIXELS[:, 2:14, 6:18]


def run(backbone, batch):
    return backbones.apply(backbone, None, batch, jax.random.key(0), inference=False)[0]


@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
def test_photos_in_every_form_match_numpy(folders, tmp_path, kind):
    backbone, weights = backbones.load(folders[kind]), tiny.read(folders[kind])
    expected = [getattr(tiny, kind)(weights, crop) for crop in CROPS]
    images = list(map(Image.fromarray, PIXELS))
    (tmp_path / "class").mkdir()
    for n, image in enumerate(images):
        image.save(tmp_path / f"class/{n}.png")
    photos = data.photo_folder(tmp_path)
    for inputs in (images, photos, photos.paths, cfn.stream(CROPS)):
        emb = backbones.features(backbone, inputs, batch_size=2)
        np.testing.assert_allclose(emb, expected, atol=1e-5, rtol=1e-5)


def test_bottleneck_blocks_on_odd_sides(tmp_path):
    backbone = backbones.load(tiny.write_resnet(tmp_path, "resnet50"))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 37, 21, 3), np.uint8)
    expected = tiny.resnet(tiny.read(tmp_path), pixels[0])
    np.testing.assert_allclose(run(backbone, pixels)[0], expected, atol=1e-5 * expected.max())


def test_floats_mean_the_same_as_bytes_and_another_scale_shows(folders):
    emb = run(backbones.load(folders["dinov2"]), np.float32([CROPS[0] / 255, CROPS[0]]))
    np.testing.assert_allclose(emb[0], tiny.dinov2(tiny.read(folders["dinov2"]), CROPS[0]), 0, 1e-5)
    assert np.isnan(emb[1]).all()


def test_preprocessing_scales_with_the_size_and_takes_slivers(folders):
    preprocess = backbones.load(folders["dinov2"], image_size=24).preprocess
    photo = Image.fromarray(PIXELS[0])
    expected = np.asarray(photo.resize((48, 32), Image.Resampling.BICUBIC))[4:28, 12:36]
    np.testing.assert_array_equal(preprocess(photo), expected, strict=True)
    sliver = Image.new("RGB", (1, 10**6), "blue")
    sliver.paste("red", (0, 499_990, 1, 500_010))
    assert (preprocess(sliver) == [255, 0, 0]).all()


def test_texts_of_any_length_match_numpy_in_few_programs(folders, compilations, monkeypatch):
    monkeypatch.setattr(backbones._extraction, "_SORTED_AT_ONCE", 25)
    monkeypatch.setattr(backbones._tokens, "_ENCODED_AT_ONCE", 16)
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list("abcdefgh"), n)) for n in random.permutation(40) // 2]
    texts += ["a [PAD] b [PAD]", "a " * 50]
    backbone, weights = backbones.load(folders["bert"]), tiny.read(folders["bert"])
    emb = backbones.features(backbone, np.array(texts), batch_size=1)
    np.testing.assert_allclose(emb, [tiny.bert(weights, text) for text in texts], atol=1e-5)
    compiled = len(compilations)
    assert sum("_embed" in details["fun_name"] for details in compilations) <= 4
    backbones.features(backbones.load(folders["bert"]), texts[::-1], batch_size=1)
    assert len(compilations) == compiled


def test_tokens_and_a_model_without_normalisation(tmp_path):
    modules = str(tiny.modules("Transformer", "Pooling")).replace("'", '"')
    (tiny.write_bert(tmp_path) / "modules.json").write_text(modules)
    backbone = backbones.load(tmp_path, max_length=4)
    with pytest.warns(UserWarning, match="1 of the 3 texts"):
        ids = backbone.preprocess(["a b c", "z", ""])
    assert ids.tolist() == [[2, 4, 5, 3], [2, 1, 3, 0], [2, 3, 0, 0]]
    ids[1:, 1] = len(tiny.WORDS), -1
    emb = np.asarray(run(backbone, ids))
    length = np.linalg.norm(emb[0])
    np.testing.assert_allclose(emb[0] / length, tiny.bert(tiny.read(tmp_path), "a b"), atol=1e-5)
    assert length > 1.5
    assert np.isnan(emb[1:]).all()


def test_bad_input_is_named(folders, tmp_path):
    text, photo = backbones.load(folders["bert"]), backbones.load(folders["dinov2"])
    for model, inputs, error, message in [
        (text, "a b", TypeError, "a list of texts"),
        (text, ["a", float("nan")], TypeError, "Text 1 must be a string, but is nan"),
        (text, {"text": ["a"]}, TypeError, "one column of texts"),
        (text, pd.DataFrame({"a": ["c"], "b": ["d"]}), TypeError, "one column of texts"),
        (text, {"a", "b"}, TypeError, "a list of texts"),
        (photo, cfn.stream(np.float32(CROPS)), ValueError, r"must be in \[0, 1\]"),
        (text, [], ValueError, "holds no texts"),
        (photo, [], ValueError, "holds no photos"),
        (photo, "photos/", TypeError, "a list of photos"),
        (photo, [tmp_path / "lost.jpg"], RuntimeError, r"lost\.jpg does not exist"),
        (photo, [Image.new("L", (9, 9))], RuntimeError, "must be an RGB Pillow image"),
        ({"head": text}, ["a"], TypeError, "must be a backbone"),
    ]:
        with pytest.raises(error, match=message):
            backbones.features(model, inputs)
    for model, batch, message in [
        (photo, CROPS.transpose(0, 3, 1, 2), r"got uint8 of shape \(3, 3, 12, 12\)"),
        (photo, CROPS.astype(np.int32), "got int32"),
        (photo, CROPS[:, 1:], "multiples of 4, but got 11 × 12"),
        (text, np.ones((1, 23), np.int32), "at most 22"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(model, batch)


def test_texts_with_no_known_token_are_counted_once(folders, monkeypatch):
    monkeypatch.setattr(backbones._tokens, "_ENCODED_AT_ONCE", 2)
    monkeypatch.setattr(backbones._extraction, "_SORTED_AT_ONCE", 2)
    texts = ["a", "สวัสดี", "a 🙂", "🙂 🙂", "", "\ue000"]
    with pytest.warns(UserWarning, match="3 of the 6 texts have no known token.*สวัสดี") as caught:
        backbones.features(backbones.load(folders["bert"]), texts)
    assert len(caught) == 1


def test_a_column_is_read_by_position(folders):
    frame = pd.DataFrame({"text": ["a", "b c", "d"], "photo": list(map(Image.fromarray, PIXELS))})
    frame = frame.iloc[[2, 0, 1]]
    for kind, name in [("bert", "text"), ("dinov2", "photo")]:
        backbone = backbones.load(folders[kind])
        expected = backbones.features(backbone, frame[name].tolist())
        for inputs in (frame[name], frame[[name]]):
            np.testing.assert_array_equal(backbones.features(backbone, inputs), expected)


def test_the_range_of_deep_photos_can_be_stated(folders, tmp_path):
    backbone, grey, path = backbones.load(folders["dinov2"]), PIXELS[0, ..., 0], tmp_path / "a.png"
    Image.fromarray(grey.astype(np.uint16) * 16).save(path)
    expected = backbones.features(backbone, [Image.fromarray(grey).convert("RGB")])
    for inputs in ([path], data.Photos([path], ["a"])):
        emb = backbones.features(backbone, inputs, pixel_range=(0, 255 * 16))
        np.testing.assert_array_equal(emb, expected)
    with pytest.raises(ValueError, match="`pixel_range` is for files"):
        backbones.features(backbone, cfn.stream(CROPS), pixel_range=(0, 9))


def test_a_head_with_batch_norm(folders):
    backbone, key, optimizer = backbones.load(folders["dinov2"]), jax.random.key(0), optax.sgd(0.1)
    head, fresh = eqx.nn.make_with_state(eqx.nn.BatchNorm)(tiny.DIM, "batch", mode="ema")
    model = {"backbone": cfn.freeze(backbone), "head": head}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        state = cfn.init_train_state(
            model, None, optimizer, key=key, model_state=fresh, apply=backbones.apply
        )
        step = cfn.make_train_step(cfn.supcon_loss, optimizer)
        state, _ = step(state, CROPS, np.array([0, 0, 1]))
        model, statistics = cfn.get_model(state), cfn.get_model_state(state)
        inputs, expected = cfn.stream(CROPS), cfn.embed(state, CROPS)
        np.testing.assert_allclose(backbones.features(state, inputs), expected, atol=1e-4)
        emb = backbones.features(model, inputs, model_state=statistics)
        np.testing.assert_allclose(emb, expected, atol=1e-4)
    with pytest.raises(ValueError, match="pass the state as `model_state`"):
        backbones.features(model, inputs)
