"""Under `jax.disable_jit` values are concrete, and `jax_debug_nans` flags only real NaNs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import GRID, assert_close, batch, normal, over
from tests.training.runs import KEY

SGD = optax.sgd(0.1)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}])
def test_a_cnn_trains_with_a_loss_that_sees_concrete_values(options):
    seen = []

    def loss(params, emb, labels, key):
        seen.append(isinstance(labels, jax.core.Tracer))
        return cfn.supcon_loss(None, emb, labels)

    layers = [eqx.nn.Conv2d(1, 2, 2, key=KEY), eqx.nn.MaxPool2d(2), eqx.nn.Lambda(jnp.ravel)]
    state = cfn.init_train_state(eqx.nn.Sequential(layers), None, SGD, key=KEY)
    run = (
        cfn.make_train_epoch(loss, SGD, 4, **options),
        state,
        normal(0, 8, 1, 4, 4),
        np.arange(8) % 2,
    )
    with jax.disable_jit(), jax.debug_nans(True):
        eager = cfn.fit(*run, 1)[0]
    assert seen == [False] * 2
    with jax.debug_nans(True):
        assert_close(cfn.fit(*run, 1)[0].model, eager.model)


@over(GRID, "supcon triplet")
def test_clean_data_is_not_flagged(case):
    emb, labels = batch()
    with jax.disable_jit(), jax.debug_nans(True):
        grad = jax.grad(case.loss, 1)(case.params, emb, labels, where=labels != 7)
    assert np.isfinite(grad).all()


def test_a_real_nan_is_flagged():
    with jax.disable_jit(), jax.debug_nans(True), pytest.raises(FloatingPointError):
        cfn.supcon_loss(None, batch()[0] * np.inf, batch()[1])
