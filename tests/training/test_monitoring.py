import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.training.runs import INPUTS, LABELS, linear_state

SGD = optax.sgd(0.1)


def with_accuracy(params, emb, labels, key, *, has_aux):
    return cfn.supcon_loss(None, emb, labels), {"accuracy": emb.mean()}


TRAIN_EPOCH = cfn.make_train_epoch(cfn.combined_loss({"own": with_accuracy}), SGD, 22)


def fit(epochs=3, **options):
    start = linear_state(SGD, cfn.init_combined({"own": None}))
    return cfn.fit(TRAIN_EPOCH, start, INPUTS, LABELS, epochs, **options)[1]


def reporting(name, values=(0.5, 0.1, 0.9)):
    return lambda state, metrics: {name: values[metrics["epoch"] - 1]}


@pytest.mark.parametrize(
    ("name", "best"),
    [(name, 2) for name in ("val/far", "frr", "test/eer", "val/loss", "loss/own")]
    + [(name, 3) for name in ("val/recall@1", "known_accuracy", "val/tar@far=0.01")],
)
def test_the_librarys_metrics_know_their_direction(name, best):
    history = fit(epoch_callback=reporting(name), monitor=name)
    assert max(entry["epoch"] for entry in history if entry["best"]) == best


@pytest.mark.parametrize("name", ["error", "score", "1-auc", "neg_loss", "loss/own/accuracy"])
def test_any_other_name_needs_a_mode(name):
    with pytest.raises(ValueError, match='pass `mode="max"`'):
        fit(epoch_callback=lambda *_: pytest.fail("An epoch was trained."), monitor=name)


@pytest.mark.parametrize("name", ["val/map", "val/recal@1", "los", "loss/own/acuracy"])
def test_a_misspelt_name_is_refused_first_where_that_can_be_known(tmp_path, name):
    validation = cfn.validation_callback(INPUTS, LABELS)
    with pytest.raises(ValueError, match=r"the metrics are .*loss/own/accuracy.*val/map@r"):
        fit(epoch_callback=validation, monitor=name, mode="max", checkpoint_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_prefix_with_no_slash():
    validation = cfn.validation_callback(INPUTS, LABELS, include=["eer"], prefix="val_")
    history = fit(epoch_callback=validation, monitor="val_eer")
    assert history[1]["best"] == (history[1]["val_eer"] < history[0]["val_eer"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"monitor": "scor"}, "the metrics are"),
        ({"epoch_callback": reporting("score", [np.nan])}, "nan in epoch 1"),
        ({"epoch_callback": reporting("score", [None])}, "None in epoch 1"),
        ({"epoch_callback": lambda *_: int("typo")}, "typo"),
    ],
)
def test_an_epoch_whose_metrics_fail_is_saved_and_scored_next_time(tmp_path, mistake, message):
    right = {"epoch_callback": reporting("score"), "monitor": "score", "mode": "min"}
    with pytest.raises(ValueError, match=message):
        fit(checkpoint_dir=tmp_path, patience=1, **right | mistake)
    assert cfn.latest_checkpoint(tmp_path).name == "epoch-000001"
    assert fit(checkpoint_dir=tmp_path, **right) == fit(**right)
