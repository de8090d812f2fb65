import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calibrax_fn as cfn
from calibrax_fn._backend.threads import in_threads


def mesh(kind=jax.sharding.AxisType.Auto):
    return jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,)))


def observed(_):
    return dict(jax.config.values), jax.sharding.get_mesh(), jnp.ones(2).sharding


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.default_device(jax.devices()[1]),
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: jax.enable_x64(True),
        jax.disable_jit,
        lambda: jax.debug_nans(True),
        lambda: jax.numpy_dtype_promotion("standard"),
        lambda: jax.numpy_rank_promotion("allow"),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.transfer_guard_device_to_host("disallow"),
        mesh,
    ],
)
def test_workers_have_the_callers_settings(setting):
    usual = observed(None)
    with setting():
        assert list(in_threads(observed, range(3), 2)) == [observed(None)] * 3 != [usual] * 3


def test_workers_can_start_under_tracing():
    for context in (contextlib.nullcontext, mesh):
        with context():
            total = jax.jit(lambda x: x + sum(in_threads(abs, [-1, 2], 2)))(1)
        assert total == 4


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_callers_mesh_leaves_the_metrics_as_they_are(kind):
    emb, labels = jax.random.normal(jax.random.key(0), (12, 3)), np.arange(12) // 3
    expected = cfn.retrieval_metrics(emb, labels)
    with mesh(kind):
        assert cfn.retrieval_metrics(emb, labels) == expected
