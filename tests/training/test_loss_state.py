import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

ADAMW = optax.adamw(0.1)


def counting(params, emb, labels, key, *, has_aux=False):
    return jnp.square(emb).mean(), {"params": params | {"count": params["count"] + 1}}


def after_an_epoch(loss, params):
    train_epoch = cfn.make_train_epoch(loss, ADAMW, 16)
    return train_epoch(linear_state(ADAMW, params), INPUTS, LABELS)[0].loss_params


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (cfn.as_state(0), 3),
        (cfn.as_state(0.0), 3),
        (jnp.array(0), 3),
        (cfn.freeze(cfn.as_state(0)), 0),
    ],
)
def test_state_advances_unless_it_is_frozen(count, expected):
    params = {"count": count, "name": "constant", "table": cfn.freeze(jnp.ones(2))}
    assert jax.tree.leaves(after_an_epoch(counting, params)["count"]) == [expected]


@pytest.mark.parametrize("count", [0, 0.0, jnp.array(0.0), cfn.freeze(jnp.array(0))])
def test_a_new_value_that_would_be_lost_is_refused(count):
    with pytest.raises(ValueError, match=r"params\['count'\].*as_state"):
        after_an_epoch(counting, {"count": count})


def test_parameters_that_pass_through_jit_count_as_unchanged():
    def outer(params, emb, labels, key, *, has_aux):
        return jax.jit(lambda p: counting(p, emb * p["scale"], labels, key))(params)

    params = after_an_epoch(outer, {"count": cfn.as_state(0), "scale": jnp.ones(())})
    assert (params["count"].value, params["scale"] < 1) == (3, True)


def test_a_frozen_histogram_or_bank_stays_in_the_trainer_and_in_a_loop_of_ones_own():
    losses = {"soft": cfn.dynamic_soft_margin_loss, "bank": cfn.memory_bank_loss(cfn.supcon_loss)}
    parts = {"soft": cfn.init_running_histogram(), "bank": cfn.init_memory_bank(8, 3)}
    parts = {name: cfn.freeze(part) for name, part in parts.items()}
    losses["both"], parts["both"] = cfn.combined_loss(dict(losses)), cfn.init_combined(dict(parts))
    for name, params in parts.items():
        aux = losses[name](params, INPUTS[:, :3], LABELS, has_aux=True)[1]
        assert_same_bits(aux["params"], params)
    assert_same_bits(after_an_epoch(losses["both"], parts["both"]), parts["both"])


def test_state_behind_a_wrapper_that_drops_it_is_refused():
    with pytest.raises(ValueError, match=r"params\.mass.*never advance"):
        after_an_epoch(lambda *a: cfn.dynamic_soft_margin_loss(*a), cfn.init_running_histogram())


def test_a_python_counter_in_the_models_state_is_refused():
    def apply(model, count, batch, key, *, inference):
        return jax.vmap(model)(batch), count + 1

    model = eqx.nn.Linear(6, 3, key=KEY)
    state = cfn.init_train_state(model, None, ADAMW, key=KEY, model_state=0, apply=apply)
    with pytest.raises(ValueError, match=r"jnp\.array\(0\)"):
        cfn.make_train_step(cfn.supcon_loss, ADAMW)(state, INPUTS, LABELS)
