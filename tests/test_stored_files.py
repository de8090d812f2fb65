"""What earlier releases wrote must open, whole. The files in `stored/` are never regenerated."""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn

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
