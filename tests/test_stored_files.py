"""What earlier releases wrote must open, whole. The files in `stored/` are never regenerated."""

import shutil
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

STORED = Path(__file__).parent / "stored"


def blank_state():
    """A state with every kind of parameter that the package defines."""
    key = jax.random.key(0)
    parts = {
        "proxies": cfn.freeze(cfn.init_proxies(2, 2, key=key)),
        "head": cfn.init_linear_head(2, 2, key=key),
        "bank": cfn.init_memory_bank(2, 2, cfn.init_logit_scale()),
    }
    model, model_state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    params = cfn.init_combined(parts)
    return cfn.init_train_state(model, params, optax.adam(1), key=key, model_state=model_state)


@pytest.mark.filterwarnings("ignore:Training on from")
def test_checkpoint_format_1():
    state = cfn.load_checkpoint(STORED / "checkpoint-1", like=blank_state())
    # Each leaf was filled with its own position in the state.
    for position, leaf in enumerate(jax.tree.leaves(state), 1):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            assert leaf == jax.random.key(position)
        else:
            np.testing.assert_array_equal(leaf, np.full(leaf.shape, position).astype(leaf.dtype))


def test_gallery_format_1():
    gallery = cfn.load_gallery(STORED / "gallery-1.npz")
    assert (gallery.distance, gallery.method, gallery.k) == ("euclidean", "vote", 2)
    prediction = cfn.predict(gallery, np.array([[1, 0], [0, 2], [0, -9]]))
    assert prediction.labels.tolist() == ["cat", "dög", "unknown"]
    np.testing.assert_allclose(prediction.probabilities[:2], [0.5, 1 / (1 + np.e**2)])


@pytest.mark.filterwarnings("ignore:Training on from")
def test_a_run_of_release_0_2_resumes(tmp_path):
    """It has no record of its run, bfloat16 moments, and a database that was never merged."""
    folder, adam = shutil.copytree(STORED / "run-0.2.0", tmp_path / "run"), optax.adam(0.01)
    proxies = jax.tree.map(lambda x: x.astype("bfloat16"), cfn.init_proxies(4, 3, key=KEY))
    train_epoch, start = (
        cfn.make_train_epoch(cfn.cosface_loss, adam, 16),
        linear_state(adam, proxies),
    )
    fit = partial(cfn.fit, train_epoch, checkpoint_dir=folder, monitor="loss")
    with jax.numpy_dtype_promotion("standard"):
        saved, history = fit(start, INPUTS, LABELS, 2)
        assert [entry["loss"] for entry in history] == pytest.approx([37.26062, 31.03073])
        np.testing.assert_allclose(
            saved.model.bias, [-0.34910077, -0.36761853, 0.10525189], rtol=1e-6
        )
        assert np.asarray(saved.opt_state[0].nu["loss"].weight).all()
        later, history = fit(saved, INPUTS, LABELS, 3)
        assert (later.step, len(history)) == (9, 3)
        assert fit(start, INPUTS, LABELS, 3)[1] == history
        with pytest.raises(cfn.CheckpointError, match="`labels`"):
            fit(start, INPUTS, LABELS[::-1], 4)
