import jax
import numpy as np
import pytest

import calibrax_fn as cfn
from tests.grid import CLASSES, PROXIES, assert_close, batch, every_class_loss, table_of

EMB, LABELS = batch(0, np.array([9, 2, 9, 14]))


def touched(grad):
    return np.flatnonzero(np.abs(table_of(grad).weight).reshape(CLASSES, -1).sum(1))


@every_class_loss
def test_the_loss_is_that_of_the_sampled_table(case):
    # At a low scale every sampled class has a gradient, which shows what the sample was.
    options = {"scale": 2.0} if "scale" in case.hyperparameters else {}
    per_class = {"margin": np.linspace(0.1, 0.5, CLASSES)} if "arcface" in case.name else {}
    value, grad = jax.value_and_grad(case.loss)(
        case.params, EMB, LABELS, jax.random.key(0), sample_rate=0.5, **options, **per_class
    )
    chosen = touched(grad)
    assert len(chosen) == 8
    assert set(LABELS) <= set(chosen)
    table, per_class = jax.tree.map(lambda x: x[chosen] if x.ndim else x, (case.params, per_class))
    expected = case.expected(EMB, chosen.searchsorted(LABELS), params=table, **options, **per_class)
    assert_close(value, expected)


def test_negative_classes_are_drawn_evenly_by_the_key():
    def used(key):
        grad = jax.grad(cfn.cosface_loss)(PROXIES, EMB, LABELS, key, sample_rate=0.5, scale=2.0)
        return (grad.weight != 0).any((1, 2))

    shares = np.mean(jax.device_get(jax.vmap(used)(jax.random.split(jax.random.key(0), 2000))), 0)
    np.testing.assert_allclose(
        shares, np.where(np.isin(range(CLASSES), LABELS), 1, 5 / 13), atol=0.04
    )


def test_bad_input():
    with pytest.raises(ValueError, match="needs a `key`"):
        cfn.arcface_loss(PROXIES, EMB, LABELS, sample_rate=0.5)
    with pytest.raises(ValueError, match="above 0"):
        cfn.arcface_loss(PROXIES, EMB, LABELS, sample_rate=0)
    with pytest.raises(TypeError, match="must be static"):
        jax.jit(cfn.arcface_loss)(PROXIES, EMB, LABELS, sample_rate=0.5)
