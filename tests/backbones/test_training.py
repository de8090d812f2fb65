import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from calibrax_fn import backbones
from tests.backbones import tiny

KEY = jax.random.key(0)
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.01), optax.rmsprop(3e-3))
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 12, 3), np.uint8)
TEXTS = ["a b", "c", "a b c d", "e f", "g", "h h", "b a", "d"]
LABELS = np.arange(8) // 2


def start(model):
    return cfn.init_train_state(model, None, OPTIMIZER, key=KEY, apply=backbones.apply)


def moved(before, after):
    return {not np.array_equal(a, b) for a, b in zip(*map(jax.tree.leaves, (before, after)))}


def test_a_partly_frozen_resnet_keeps_those_parts_and_all_statistics(folders):
    backbone = backbones.load(folders["resnet"])

    def early(net):
        return [net.weights["stem"], *net.weights["layers"][:-1]]

    model = eqx.tree_at(early, backbone, replace_fn=cfn.freeze)
    state, _ = cfn.make_train_step(cfn.supcon_loss, OPTIMIZER)(start(model), PIXELS, LABELS)
    trained = cfn.get_model(state)
    assert moved(backbone.weights["layers"][-1], trained.weights["layers"][-1]) == {True}
    assert moved(early(backbone), early(trained)) == {False}
    assert moved(backbone.statistics, trained.statistics) == {False}
    assert not any(jax.tree.leaves(cfn.trainable_mask(backbone).statistics))


def test_a_head_on_a_frozen_backbone_learns_as_on_its_features(folders):
    backbone = backbones.load(folders["dinov2"])
    model = backbones.with_head(cfn.freeze(backbone), 4, key=KEY)
    step = cfn.make_train_step(cfn.supcon_loss, OPTIMIZER)
    trained = cfn.get_model(step(start(model), PIXELS, LABELS)[0])
    assert moved(backbone, trained["backbone"]) == {False}

    features = np.float32([tiny.dinov2(tiny.read(folders["dinov2"]), x) for x in PIXELS])
    alone = cfn.init_train_state(model["head"], None, OPTIMIZER, key=KEY)
    expected = cfn.embed(step(alone, features, LABELS)[0], features)
    np.testing.assert_allclose(backbones.features(trained, cfn.stream(PIXELS)), expected, atol=1e-5)
    with pytest.raises(ValueError, match="has a head already"):
        backbones.with_head(model, 4, key=KEY)


def test_fine_tuning_learns_and_resumes_bit_for_bit(folders, tmp_path):
    def fresh():
        return backbones.with_head(backbones.load(folders["bert"]), 4, key=KEY)

    ids = fresh()["backbone"].preprocess(TEXTS)
    epoch = cfn.make_train_epoch(cfn.supcon_loss, OPTIMIZER, 8)
    whole, history = cfn.fit(epoch, start(fresh()), ids, LABELS, 20)
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert moved(fresh(), cfn.get_model(whole)) == {True}

    for epochs in (10, 20):
        options = {"checkpoint_dir": tmp_path, "checkpoint_every": 10}
        resumed, _ = cfn.fit(epoch, start(fresh()), ids, LABELS, epochs, **options)
    loaded = cfn.load_model(cfn.latest_checkpoint(tmp_path), like=fresh(), apply=backbones.apply)
    assert moved(whole.opt_state, resumed.opt_state) == {False}
    assert moved(cfn.get_model(whole), cfn.get_model(loaded)) == {False}


@pytest.mark.parametrize("kind", tiny.WRITERS)
def test_bfloat16_stays_bfloat16(folders, kind):
    backbone = backbones.load(folders[kind])
    batch = backbone.preprocess(TEXTS) if kind == "bert" else PIXELS
    half = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), backbone)
    emb, _ = jax.eval_shape(lambda: backbones.apply(half, None, batch, KEY, inference=False))
    assert (emb.shape, emb.dtype) == ((8, tiny.DIM), jnp.bfloat16)


@pytest.mark.parametrize(
    ("name", "setting", "sizes"),
    [("resnet", "image_size", (32, 64)), ("bert", "max_length", (4, 6))],
)
def test_a_checkpoint_needs_the_preprocessing_that_it_had(folders, tmp_path, name, setting, sizes):
    same, other = (backbones.load(folders[name], **{setting: size}) for size in sizes)
    cfn.save_checkpoint(tmp_path, start(cfn.freeze(same)))
    cfn.load_model(tmp_path, same, apply=backbones.apply)
    with pytest.raises(cfn.CheckpointError, match=rf"{setting}` at {sizes[0]}.* {sizes[1]}"):
        cfn.load_model(tmp_path, other, apply=backbones.apply)
