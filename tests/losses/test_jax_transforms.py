"""Every loss under every transform, on the blocked path that large batches take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import oracles
from tests.grid import (
    GRID,
    LABELS,
    ONE_OF_EACH_KIND,
    assert_close,
    batch,
    float64,
    normal,
    over,
)

pytestmark = pytest.mark.usefixtures("small_blocks")

EMB, STACKED_LABELS = map(
    np.stack, zip(*(batch(i, np.roll(LABELS, i) % (8 - i)) for i in range(4)))
)


@functools.cache
def differentiated(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def one_by_one(case):
    results = [differentiated(case.loss)(case.params, *b) for b in zip(EMB, STACKED_LABELS)]
    return jax.tree.map(lambda *x: np.stack(x), *results)


def slope(function, x, direction, step=1e-7):
    x = float64(x)
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


@over(GRID, f"{ONE_OF_EACH_KIND} subcenter_arcface")
class TestTransforms:
    def test_jit_and_grad(self, case):
        values, (_, grads) = one_by_one(case)
        assert_close(values, np.array([case.expected(*b) for b in zip(EMB, STACKED_LABELS)]))
        expected = oracles.gradient(lambda x: case.expected(x, LABELS), float64(EMB[0]))
        assert_close(grads[0], expected, 3e-4 if case.name == "gsap" else 1e-4)

    def test_jvp(self, case):
        direction, grad = normal(0, *EMB[0].shape), one_by_one(case)[1][1][0]
        _, tangent = jax.jvp(lambda x: case.loss(case.params, x, LABELS), (EMB[0],), (direction,))
        assert_close(tangent, (grad * direction).sum(), floor=np.abs(grad * direction).sum())

    def test_vmap_over_batches_and_hyperparameters(self, case):
        swept = {k: v * np.linspace(1, 2, 4, dtype="f4") for k, v in case.hyperparameters.items()}

        def loss(emb, labels, options):
            return case.loss(case.params, emb, labels, **options)

        values, grads = jax.vmap(jax.value_and_grad(loss))(EMB, STACKED_LABELS, swept)
        for i, value in enumerate(values):
            options = {k: float(v[i]) for k, v in swept.items()}
            assert_close(value, case.expected(EMB[i], STACKED_LABELS[i], **options))
        assert_close(grads[0], one_by_one(case)[1][1][0], 1e-4)

    def test_pmap(self, case):
        mapped = jax.pmap(jax.value_and_grad(case.loss, (0, 1)), in_axes=(None, 0, 0))
        assert_close(mapped(case.params, EMB, STACKED_LABELS), one_by_one(case), 1e-4)

    def test_shard_map_sums_the_gradient_of_shared_parameters_once(self, case):
        mesh = jax.make_mesh((4,), ("devices",), axis_types=(AxisType.Auto,))

        @jax.shard_map(mesh=mesh, in_specs=(P(), P("devices"), P("devices")), out_specs=P())
        def total(params, emb, labels):
            return jax.lax.psum(case.loss(params, emb[0], labels[0]), "devices")

        value, grads = jax.jit(jax.value_and_grad(total, (0, 1)))(case.params, EMB, STACKED_LABELS)
        values, (by_params, by_emb) = one_by_one(case)
        assert_close(value, values.sum())
        assert_close(grads, (jax.tree.map(lambda g: g.sum(0), by_params), by_emb), 1e-4)

    def test_a_batch_sharded_over_explicit_axes(self, case):
        mesh = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Explicit,))
        emb, labels = jax.device_put((EMB[0], LABELS), NamedSharding(mesh, P("rows")))
        with jax.set_mesh(mesh):
            result = differentiated(case.loss)(case.params, emb, labels)
        assert_close(result, jax.tree.map(lambda x: x[0], one_by_one(case)), 1e-4)

    def test_gradient_through_scan(self, case):
        def total(emb):
            def step(so_far, data):
                return so_far + case.loss(case.params, *data), None

            return jax.lax.scan(step, jnp.zeros(()), (emb, STACKED_LABELS))[0]

        values, (_, grads) = one_by_one(case)
        assert_close(jax.jit(jax.value_and_grad(total))(EMB), (values.sum(), grads), 1e-4)

    def test_export(self, case):
        arguments = case.params, EMB[0], LABELS.astype(np.int32)
        exported = jax.export.export(differentiated(case.loss))(*arguments)
        assert "callback" not in exported.mlir_module()
        exported = jax.export.deserialize(exported.serialize())
        assert_close(exported.call(*arguments), differentiated(case.loss)(*arguments))

    def test_second_derivative_is_right_or_raises(self, case):
        # A batch with no triplet so near the semihard boundary that the differences step over it.
        emb, (u, v) = batch(1)[0], normal(1, 2, *EMB[0].shape)

        def along_u(x):
            return (jax.grad(case.loss, 1)(case.params, x, LABELS) * u).sum()

        def through_scan(x):
            def total(xs):
                return jax.lax.map(lambda x: case.loss(case.params, x, LABELS), xs).sum()

            return (jax.grad(total)(x[None])[0] * u).sum()

        if case.name == "gsap":
            with pytest.raises(NotImplementedError):
                jax.jit(jax.jacfwd(through_scan))(emb)
            for second in (jax.grad(along_u), jax.jacfwd(along_u)):
                with pytest.raises(NotImplementedError, match="first derivative only"):
                    jax.jit(second)(emb)
            return

        loss = oracles.holding(lambda y: case.expected(y, LABELS), float64(emb))

        def expected(x):
            return slope(loss, x, float64(u), 1e-5)

        for first in (along_u, through_scan):
            second = jax.jit(lambda x, first=first: jax.jvp(first, (x,), (v,))[1])(emb)
            assert_close(second, slope(expected, emb, float64(v), 1e-5), 1e-3)


@over((case for case in GRID if case.takes("sample_rate") and case.has_rows), "sphereface softmax")
def test_a_table_that_is_walked_in_runs_of_classes(case):
    # 19 classes leave the last run short.
    params = jax.tree.map(lambda x: normal(7, 19, *x.shape[1:]) if x.ndim else x, case.params)
    emb, labels, where = EMB[0], 18 - 2 * LABELS, np.arange(len(LABELS)) != 3
    shared = {"label_smoothing": 0.1, "class_weights": np.linspace(0, 3, 19, dtype="f4")}
    options = shared if case.takes("label_smoothing") else {}

    def expected(emb, params, reduction="mean"):
        return case.expected(emb[where], labels[where], reduction, params, **options)

    loss = functools.partial(case.loss, labels=labels, where=where, **options)
    value, (by_params, by_emb) = jax.value_and_grad(loss, (0, 1))(params, emb)
    assert_close(value, expected(emb, params))
    assert_close(loss(params, emb, reduction="none")[where], expected(emb, params, "none"))
    assert_close(by_emb, oracles.gradient(lambda x: expected(x, params), float64(emb)), 1e-4)
    (weight, *rest), structure = jax.tree.flatten(params)  # The table is the first leaf.
    by_weight = oracles.gradient(
        lambda w: expected(emb, structure.unflatten([w, *rest])), float64(weight)
    )
    assert_close(jax.tree.leaves(by_params)[0], by_weight, 1e-4)


@over((case for case in GRID if case.has_rows), ONE_OF_EACH_KIND)
def test_gradient_of_weighted_rows(case):
    weights = normal(2, len(LABELS))

    def weighted(x):
        return (case.loss(case.params, x, LABELS, reduction="none") * weights).sum()

    expected = oracles.gradient(
        lambda x: case.expected(x, LABELS, "none") @ weights, float64(EMB[0])
    )
    assert_close(jax.jit(jax.grad(weighted))(EMB[0]), expected, 1e-4)


@over((case for case in GRID if case.formula), ONE_OF_EACH_KIND)
def test_twin_in_blocks_under_vmap_and_shard_map(case):
    scores, positive = 0.02 * normal(3, 8, 7, 5), normal(4, 7, 5) > 0.3
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(AxisType.Auto,))
    mapped = jax.vmap(lambda s: case.twin(case.params, s, positive))
    values = jax.jit(
        jax.shard_map(mapped, mesh=mesh, in_specs=P("devices"), out_specs=P("devices"))
    )
    terms = (case.formula(float64(case.params), s, positive, ~positive) for s in float64(scores))
    assert_close(values(scores), np.array([oracles.reduce(t, "mean", 7) for t in terms]))
