import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import GRID, assert_close, assert_same_bits, batch, over
from tests.training.runs import INPUTS, KEY, LABELS, linear_state, stateful


def moved(before, after):
    return [bool((a != b).any()) for a, b in zip(*map(jax.tree.leaves, (before, after)))]


@over(case for case in GRID if any(jax.tree.leaves(cfn.trainable_mask(case.params))))
def test_one_step_is_gradient_descent_on_model_and_loss(case):
    (inputs, labels), model = batch(), eqx.nn.Linear(5, 5, key=KEY)
    state = cfn.init_train_state(model, case.params, optax.sgd(0.1), key=KEY)
    new, log = cfn.make_train_step(case.loss, optax.sgd(0.1))(state, inputs, labels)
    start = model, case.params
    value, grads = jax.jit(
        jax.value_and_grad(lambda both: case.loss(both[1], jax.vmap(both[0])(inputs), labels))
    )(start)
    trained = cfn.get_model(new), new.loss_params
    descended = jax.tree.map(lambda p, g: p - 0.1 * g, start, grads)
    # A loss's state moves by a rule of its own.
    weights = (eqx.filter(tree, cfn.trainable_mask(start)) for tree in (trained, descended))
    assert_close(log["loss"], value)
    assert_close(*weights)
    assert all(moved(start, trained))
    assert_close(log["grad_norm"], np.linalg.norm(np.concatenate(jax.tree.leaves(grads), None)))


def test_the_trainer_carries_a_running_histogram_on():
    (inputs, labels), optimizer = batch(), optax.adamw(0.1)
    state = cfn.init_train_state(
        eqx.nn.Identity(), cfn.init_running_histogram(), optimizer, key=KEY
    )
    step, params = cfn.make_train_step(cfn.dynamic_soft_margin_loss, optimizer), state.loss_params
    for x in (inputs, inputs**2):
        state, _ = step(state, x, labels)
        params = cfn.dynamic_soft_margin_loss(params, x, labels, has_aux=True)[1]["params"]
    assert_close((state.loss_params, state.loss_params.mass.sum()), (params, 1))


def test_frozen_parts_keep_every_bit_and_cost_no_optimiser_state():
    def build(key):
        return eqx.nn.Sequential([stateful(key), eqx.nn.BatchNorm(3, "batch", mode="batch")])

    model, model_state = eqx.nn.make_with_state(build)(KEY)
    model = eqx.tree_at(lambda m: m.layers[0], model, replace_fn=cfn.freeze)
    parts = {"cos": cfn.freeze(cfn.init_proxies(4, 3, key=KEY))}
    params = cfn.init_combined(parts | {"sig": cfn.init_logit_scale(learnable=False)})
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    state = cfn.init_train_state(model, params, optimizer, key=KEY, model_state=model_state)
    step = cfn.make_train_step(
        cfn.combined_loss({"cos": cfn.cosface_loss, "sig": cfn.siglip_loss}), optimizer
    )
    new, _ = step(state, INPUTS, LABELS)
    assert moved(state.model, new.model) == [False] * 6 + [True] * 2
    assert moved(state.model_state, new.model_state) == [False] * 3 + [True] * 3
    assert_same_bits(new.loss_params, state.loss_params)
    assert new.loss_params.weights["cos"] == 1
    assert new.loss_params.parts["sig"].bias == -10
    assert sum(leaf.size for leaf in jax.tree.leaves(new.opt_state)) == 1 + 2 * 6


def test_a_separate_rate_for_the_proxies():
    rates = {"a": optax.sgd(0.0), "b": optax.adam(0.1)}
    optimizer = optax.partition(rates, {"model": "a", "loss": "b"})
    state = linear_state(optimizer, cfn.init_proxies(4, 3, key=KEY))
    new, _ = cfn.make_train_step(cfn.cosface_loss, optimizer)(state, INPUTS, LABELS)
    assert moved((state.model, state.loss_params), (new.model, new.loss_params)) == [0, 0, 1]


def test_a_batch_that_is_not_finite_changes_only_the_key():
    model, model_state = eqx.nn.make_with_state(stateful)(KEY)
    optimizer = optax.adamw(0.1)
    state = cfn.init_train_state(model, None, optimizer, key=KEY, model_state=model_state)
    spoiled = np.where(np.arange(44)[:, None] == 5, np.nan, INPUTS)
    new, log = cfn.make_train_step(cfn.supcon_loss, optimizer)(state, spoiled, LABELS)
    assert log["skipped"]
    assert (new.key != state.key).any()
    assert_same_bits(eqx.tree_at(lambda s: s.key, new, state.key), state)


