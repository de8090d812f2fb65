import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import CASE, assert_close, assert_same_bits, batch
from tests.training.runs import INPUTS, LABELS, linear_state

RISING = optax.linear_schedule(0.1, 0.9, 8)


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def test_a_hyperparameter_a_weight_and_a_miners_margin():
    (emb, labels), step = batch(), {"optimizer_step": 4}
    loss = cfn.scheduled_loss(cfn.triplet_loss, margin=RISING, loss_weight=RISING)
    expected = 0.5 * CASE["triplet"].expected(emb, labels, margin=0.5)
    assert_close(loss(None, emb, labels, **step), expected)
    mined = cfn.scheduled_loss(
        cfn.mined_loss(cfn.supcon_loss, cfn.mine_semihard), miner_margin=RISING
    )
    selection = cfn.mine_semihard(emb, labels, margin=0.5, distance="cosine")
    assert_close(
        mined(None, emb, labels, **step), cfn.supcon_loss(None, emb, labels, mined=selection)
    )


@pytest.mark.parametrize(
    ("optimizer", "group"), [(optax.sgd(0.1), 2), (optax.MultiSteps(optax.sgd(0.1), 2), 1)]
)
def test_it_counts_updates_inside_other_transforms(optimizer, group):
    scheduled = cfn.scheduled_loss(cfn.triplet_loss, margin=RISING)
    parts = {"a": cfn.mined_loss(scheduled, cfn.mine_batch_hard), "b": cfn.supcon_loss}
    train_epoch = cfn.make_train_epoch(cfn.combined_loss(parts), optimizer, 11, group)
    state = linear_state(optimizer, cfn.init_combined(dict.fromkeys(parts)))
    assert_close(
        train_epoch(state, INPUTS, LABELS)[1]["loss/a/margin"], np.array([0.1, 0.1, 0.2, 0.2])
    )


def test_one_compilation_and_a_bitwise_resume(tmp_path, compilations):
    sgd, loss = optax.sgd(0.1), cfn.scheduled_loss(cfn.triplet_loss, margin=RISING)
    run = cfn.make_train_epoch(loss, sgd, 22), linear_state(sgd), INPUTS, LABELS
    cfn.fit(*run, 1, checkpoint_dir=tmp_path)
    compilations.clear()
    whole, history = cfn.fit(*run, 3)
    assert not compilations
    assert [entry["loss/margin"] for entry in history] == pytest.approx([0.15, 0.35, 0.55])
    assert_same_bits(cfn.fit(*run, 3, checkpoint_dir=tmp_path)[0], whole)


def test_mistakes():
    with pytest.raises(ValueError, match="no keyword `margin`"):
        cfn.scheduled_loss(cfn.supcon_loss, margin=RISING)
    with pytest.raises(ValueError, match="needs `optimizer_step`"):
        cfn.scheduled_loss(cfn.triplet_loss, margin=RISING)(None, *batch())
