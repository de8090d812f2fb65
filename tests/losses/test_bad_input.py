"""Wrong input raises while it is concrete, and gives NaN under tracing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

import calibrax_fn as cfn
from calibrax_fn._losses.transforms.traits import declares
from tests.grid import (
    CASE,
    CLASSES,
    DIM,
    LABELS,
    PROXIES,
    assert_close,
    batch,
    every_class_loss,
    every_loss,
    every_pair_loss,
    value_and_grads,
)

EMB = batch()[0]
BAD_OPTIONS = [
    ("temperature", 0, "positive"),
    ("temperature", -0.1, "positive"),
    ("scale", -1, "positive"),
    ("margin", float("nan"), "but got nan"),
    ("negative_drop_rate", 1.5, r"\[0, 1\]"),
    ("label_smoothing", 1.5, r"\[0, 1\]"),
    ("class_weights", np.full(CLASSES, -1.0), "non-negative"),
    ("class_weights", np.ones(3), "3 values, but there are 16 classes"),
    ("alpha", -1, "but got -1"),
    ("num_bins", 0, "at least 1"),
    ("variant", "D", "'Dq'"),
    ("chunk_size", 0, "at least 1"),
    ("mining", "easy", "'semihard'"),
    ("distance", "l1", "'l2_squared'"),
    ("reduction", "avg", "'mean'"),
    ("precision", "best", "'highest'"),
]


def refuses_bad_options(function, *arguments):
    for name, value, hint in BAD_OPTIONS:
        if declares(function, name):
            with pytest.raises(ValueError, match=f"`{name}`.*{hint}"):
                function(*arguments, **{name: value})


def assert_nan(result):
    value, (_, grad, _) = result
    assert np.isnan(value)
    assert np.isnan(grad).all()


@every_loss
def test_bad_options(case):
    refuses_bad_options(case.loss, case.params, EMB, LABELS)
    if not case.has_rows:
        with pytest.raises(ValueError, match="`reduction` must be one of 'mean', but"):
            case.loss(case.params, EMB, LABELS, reduction="sum")


@every_pair_loss
def test_bad_input_to_a_twin(case):
    refuses_bad_options(case.twin, case.params, EMB, EMB > 0)
    for mask in (EMB.T > 0, (EMB > 0).astype(int)):
        with pytest.raises(TypeCheckError, match="positive_mask"):
            case.twin(case.params, EMB, mask)


@every_loss
@pytest.mark.parametrize(
    "labels", [LABELS.astype("f4"), np.eye(CLASSES, dtype=int)[LABELS], LABELS[:, None], LABELS[1:]]
)
def test_labels_of_the_wrong_kind(case, labels):
    with pytest.raises(TypeCheckError, match=r"(?s)labels.*[Ii]nteger"):
        case.loss(case.params, EMB, labels)


@every_loss
def test_params_of_the_wrong_kind(case):
    with pytest.raises(TypeCheckError, match="params"):
        case.loss(PROXIES if case.params is None else None, EMB, LABELS)


@every_loss
def test_a_bad_traced_hyperparameter_gives_nan(case):
    for name in case.hyperparameters:
        for bad in [np.inf, np.nan] + [0.0, -1.0] * (name in ("scale", "temperature")):
            assert_nan(value_and_grads(case, EMB, LABELS, **{name: float(bad)}))


@pytest.mark.parametrize("name", ["arcface", "subcenter_arcface"])
def test_a_margin_in_degrees(name):
    case = CASE[name]
    with pytest.raises(ValueError, match=r"`margin`.*radians.*28\.6"):
        case.loss(case.params, EMB, LABELS, margin=28.6)
    with pytest.raises(ValueError, match="3 values, but there are 16 classes"):
        case.loss(case.params, EMB, LABELS, margin=np.full(3, 0.5))
    assert_nan(value_and_grads(case, EMB, LABELS, margin=28.6))


@pytest.mark.parametrize(("name", "option"), [("angular", "alpha"), ("tuplet_margin", "margin")])
def test_other_angles_in_degrees(name, option):
    with pytest.raises(ValueError, match=f"`{option}`.*radians"):
        CASE[name].loss(None, EMB, LABELS, **{option: 5.73})


@every_class_loss
@pytest.mark.parametrize("label", [CLASSES, -1, 2**32])
def test_a_label_outside_the_table(case, label):
    labels = np.where(LABELS == 7, label, LABELS)
    with pytest.raises(ValueError, match=f"Label {label} .* {CLASSES} classes"):
        case.loss(case.params, EMB, labels)
    if label != 2**32:
        assert_nan(value_and_grads(case, EMB, labels))


def test_a_masked_label_may_be_outside_the_table():
    labels, where = np.where(LABELS == 7, 2**40, LABELS), LABELS != 7
    value = cfn.cosface_loss(PROXIES, EMB, labels, where=where)
    assert_close(value, CASE["cosface"].expected(EMB[where], labels[where]))


@every_class_loss
def test_a_table_of_another_width(case):
    with pytest.raises(ValueError, match=f"4 dimensions.* {DIM}"):
        case.loss(case.params, EMB[:, :4], LABELS)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u4", "u8"])
@pytest.mark.parametrize("name", ["supcon", "proxy_anchor"])
def test_labels_of_any_integer_dtype(name, dtype):
    case = CASE[name]
    value = jax.jit(case.loss)(case.params, EMB, LABELS.astype(dtype))
    assert_close(value, case.expected(EMB, LABELS))


def test_integers_stand_for_floats_and_arrays_for_sizes():
    expected = CASE["cosface"].expected(EMB, LABELS, scale=30)
    for scale in (30, np.int64(30), np.float32(30), jnp.array(30)):
        assert_close(cfn.cosface_loss(PROXIES, EMB, LABELS, scale=scale), expected)
    assert_close(jax.jit(cfn.cosface_loss)(PROXIES, EMB, LABELS, scale=30), expected)
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        for labels in (LABELS, jnp.asarray(LABELS)):
            assert cfn.init_proxies(labels.max() + 1, 3, key=key).weight.shape == (8, 1, 3)
    with pytest.raises(ValueError, match="`num_classes` must be at least 1"):
        cfn.init_linear_head(0, 3, key=key)


def test_an_eager_call_compiles_once(compilations):
    cfn.triplet_loss(None, EMB[:9], LABELS[:9], margin=0.1)
    assert compilations
    compilations.clear()
    cfn.triplet_loss(None, 2 * EMB[:9], LABELS[1:10], margin=0.3)
    assert not compilations