def test_a_masked_input_may_hold_anything():
    step, where = cfn.make_train_step(cfn.supcon_loss, optax.sgd(1)), np.arange(44) != 5
    spoiled, start = np.where(where[:, None], INPUTS, np.nan), linear_state(optax.sgd(1))
    expected = step(start, INPUTS[where], LABELS[where])[0]
    assert_close(step(start, spoiled, LABELS, where=where)[0].model, expected.model)


def test_aux_is_logged_and_renews_untrained_state():
    def counting(params, emb, labels, key, *, has_aux=False):
        value = params["weight"] * jnp.square(emb).mean()
        return value, {"rows": len(emb), "params": params | {"seen": params["seen"] + len(emb)}}

    own = {"weight": jnp.ones(()), "seen": cfn.as_state(0.0)}
    state = linear_state(optax.sgd(0.1), cfn.init_combined({"own": own}))
    step = cfn.make_train_step(cfn.combined_loss({"own": counting}), optax.sgd(0.1))
    state, _ = step(state, INPUTS, LABELS)
    state, log = step(state, INPUTS, LABELS, where=np.arange(44) < 10)
    assert set(log) == {"loss", "grad_norm", "skipped", "loss/own", "loss/own/rows"}
    assert log["loss/own/rows"] == 10
    assert state.loss_params.parts["own"]["seen"].value == 54
    assert state.loss_params.parts["own"]["weight"] < 1


def test_pytrees_of_data_through_apply():
    def apply(model, model_state, batch, key, *, inference):
        return {k: model["act"](x @ model["w"]) for k, x in batch.items()}, model_state + 1

    def two_towers(params, emb, labels, key):
        similarity = cfn.cosine_similarity(emb["a"], emb["b"])
        return cfn.ntxent_from_similarity(
            None, similarity, labels["y"][:, None] == labels["y"][None]
        )

    model, inputs = {"w": INPUTS[:6, :3], "act": jnp.tanh}, {"a": INPUTS, "b": INPUTS[::-1]}
    key = jax.random.PRNGKey(0)
    state = cfn.init_train_state(
        model, None, optax.sgd(0.1), key=key, model_state=jnp.array(0), apply=apply
    )
    state, _ = cfn.make_train_step(two_towers, optax.sgd(0.1))(state, inputs, {"y": LABELS})
    assert cfn.get_model_state(state) == 1
    expected = apply(cfn.get_model(state), 0, inputs, key, inference=True)[0]
    assert_close(cfn.embed(state, inputs, batch_size=16), expected)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_embedding_with_untrained_batchnorm(mode):
    def build():
        return eqx.nn.Sequential([eqx.nn.BatchNorm(6, "batch", mode=mode), eqx.nn.Dropout(0.5)])

    model, model_state = eqx.nn.make_with_state(build)()
    state = cfn.init_train_state(model, None, optax.sgd(1), key=KEY, model_state=model_state)
    emb = np.asarray(cfn.embed(state, INPUTS, batch_size=5))
    assert np.isfinite(emb).all()
    assert_close(cfn.normalize(emb), cfn.normalize(INPUTS))
    assert cfn.embed(state, INPUTS[:0]).shape == (0, 6)
    with pytest.raises(ValueError, match="make_with_state"):
        cfn.init_train_state(build(), None, optax.sgd(1), key=KEY)


class Switched(eqx.Module):
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout

    def __call__(self, x, state, *, key, inference=False):
        x, state = self.norm(x, state, inference=inference)
        return self.drop(x, key=key, inference=inference), state


def test_a_model_that_switches_its_own_layers():
    def build():
        return Switched(eqx.nn.BatchNorm(6, "batch", mode="batch"), eqx.nn.Dropout(0.5))

    model, model_state = eqx.nn.make_with_state(build)()
    model = eqx.tree_at(lambda m: m.norm, model, replace_fn=cfn.freeze)
    state = cfn.init_train_state(model, None, optax.sgd(1), key=KEY, model_state=model_state)
    new, _ = cfn.make_train_step(cfn.supcon_loss, optax.sgd(1))(state, INPUTS, LABELS)
    assert_same_bits(new.model_state, state.model_state)
    assert_close(cfn.embed(new, INPUTS), INPUTS)


def test_a_bank_fills_unless_frozen_and_is_never_silently_dropped():
    loss, optimizer = cfn.memory_bank_loss(cfn.supcon_loss), optax.MultiSteps(optax.sgd(1), 2)

    def filled(loss, bank):
        new, _ = cfn.make_train_step(loss, optimizer)(linear_state(optimizer, bank), INPUTS, LABELS)
        return cfn.unfreeze(new.loss_params).filled.sum()

    assert filled(jax.jit(loss), cfn.init_memory_bank(8, 3)) == 8
    assert filled(loss, cfn.freeze(cfn.init_memory_bank(8, 3))) == 0
    with pytest.raises(ValueError, match="would never advance"):
        filled(lambda *arguments: loss(*arguments), cfn.init_memory_bank(8, 3))
