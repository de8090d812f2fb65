import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from calibrax_fn._backend.rewriting import with_fast_kernels
from tests.grid import assert_close, assert_same_bits, normal
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

SGD = optax.sgd(0.1)


def in_order(key, labels, *, size, batch_size):
    slots = jnp.arange(-(-size // batch_size) * batch_size).reshape(-1, batch_size)
    return cfn.Batches(slots % size, slots < size)


def test_a_stock_mlp_learns_under_plain_jit_with_one_compilation(compilations):
    optimizer = optax.adam(0.02)
    state = cfn.init_train_state(eqx.nn.MLP(6, 3, 16, 1, key=KEY), None, optimizer, key=KEY)
    train_epoch = jax.jit(cfn.make_train_epoch(cfn.supcon_loss, optimizer, batch_size=16))
    state, first = train_epoch(state, INPUTS, LABELS)
    compilations.clear()
    for _ in range(20):
        state, log = train_epoch(state, INPUTS, LABELS)
    assert not compilations
    assert log["loss"].mean() < 0.7 * first["loss"].mean()
    assert (state.epoch, state.step) == (21, 63)


@pytest.mark.parametrize("group", [1, 4])
def test_an_epoch_equals_a_loop_with_averaged_gradients(group):
    inputs = np.where(np.arange(44)[:, None] == 9, np.nan, INPUTS)
    state = linear_state(SGD)
    train_epoch = cfn.make_train_epoch(cfn.supcon_loss, SGD, 8, group, in_order)
    new, log = train_epoch(state, inputs, LABELS)

    gradient = jax.jit(jax.grad(lambda m, x, y: cfn.supcon_loss(None, jax.vmap(m)(x), y)))
    model, updates = cfn.get_model(state), 0
    for first in range(0, 6, group):
        batches = [slice(8 * b, 8 * b + 8) for b in range(first, min(first + group, 6)) if b != 1]
        if grads := [gradient(model, INPUTS[rows], LABELS[rows]) for rows in batches]:
            model = jax.tree.map(lambda p, *g: p - 0.1 * np.mean(g, 0), model, *grads)
            updates += 1
    assert_close(cfn.get_model(new), model)
    assert new.step == updates
    assert log["skipped"].tolist() == [False, True, False, False, False, False]


def with_where(params, emb, labels, key, *, where, has_aux):
    seen = jnp.zeros(44).at[labels].add(where)
    return emb.sum() * 0, {"seen": seen, "first": labels[0]}


def without_where(params, emb, labels, key, *, has_aux):
    return with_where(params, emb, labels, key, where=1, has_aux=True)


@pytest.mark.parametrize(
    "loss", [with_where, without_where, cfn.combined_loss({"x": without_where})]
)
@pytest.mark.parametrize("batch_size", [8, 64])
def test_the_loss_sees_every_example_once_in_a_new_order(loss, batch_size):
    combined = loss not in (with_where, without_where)
    state = linear_state(SGD, cfn.init_combined({"x": None}) if combined else None)
    train_epoch, prefix = (
        jax.jit(cfn.make_train_epoch(loss, SGD, batch_size)),
        "loss/" + "x/" * combined,
    )
    later, log = train_epoch(state, INPUTS, np.arange(44))
    assert log[prefix + "seen"].sum(0).tolist() == [1] * 44
    assert_same_bits(train_epoch(state, INPUTS, np.arange(44)), (later, log))
    assert (
        train_epoch(later, INPUTS, np.arange(44))[1][prefix + "first"] != log[prefix + "first"]
    ).any()


def test_masked_rows_never_reach_a_loss_without_where():
    labels = np.minimum(np.arange(44), 2)
    train_epoch = cfn.make_train_epoch(without_where, SGD, 12, sampler=cfn.class_balanced(4))
    with pytest.raises(ValueError, match="no keyword `where`"):
        train_epoch(linear_state(SGD), INPUTS, labels)
    assert jax.jit(train_epoch)(linear_state(SGD), INPUTS, labels)[1]["skipped"].all()


def test_too_few_traced_classes_skip_every_batch():
    train_epoch = cfn.make_train_epoch(cfn.supcon_loss, SGD, 20, sampler=cfn.class_balanced(4))
    assert jax.jit(train_epoch)(linear_state(SGD), INPUTS, LABELS)[1]["skipped"].all()


def test_vmap_trains_many_seeds():
    train_epoch = cfn.make_train_epoch(cfn.triplet_loss, SGD, 8, 2, cfn.class_balanced(2))
    keys = jax.random.split(jax.random.key(0), 3)
    states = jax.vmap(lambda key: linear_state(SGD, key=key))(keys)
    together, _ = jax.vmap(train_epoch, (0, None, None))(states, INPUTS, LABELS)
    alone, _ = train_epoch(linear_state(SGD, key=keys[2]), INPUTS, LABELS)
    assert_close(jax.tree.map(lambda x: x[2], together.model), alone.model)


def convolutional(key):
    a, b, c = jax.random.split(key, 3)
    strided = eqx.nn.Conv2d(2, 4, (3, 2), stride=2, padding=1, groups=2, key=a)
    upwards = eqx.nn.ConvTranspose2d(4, 2, 2, dilation=2, key=b)
    nested = eqx.nn.Lambda(jax.checkpoint(jax.jit(lambda x: upwards(x).reshape(2, -1))))
    return eqx.nn.Sequential(
        [strided, nested, eqx.nn.Conv1d(2, 1, 3, key=c), eqx.nn.Lambda(jnp.ravel)]
    )


def test_relaid_convolutions_give_the_same_values_and_gradients():
    arrays, rest = eqx.partition(convolutional(KEY), eqx.is_array)

    @jax.value_and_grad
    def function(both):
        return jnp.square(jax.vmap(eqx.combine(both[0], rest))(both[1])).mean()

    both = arrays, normal(0, 3, 2, 7, 6)
    assert_close(jax.jit(with_fast_kernels(function))(both), jax.jit(function)(both))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((3, 3), (2, 2), "SAME"),
        ((2, 3), (3, 1), ((1, 0), (2, 1))),
        ((6, 6), (1, 1), "SAME"),
    ],
)
@pytest.mark.parametrize(("start", "pick"), [(-np.inf, jax.lax.max), (np.inf, jax.lax.min)])
def test_the_rewritten_gradient_of_pooling_breaks_ties_alike(window, strides, padding, start, pick):
    @jax.grad
    def gradient(x):
        pooled = jax.lax.reduce_window(x, start, pick, window, strides, padding)
        return (pooled * normal(1, *pooled.shape)).sum()

    x, fast = normal(0, 7, 9).round(), jax.jit(with_fast_kernels(gradient))
    assert_close(fast(x), gradient(x))
    assert ('select_and_scatter"' in fast.lower(x).as_text()) == (window == (6, 6))


def test_an_epoch_has_only_channels_last_convolutions_on_the_cpu_and_elsewhere_the_users_own():
    state = cfn.init_train_state(convolutional(KEY), None, SGD, key=KEY)
    traced = jax.jit(cfn.make_train_epoch(cfn.supcon_loss, SGD, 8)).trace(
        state, normal(0, 44, 2, 7, 6), LABELS
    )

    def layouts(platform):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return set(re.findall(r"dim_numbers = (\[.*?\]x\[.*?\]->\[.*?\])", text))

    assert layouts("cpu") == {
        "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]",
        "[b, 0, f]x[0, i, o]->[b, 0, f]",
    }
    assert "[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]" in layouts("cuda")
