from functools import partial, wraps

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

SGD = optax.sgd(0.1)
TRAIN_EPOCH = cfn.make_train_epoch(cfn.supcon_loss, SGD, 16)


def fit(epochs, scores=None, **options):
    if scores:
        options["epoch_callback"] = lambda _, metrics: {"score": scores[metrics["epoch"] - 1]}
        options.setdefault("mode", "max")
    return cfn.fit(TRAIN_EPOCH, linear_state(SGD), INPUTS, LABELS, epochs=epochs, **options)


def saved(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_history_holds_the_mean_loss_and_the_callbacks_metrics():
    state, history = fit(2, epoch_callback=lambda state, _: {"step": state.step, "pair": (1, 2)})
    first, log = TRAIN_EPOCH(linear_state(SGD), INPUTS, LABELS)
    assert_same_bits(state, TRAIN_EPOCH(first, INPUTS, LABELS)[0])
    loss = pytest.approx(float(log["loss"].mean()))
    assert history[0].pop("grad_norm") == pytest.approx(float(log["grad_norm"].mean()))
    assert history[0] == {"epoch": 1, "loss": loss, "skipped": 0, "step": 3, "pair": [1, 2]}


def test_a_stop_survives_a_resume(tmp_path):
    state, history = fit(
        5, checkpoint_dir=tmp_path, epoch_callback=lambda s, _: {"stop": s.epoch == 2}
    )
    again, same_history = fit(9, checkpoint_dir=tmp_path)
    assert (again.epoch, same_history) == (2, history)
    assert_same_bits(again, state)


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_patience_counts_across_a_resume(tmp_path, mode, sign):
    scores = [sign * s for s in (1, 3, 3, -np.inf, 2, 9)]
    options = {"checkpoint_dir": tmp_path, "monitor": "score", "mode": mode, "patience": 3}
    fit(3, scores, keep_last=1, **options)
    _, history = fit(6, scores, keep_last=1, **options)
    assert [entry["best"] for entry in history] == [True, True, False, False, False]
    assert saved(tmp_path) == ["epoch-000002", "epoch-000005"]
    assert cfn.load_checkpoint(cfn.best_checkpoint(tmp_path), like=linear_state(SGD)).epoch == 2


def test_checkpoint_every_still_saves_the_best_and_the_last(tmp_path):
    fit(
        5,
        [2, 1, 1, 1, 1],
        checkpoint_dir=tmp_path,
        monitor="score",
        checkpoint_every=3,
        keep_last=None,
    )
    assert saved(tmp_path) == ["epoch-000001", "epoch-000003", "epoch-000005"]


def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(tmp_path):
    whole, _ = fit(3, checkpoint_dir=tmp_path)
    (tmp_path / "epoch-000003" / "calibrax_fn.json").write_text("{")
    with pytest.warns(UserWarning, match="damaged.*Using epoch-000002"):
        resumed, _ = fit(3, checkpoint_dir=tmp_path)
    assert_same_bits(resumed, whole)
    for manifest in tmp_path.glob("*/calibrax_fn.json"):
        manifest.unlink()
    with pytest.raises(cfn.CheckpointError, match=r"No checkpoint .* is whole"):
        fit(3, checkpoint_dir=tmp_path)


def test_nothing_that_is_not_ours_is_deleted(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(cfn.CheckpointError, match=r"other files, such as 'thesis\.tex'"):
        fit(1, checkpoint_dir=tmp_path)
    run = tmp_path / "run"
    fit(1, checkpoint_dir=run)
    notes = [run / "notes.txt", run / "epoch-000001" / "plot.png"]
    for note in notes:
        note.touch()
    fit(4, checkpoint_dir=run)
    assert all(note.exists() for note in notes)
    other = linear_state(SGD, cfn.init_logit_scale())
    with pytest.raises(cfn.CheckpointError, match=r"another model.*log_scale"):
        cfn.fit(
            cfn.make_train_epoch(cfn.siglip_loss, SGD), other, INPUTS, LABELS, checkpoint_dir=run
        )
    with pytest.raises(ValueError, match="already at epoch 4"):
        fit(2, checkpoint_dir=run)


MINED = cfn.mined_loss(cfn.triplet_loss, partial(cfn.mine_semihard, max_positives=2))


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "filter_jit": eqx.filter_jit,
    "own": lambda f: lambda *arguments: jax.jit(f)(*arguments),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.where(np.arange(44) == 40, 4, LABELS)}, "Label 4 .* 4 classes"),
        ({"labels": LABELS - 1}, "Label -1 .* 4 classes"),
        ({"labels": LABELS * 2**32}, "32 bits"),
        ({"labels": LABELS.astype(str)}, "must be numbers"),
        ({"labels": LABELS[1:]}, "44 examples.* 43"),
        ({"inputs": np.where(np.arange(44)[:, None] == 41, np.inf, INPUTS)}, "example 41"),
        ({"sampler": cfn.class_balanced(2)}, "needs 8 classes"),
        ({"loss": MINED}, "max_positives=2"),
    ],
)
def test_bad_data_is_named_before_the_first_step(wrap, change, message):
    def wrapped(params, emb, labels, key):
        return cfn.cosface_loss(params, emb, labels)

    given = {"inputs": INPUTS, "labels": LABELS, "sampler": None, "loss": wrapped} | change
    train_epoch = wrap(cfn.make_train_epoch(given["loss"], SGD, 16, sampler=given["sampler"]))
    state = linear_state(SGD, None if "loss" in change else cfn.init_proxies(4, 3, key=KEY))
    with pytest.raises((ValueError, TypeError), match=message):
        cfn.fit(train_epoch, state, given["inputs"], given["labels"], epochs=1)


