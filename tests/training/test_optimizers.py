import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.contrib.sam(SGD, SGD), "sam"),
        (optax.lookahead(SGD, 2, 0.5), "lookahead"),
        (optax.lbfgs(), "lbfgs"),
        (optax.chain(optax.clip(1), optax.contrib.schedule_free_adamw()), "schedule_free"),
        (optax.contrib.sophia(0.1), "sophia"),
    ],
)
def test_an_optimiser_that_needs_more_is_refused_by_name(optimizer, name):
    state = linear_state(optimizer)
    with pytest.raises(ValueError, match=name):
        cfn.fit(cfn.make_train_epoch(cfn.supcon_loss, optimizer), state, INPUTS, LABELS, 0)
    with pytest.raises(ValueError, match=name):
        cfn.make_train_step(cfn.supcon_loss, optimizer)(state, INPUTS, LABELS)


def cast(model, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, model)


@pytest.mark.optimised
def test_weights_in_bfloat16_train_as_in_float32():
    start, adam = cast(eqx.nn.Linear(6, 32, key=KEY), jnp.bfloat16), optax.adam(2e-5)

    def trained(model):
        state = cfn.init_train_state(model, None, adam, key=KEY)
        return cfn.fit(cfn.make_train_epoch(cfn.supcon_loss, adam, 11), state, INPUTS, LABELS, 60)[
            0
        ]

    half, full = trained(start), trained(cast(start, jnp.float32))
    assert half.model.weight.dtype == jnp.bfloat16
    first, rounded = (np.asarray(m.weight, "f4") for m in (start, half.model))
    moves = rounded + half.remainders["model"].weight - first, full.model.weight - first
    assert np.linalg.norm(moves[0] - moves[1]) < 0.02 * np.linalg.norm(moves[1])
    assert (rounded != first).mean() > 0.8


def test_weights_that_would_not_train_are_refused():
    step, model = cfn.make_train_step(cfn.supcon_loss, SGD), eqx.nn.Linear(6, 3, key=KEY)
    with pytest.raises(ValueError, match="compute_dtype"):
        step(cfn.init_train_state(cast(model, jnp.float16), None, SGD, key=KEY), INPUTS, LABELS)
    late = eqx.tree_at(lambda s: s.model, linear_state(SGD), cast(model, jnp.bfloat16))
    with pytest.raises(ValueError, match="before `init_train_state`"):
        step(late, INPUTS, LABELS)
