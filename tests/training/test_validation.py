import equinox as eqx
import jax
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, KEY, LABELS, stateful


def test_the_best_model_is_kept_and_loads_without_optimiser_or_proxies(tmp_path):
    model, model_state = eqx.nn.make_with_state(stateful)(KEY)
    marked, optimizer = (
        eqx.tree_at(lambda m: m.layers[0], model, replace_fn=cfn.freeze),
        optax.adam(0.3),
    )
    proxies = cfn.init_proxies(4, 3, key=KEY)
    start = cfn.init_train_state(marked, proxies, optimizer, key=KEY, model_state=model_state)
    held_out = INPUTS[32:], LABELS[32:].astype(str), INPUTS[:32], LABELS[:32].astype(str)
    callback = cfn.validation_callback(*held_out, include=("eer", "map"), distance="euclidean")
    train_epoch = cfn.make_train_epoch(cfn.cosface_loss, optimizer, 16)
    options = {"checkpoint_dir": tmp_path, "epoch_callback": callback, "monitor": "val/eer"}
    last, history = cfn.fit(train_epoch, start, INPUTS[:32], LABELS[:32], 30, patience=2, **options)

    best = min(history, key=lambda entry: entry["val/eer"])
    assert last.epoch == best["epoch"] + 2
    like, like_state = eqx.nn.make_with_state(stateful)(jax.random.key(5))
    loaded = cfn.load_model(cfn.best_checkpoint(tmp_path), like, model_state=like_state)
    assert loaded.epoch == best["epoch"]
    sides = cfn.embed(loaded, held_out[0]), held_out[1], cfn.embed(loaded, held_out[2]), held_out[3]
    assert cfn.retrieval_metrics(*sides, distance="euclidean")["map"] == best["val/map"]
    whole = cfn.load_checkpoint(cfn.best_checkpoint(tmp_path), like=start)
    assert_same_bits(cfn.get_model_state(loaded), cfn.get_model_state(whole))
    with pytest.raises(cfn.CheckpointError, match="another model"):
        cfn.load_model(cfn.best_checkpoint(tmp_path), eqx.nn.Linear(6, 3, key=KEY))


def test_mistakes_show_before_any_training():
    with pytest.raises(ValueError, match="accuracy"):
        cfn.validation_callback(INPUTS, LABELS, include=["accuracy"])
    with pytest.raises(ValueError, match="each of 44 rows"):
        cfn.validation_callback(INPUTS, LABELS[1:])
