"""Gradient caching and mixed precision."""

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_close
from tests.training.runs import INPUTS, KEY, LABELS, stateful

SGD = optax.sgd(1.0)


def update(state, loss, **options):
    new, log = cfn.make_train_step(loss, SGD, **options)(state, INPUTS, LABELS)
    assert not log["skipped"]
    before, after = ((s.model, s.loss_params) for s in (state, new))
    return new, jax.flatten_util.ravel_pytree(jax.tree.map(jnp.subtract, after, before))[0]


def with_batchnorm(mode="batch", frozen=False):
    def build():
        return stateful(KEY, eqx.nn.BatchNorm(8, "batch", mode=mode))

    model, model_state = eqx.nn.make_with_state(build)()
    if frozen:
        model = eqx.tree_at(lambda m: m.layers[1], model, replace_fn=cfn.freeze)
    return cfn.init_train_state(
        model, cfn.init_logit_scale(), SGD, key=KEY, model_state=model_state
    )


@pytest.mark.parametrize("micro_batch_size", [1, 10])
def test_cached_gradients_equal_uncached_with_dropout_a_ragged_end_and_a_learned_scale(
    micro_batch_size,
):
    state = with_batchnorm(frozen=True)
    cached = update(state, cfn.siglip_loss, micro_batch_size=micro_batch_size)[1]
    assert_close(cached, update(state, cfn.siglip_loss)[1])


def test_caching_refuses_what_looks_at_the_whole_batch():
    with pytest.raises(ValueError, match=r"statistics over the batch.*GroupNorm"):
        update(with_batchnorm(), cfn.siglip_loss, micro_batch_size=10)

    def apply(model, model_state, batch, key, *, inference):
        return batch @ model, model_state + batch.mean()

    state = cfn.init_train_state(
        np.eye(6), None, SGD, key=KEY, model_state=jnp.zeros(()), apply=apply
    )
    with pytest.raises(ValueError, match="updates its state"):
        update(state, cfn.supcon_loss, micro_batch_size=10)
    state = eqx.tree_at(lambda s: s.model_state, state, replace_fn=cfn.freeze)
    assert_close(
        update(state, cfn.supcon_loss, micro_batch_size=10)[1], update(state, cfn.supcon_loss)[1]
    )


def test_caching_holds_the_activations_of_one_micro_batch():
    state = cfn.init_train_state(eqx.nn.MLP(6, 4, 128, 24, key=KEY), None, SGD, key=KEY)
    data = np.zeros((1024, 6), "f4"), np.zeros(1024, int)

    def memory(**options):
        step = jax.jit(cfn.make_train_step(lambda _, emb, *__: emb.var(), SGD, **options))
        return step.lower(state, *data).compile().memory_analysis().temp_size_in_bytes

    assert memory(micro_batch_size=32) < memory() / 3


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_a_bfloat16_model_with_float32_parameters_statistics_and_loss(mode):
    def loss(params, emb, labels, key):
        assert emb.dtype == np.float32
        return cfn.siglip_loss(params, emb, labels)

    state = with_batchnorm(mode)
    (half, half_step), (full, full_step) = (
        update(state, loss, compute_dtype=d) for d in (jnp.bfloat16, None)
    )
    assert [x.dtype for x in jax.tree.leaves(half)] == [x.dtype for x in jax.tree.leaves(state)]
    assert 1e-4 < np.linalg.norm(half_step - full_step) / np.linalg.norm(full_step) < 0.05
    floats = [eqx.filter(s.model_state, eqx.is_inexact_array) for s in (half, full)]
    assert_close(*floats, 0.02)
    assert_close(cfn.embed(full, INPUTS, compute_dtype="bfloat16"), cfn.embed(full, INPUTS), 0.03)
    with pytest.raises(ValueError, match="loss scaling"):
        cfn.make_train_step(loss, SGD, compute_dtype=jnp.float16)


def test_float32_made_inside_a_bfloat16_model_is_explained():
    model = eqx.nn.Sequential([eqx.nn.Lambda(lambda x: x / 255), eqx.nn.Conv1d(1, 1, 2, key=KEY)])
    state = cfn.init_train_state(model, None, SGD, key=KEY)
    with pytest.raises(TypeError, match="pixels / 255"):
        cfn.embed(state, np.ones((2, 1, 4), np.uint8), compute_dtype="bfloat16")