def test_batches_with_almost_no_positives():
    inputs, labels = np.tile(INPUTS, (50, 1)), np.arange(2200) // 2
    with pytest.warns(UserWarning, match="class_balanced"):
        cfn.fit(jax.jit(TRAIN_EPOCH), linear_state(SGD), inputs, labels, epochs=0)


def test_skipped_batches_are_reported_and_stop_the_run_if_they_persist():
    def fragile(params, emb, labels, key, *, where):
        return jnp.where((where & (labels == 43)).any(), jnp.nan, emb.var())

    run = partial(cfn.fit, cfn.make_train_epoch(fragile, SGD, 16), linear_state(SGD), INPUTS)
    with pytest.warns(UserWarning, match="1 of 3 batches"):
        _, history = run(np.arange(44), epochs=1)
    assert history[0]["skipped"] == 1
    assert np.isfinite(history[0]["loss"])
    with pytest.raises(FloatingPointError, match="3 of 3 batches"):
        run(np.full(44, 43), epochs=1)


def test_an_epoch_is_never_saved_without_its_metrics(tmp_path):
    def interrupt(state, metrics):
        raise KeyboardInterrupt

    options = {"checkpoint_dir": tmp_path, "checkpoint_batches": 2}
    with pytest.raises(KeyboardInterrupt):
        fit(2, epoch_callback=interrupt, **options)
    assert fit(2, **options)[1] == fit(2)[1]


def test_going_back_from_a_damaged_best_finds_the_best_before_it(tmp_path):
    fit(3, [2, 1, 3], checkpoint_dir=tmp_path, monitor="score")
    (tmp_path / "epoch-000003" / "calibrax_fn.json").unlink()
    with pytest.warns(UserWarning, match="Using epoch-000002"):
        best = cfn.best_checkpoint(tmp_path)
    assert cfn.load_checkpoint(best, like=linear_state(SGD)).epoch == 1


def test_a_wrapper_around_the_epoch_is_never_bypassed(tmp_path):
    calls = []

    @wraps(TRAIN_EPOCH)
    def wrapper(*arguments):
        calls.append(TRAIN_EPOCH(*arguments))
        return calls[-1]

    run = partial(cfn.fit, wrapper, linear_state(SGD), cfn.stream(INPUTS), LABELS, 2)
    run()
    assert len(calls) == 2
    with pytest.raises(ValueError, match="the very function"):
        run(checkpoint_dir=tmp_path, checkpoint_batches=2)


def test_data_that_a_wrapper_changes_is_checked_as_it_arrives():
    train_epoch = cfn.make_train_epoch(cfn.cosface_loss, SGD, 16)
    state = linear_state(SGD, cfn.init_proxies(4, 3, key=KEY))

    def shift(state, inputs, labels):
        return train_epoch(state, inputs, jnp.asarray(labels) - 1)

    for wrapper in (shift, wraps(train_epoch)(partial(shift))):
        shifted = cfn.fit(wrapper, state, INPUTS, LABELS + 1, 1)[0]
        assert_same_bits(shifted, train_epoch(state, INPUTS, LABELS)[0])
        with pytest.raises(ValueError, match="Label -1"):
            cfn.fit(wrapper, state, INPUTS, LABELS, 1)


def test_an_epoch_of_ones_own(tmp_path):
    step = cfn.make_train_step(cfn.supcon_loss, SGD)

    def own(state, inputs, labels):
        state, log = step(state, inputs, labels)
        return eqx.tree_at(lambda s: s.epoch, state, state.epoch + 1), {"loss": log["loss"][None]}

    for epochs in (1, 3):
        state, _ = cfn.fit(own, linear_state(SGD), INPUTS, LABELS, epochs, checkpoint_dir=tmp_path)
    assert state.step == 3


def test_a_sampler_that_points_past_the_data():
    def sampler(key, labels, *, size, batch_size):
        return cfn.Batches(np.arange(48).reshape(3, 16), np.ones((3, 16), bool))

    with pytest.raises(ValueError, match="outside the 44 examples"):
        cfn.make_train_epoch(cfn.supcon_loss, SGD, 16, 1, sampler)(
            linear_state(SGD), INPUTS, LABELS
        )
