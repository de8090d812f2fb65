import inspect

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, KEY, LABELS, stateful


def quick_norm():
    return eqx.nn.BatchNorm(8, "batch", momentum=0.0, mode="batch")


def test_the_best_model_is_kept_and_loads_without_optimiser_or_proxies(tmp_path):
    model, model_state = eqx.nn.make_with_state(stateful)(KEY, quick_norm())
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
    like, like_state = eqx.nn.make_with_state(stateful)(jax.random.key(5), quick_norm())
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


STATE = cfn.init_train_state(eqx.nn.Identity(), None, optax.sgd(1), key=KEY)
GALLERY = {"gallery_inputs": INPUTS[:32], "gallery_labels": LABELS[:32]}


def loaded(rows):
    return cfn.stream(range(len(rows)), transform=lambda i: np.asarray(rows)[i])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"distnace": "l2"}, "distnace"),
        ({"distance": "cosin"}, "`distance` must be one of"),
        ({"include": ()}, "`include` is empty"),
        ({"include": ["tar@far=2"]}, "must be in"),
        ({"query_groups": [1, 2]}, "each of 44 rows"),
        ({"labels": range(44)}, "No query has a match"),
        ({"gallery_inputs": INPUTS}, "`gallery_inputs` and `gallery_labels`"),
        (GALLERY | {"gallery_labels": LABELS}, "each of 32 rows"),
        (GALLERY, "overlap"),
        (GALLERY | {"inputs": {"x": INPUTS}, "gallery_inputs": {"x": INPUTS[:32]}}, "overlap"),
        ({"gallery_inputs": INPUTS + 0, "gallery_labels": LABELS}, "overlap"),
        ({"gallery_inputs": loaded(INPUTS), "gallery_labels": LABELS}, "overlap"),
    ],
)
def test_what_the_metrics_would_refuse_is_refused_at_once(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cfn.validation_callback(**{"inputs": INPUTS, "labels": LABELS} | change)


def test_streams_overlap_by_their_paths_or_else_by_their_embeddings():
    def read(path):
        return np.asarray(INPUTS)[int(path)]

    paths = [str(row) for row in range(44)]
    query, items = cfn.stream(paths, transform=read), cfn.stream(paths[:32], transform=read)
    with pytest.raises(ValueError, match="overlap"):
        cfn.validation_callback(query, LABELS, items, LABELS[:32])
    callback = cfn.validation_callback(query, LABELS, loaded(INPUTS[:32]), LABELS[:32])
    with pytest.raises(ValueError, match="overlap"):
        callback(STATE, {})
    apart = cfn.validation_callback(
        loaded(INPUTS[:22]), LABELS[:22], loaded(INPUTS[22:]), LABELS[22:]
    )
    expected = cfn.retrieval_metrics(INPUTS[:22], LABELS[:22], INPUTS[22:], LABELS[22:])
    assert apart(STATE, {})["val/map@r"] == expected["map@r"]


def test_skipped_queries_are_reported_and_the_names_are_known_beforehand():
    with pytest.warns(UserWarning, match="40 of 44 queries have no match"):
        callback = cfn.validation_callback(INPUTS, [0, 0, 1, 1, *range(2, 42)])
    assert callback(STATE, {})["val/skipped"] == 40
    callback = cfn.validation_callback(INPUTS, [*"aabb", *["unknown"] * 40], include=["eer", "map"])
    names = inspect.signature(callback).parameters["names"].default
    assert names == tuple(callback(STATE, {})) == ("val/eer", "val/map", "val/skipped")
