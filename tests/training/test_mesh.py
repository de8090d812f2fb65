import os
import re
from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import (
    CASE,
    CLASSES,
    GRID,
    ONE_OF_EACH_KIND,
    assert_close,
    assert_same_bits,
    batch,
    over,
)
from tests.training import runs
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

SGD = optax.sgd(0.1)
MINED = CASE["triplet"]._replace(name="mined")


def mesh_of(*shape):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], devices=jax.devices()[: np.prod(shape)])


@over([*GRID, MINED], f"{ONE_OF_EACH_KIND} mined proxy_anchor")
def test_four_devices_give_the_update_of_one_and_each_scores_its_share(case):
    loss = cfn.mined_loss(cfn.triplet_loss, cfn.mine_semihard) if case is MINED else case.loss
    inputs, labels = batch(0, np.random.default_rng(0).integers(9, size=28))
    state = cfn.init_train_state(eqx.nn.Linear(5, 5, key=KEY), case.params, SGD, key=KEY)
    one = cfn.make_train_step(loss, SGD)(state, inputs, labels)[0]
    step = cfn.make_train_step(loss, SGD, mesh=mesh_of(4), shard_classes=True)
    program = jax.jit(step).lower(state, inputs, labels).compile()
    four = program(state, inputs, labels)[0]
    moves = [
        jax.tree.map(np.subtract, (s.model, s.loss_params), (state.model, state.loss_params))
        for s in (four, one)
    ]
    assert_close(*moves, 1e-4)
    shapes = set(re.findall(r"f32\[(\d+,\d+)\]", program.as_text()))
    assert not shapes & {"28,28", f"28,{CLASSES}", f"{CLASSES},28"}
    # The first has a matrix of classes, half as large, and the second none.
    shares = {"n_pairs": {"4,14"}, "vicreg": {"7,3"}}
    assert shapes & shares.get(case.name, {"7,28", f"28,{CLASSES // 4}", f"{CLASSES // 4},28"})


@pytest.mark.optimised
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 4}], ids=["batchnorm", "cached"])
def test_epochs_on_a_mesh_of_two_axes_in_memory_and_streamed(options, compilations):
    norm = eqx.nn.LayerNorm(8) if options else None
    model, model_state = eqx.nn.make_with_state(partial(runs.stateful, norm=norm))(KEY)
    params = cfn.init_memory_bank(12, 3)
    state = cfn.init_train_state(model, params, SGD, key=KEY, model_state=model_state)
    loss = cfn.memory_bank_loss(cfn.supcon_loss)
    make = partial(cfn.make_train_epoch, loss, SGD, 8, 2, augment=runs.jitter, **options)
    train_epoch = make(mesh=mesh_of(2, 2))
    one, four = make()(state, INPUTS, LABELS)[0], train_epoch(state, INPUTS, LABELS)[0]
    assert_close(*[(s.model, s.model_state, s.loss_params.embeddings) for s in (four, one)], 1e-4)
    assert_close(cfn.embed(four, INPUTS, batch_size=10), cfn.embed(one, INPUTS), 1e-4)
    streamed = train_epoch(state, cfn.stream(INPUTS, chunk_bytes=1), LABELS)[0]
    assert_close(streamed.model, four.model)
    # With the flags for quick compilation, XLA rounds the two cached programs differently.
    if not (options and os.environ["XLA_FLAGS"]):
        assert_same_bits(streamed, four)
    train_epoch(four, INPUTS, LABELS)
    compilations.clear()
    train_epoch(four, INPUTS, LABELS)
    assert not compilations


def test_sharded_proxies_and_their_moments_load_on_another_number_of_devices(tmp_path):
    adam = optax.adam(0.1)
    start = linear_state(adam, cfn.init_proxies(8, 3, key=KEY))

    def on(devices):
        return cfn.make_train_epoch(
            cfn.cosface_loss, adam, 8, mesh=mesh_of(devices), shard_classes=True
        )

    def tables(state):
        leaves = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 3]
        return [leaf.addressable_shards[0].data.shape for leaf in leaves]

    four, _ = cfn.fit(on(4), start, INPUTS, LABELS, 1, checkpoint_dir=tmp_path)
    two, _ = cfn.fit(on(2), start, INPUTS, LABELS, 1, checkpoint_dir=tmp_path)
    one = cfn.load_checkpoint(cfn.latest_checkpoint(tmp_path), like=start)
    assert [tables(s) for s in (four, two, one)] == [[(n, 1, 3)] * 3 for n in (2, 4, 8)]
    assert_same_bits(two, four)
    assert_same_bits(one, four)


def test_what_the_devices_cannot_share_is_refused():
    with pytest.raises(ValueError, match="4 devices must divide `batch_size`"):
        cfn.make_train_epoch(cfn.supcon_loss, SGD, 10, mesh=mesh_of(4))
    with pytest.raises(ValueError, match="needs a `mesh`"):
        cfn.make_train_step(cfn.cosface_loss, SGD, shard_classes=True)
    step = cfn.make_train_step(cfn.cosface_loss, SGD, mesh=mesh_of(4), shard_classes=True)
    with pytest.raises(ValueError, match="classes, 5, to be a multiple"):
        step(linear_state(SGD, cfn.init_proxies(5, 3, key=KEY)), INPUTS, LABELS)


def test_under_the_users_own_set_mesh(tmp_path):
    mesh = mesh_of(2)
    train_epoch, start = cfn.make_train_epoch(cfn.supcon_loss, SGD, 8, mesh=mesh), linear_state(SGD)
    expected = cfn.fit(train_epoch, start, INPUTS, LABELS, 2)[0]
    with jax.set_mesh(mesh):
        jitted = jax.jit(train_epoch)
        results = [jitted(jitted(start, INPUTS, LABELS)[0], INPUTS, LABELS)[0]]
        cfn.fit(train_epoch, start, INPUTS, LABELS, 1, checkpoint_dir=tmp_path)
        results += cfn.fit(
            train_epoch, start, cfn.stream(INPUTS), LABELS, 2, checkpoint_dir=tmp_path
        )[:1]
    for result in results:
        assert_close(result.model, expected.model)


def test_arrays_sharded_by_the_user_can_be_embedded_and_scored():
    sharded = jax.device_put(INPUTS, jax.NamedSharding(mesh_of(4), jax.P("a")))
    assert_close(cfn.embed(linear_state(SGD), sharded), cfn.embed(linear_state(SGD), INPUTS))
    assert cfn.retrieval_metrics(sharded, LABELS) == cfn.retrieval_metrics(INPUTS, LABELS)
    assert (
        cfn.predict(cfn.build_gallery(sharded, LABELS), sharded).labels.tolist() == LABELS.tolist()
    )


@pytest.mark.slow
def test_a_wrapper_may_compute_on_the_data_under_the_callers_mesh():
    mesh, sgd = jax.make_mesh((4,), ("data",)), optax.sgd(0.1)
    train_epoch = cfn.make_train_epoch(cfn.supcon_loss, sgd, 16, mesh=mesh)
    state = linear_state(sgd)
    expected = train_epoch(state, 2 * INPUTS, LABELS)[0]
    with jax.set_mesh(mesh):
        trained = cfn.fit(lambda s, x, y: train_epoch(s, 2 * x, y), state, INPUTS, LABELS, 1)[0]
    np.testing.assert_array_equal(trained.model.weight, expected.model.weight)
