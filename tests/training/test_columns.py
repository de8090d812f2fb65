"""Columns and data frames are read by position."""

import numpy as np
import optax
import pandas as pd
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, LABELS, linear_state

SGD = optax.sgd(0.1)
TRAIN_EPOCH = cfn.make_train_epoch(cfn.supcon_loss, SGD, 16)
TABLE = pd.DataFrame({"x": list(INPUTS), "y": LABELS}).sample(frac=1, random_state=0)
ROWS = TABLE.index.to_numpy()


@pytest.mark.parametrize(
    "inputs",
    [
        TABLE.x,
        TABLE.x.map(np.ndarray.tolist),
        pd.DataFrame(INPUTS).loc[ROWS],
        pd.DataFrame(INPUTS).loc[ROWS].astype({0: "Float32"}),
        cfn.stream(TABLE.x),
        cfn.stream(TABLE.index.to_series().astype(str), transform=lambda name: INPUTS[int(name)]),
    ],
    ids=["arrays", "lists", "frame", "mixed frame", "stream", "names"],
)
def test_a_shuffled_table(inputs):
    start = linear_state(SGD)
    expected = cfn.fit(TRAIN_EPOCH, start, INPUTS[ROWS], LABELS[ROWS], 1)[0]
    assert_same_bits(cfn.fit(TRAIN_EPOCH, start, inputs, TABLE.y, 1)[0], expected)
    assert_same_bits(TRAIN_EPOCH(start, inputs, TABLE.y.astype("category"))[0], expected)
    assert_same_bits(cfn.embed(start, inputs), cfn.embed(start, INPUTS[ROWS]))


def test_a_step_on_columns():
    step, start = cfn.make_train_step(cfn.supcon_loss, SGD), linear_state(SGD)
    assert_same_bits(step(start, TABLE.x, TABLE.y), step(start, INPUTS[ROWS], LABELS[ROWS]))


def test_a_column_of_texts_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"`inputs` must be numbers.*stream"):
        cfn.embed(linear_state(SGD), TABLE.y.astype(str))
    with pytest.raises(TypeError, match=r"`labels` must be numbers.*encode_labels"):
        TRAIN_EPOCH(linear_state(SGD), INPUTS, TABLE.y.astype(str))
