"""A folder belongs to one run."""

import dataclasses
import shutil
from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, KEY, LABELS, jitter


def rate(peak=0.01, steps=30):
    return optax.warmup_cosine_decay_schedule(0, peak, steps // 6, steps)


def network(seed=0, dropout=0.1):
    linear = eqx.nn.Linear(6, 3, key=jax.random.key(seed))
    return eqx.nn.Sequential([eqx.nn.Dropout(dropout), linear])


@dataclasses.dataclass(frozen=True)
class Call:
    loss: object = cfn.triplet_margin_loss
    optimizer: object = optax.adamw(rate())
    batch_size: int = 16
    group: int = 1
    sampler: object = None
    augment: object = jitter

    def state(self, seed=0, **model):
        return cfn.init_train_state(
            network(**model), None, self.optimizer, key=jax.random.key(seed)
        )


CALL = Call()
TRAIN_EPOCH = cfn.make_train_epoch(*vars(CALL).values())
ONE_ROW_CHANGED = np.where(np.arange(44)[:, None] == 41, INPUTS + 0.1, INPUTS)


def fit(folder, *, state=None, inputs=INPUTS, labels=LABELS, epochs=3, wrap=None, **options):
    changes = {name: options.pop(name) for name in vars(CALL) if name in options}
    call = dataclasses.replace(CALL, **changes)
    train_epoch = cfn.make_train_epoch(*vars(call).values()) if changes else TRAIN_EPOCH
    train_epoch, state = wrap(train_epoch) if wrap else train_epoch, state or call.state()
    options = {"checkpoint_dir": folder, "monitor": "loss"} | options
    return cfn.fit(train_epoch, state, inputs, labels, epochs, **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with jax.numpy_dtype_promotion("standard"):
        return folder, *fit(folder)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "moved [here]")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"inputs": ONE_ROW_CHANGED}, "inputs"),
        ({"inputs": INPUTS[::-1]}, "inputs"),
        ({"inputs": cfn.stream(list(INPUTS * 2))}, "inputs"),
        ({"labels": (LABELS + 1) % 4}, "labels"),
        ({"labels": np.where(np.arange(44) == 7, 0, LABELS)}, "labels"),
        ({"loss": partial(cfn.triplet_margin_loss, margin=0.21)}, "loss"),
        ({"optimizer": optax.adamw(rate(0.011)), "epochs": 5}, "optimizer"),
        ({"optimizer": optax.adamw(rate(steps=60))}, "optimizer"),
        ({"optimizer": optax.adamw(rate(), weight_decay=0.001)}, "optimizer"),
        ({"batch_size": 11}, "batch_size"),
        ({"group": 2}, "accumulation_steps"),
        ({"sampler": cfn.class_balanced(4)}, "sampler"),
        ({"augment": None}, "augment"),
        ({"state": CALL.state(dropout=0.5)}, "model"),
        ({"state": CALL.state(seed=1)}, "state"),
        (
            {"state": eqx.tree_at(lambda s: s.model[1].bias, CALL.state(), jax.numpy.ones(3))},
            "state",
        ),
        ({"mode": "max"}, "monitor"),
        ({"monitor": "epoch", "mode": "min"}, "monitor"),
        ({"batch_size": 11, "wrap": lambda f: jax.jit(lambda *given: f(*given))}, "batch_size"),
    ],
)
def test_another_run_is_refused_by_what_differs(folder, change, name):
    before = contents(folder)
    with pytest.raises(cfn.CheckpointError, match=rf"`{name}`.*allow_changes=\['{name}'\]"):
        fit(folder, **change)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "harmless",
    [
        {},
        {"inputs": INPUTS * np.float32(1 + 1e-6)},
        {"inputs": INPUTS.astype("f8"), "labels": LABELS.astype("u1")},
        {"inputs": pd.DataFrame(INPUTS), "labels": LABELS.tolist()},
        {"inputs": cfn.stream(list(INPUTS)), "labels": tuple(LABELS)},
        {"loss": lambda *given: cfn.triplet_margin_loss(*given, margin=0.2)},
        {"wrap": eqx.filter_jit},
        {"monitor": None},
    ],
)
def test_the_same_run_comes_back(folder, finished, harmless):
    state, history = fit(folder, **harmless)
    assert_same_bits(state, finished[1])
    assert history == finished[2]


def test_more_epochs_from_any_state_that_the_run_has_been_in(folder, finished):
    whole = fit(None, epochs=7)[0]
    fit(folder, state=finished[1], epochs=6)
    assert not (folder / "epoch-000003").exists() or cfn.best_checkpoint(folder).name[-1] == "3"
    assert_same_bits(fit(folder, state=finished[1], epochs=7)[0], whole)
    assert_same_bits(fit(folder, epochs=7)[0], whole)


def test_a_schedule_may_stretch_with_the_epochs(folder):
    assert fit(folder, optimizer=optax.adamw(rate(steps=60)), epochs=6)[0].epoch == 6


def test_a_state_from_further_on_in_another_run_deletes_nothing(folder):
    other, before = fit(None, state=CALL.state(seed=1), epochs=5)[0], contents(folder)
    with pytest.raises(cfn.CheckpointError, match="`state`"):
        fit(folder, state=other, epochs=8)
    assert contents(folder) == before
    carried_on = fit(folder, state=other, epochs=6, allow_changes=["state"])[0]
    assert_same_bits(carried_on, fit(None, state=other, epochs=6)[0])


def test_a_deliberate_change_becomes_the_run(folder, finished):
    change = {"inputs": ONE_ROW_CHANGED, "epochs": 4}
    with pytest.raises(cfn.CheckpointError, match="`inputs`"):
        fit(folder, allow_changes=["labels"], **change)
    with pytest.raises(ValueError, match="`allow_changes` must be one of"):
        fit(folder, allow_changes=["data"], **change)
    state, history = fit(folder, allow_changes=["inputs"], **change)
    assert_same_bits(state, fit(None, state=finished[1], **change)[0])
    assert fit(folder, **change)[1] == history
    with pytest.raises(cfn.CheckpointError, match="`inputs`"):
        fit(folder, epochs=5)


def test_a_source_that_augments_at_random_still_resumes(tmp_path):
    random = np.random.default_rng(0)
    source = cfn.stream(INPUTS, transform=lambda x: x + random.normal(size=6).astype("f4"))
    fit(tmp_path, inputs=source, epochs=1)
    assert fit(tmp_path, inputs=source, epochs=2)[0].epoch == 2


def test_a_wrapper_that_picks_examples_at_random_still_resumes(tmp_path):
    random = np.random.default_rng(0)

    def resampling(train_epoch):
        def wrapper(state, inputs, labels):
            rows = random.integers(44, size=44)
            return train_epoch(state, inputs[rows], labels[rows])

        return wrapper

    fit(tmp_path, wrap=resampling, epochs=1)
    assert fit(tmp_path, wrap=resampling, epochs=2)[0].epoch == 2
    with pytest.raises(cfn.CheckpointError, match="`inputs`"):
        fit(tmp_path, wrap=resampling, inputs=ONE_ROW_CHANGED)


def test_an_allowed_change_that_would_train_nothing_is_refused(folder):
    change = {"inputs": ONE_ROW_CHANGED, "allow_changes": ["inputs"]}
    with pytest.raises(ValueError, match=r"finished at epoch 3.*'inputs'.*raise `epochs`"):
        fit(folder, **change)
    fit(folder, epochs=9, epoch_callback=lambda *_: {"stop": True})
    with pytest.raises(ValueError, match=r"stopped at epoch 4.*'inputs'.*restart"):
        fit(folder, epochs=9, **change)


@pytest.mark.slow
def test_an_allowed_rate_takes_effect_though_the_checkpoint_holds_the_old_one(tmp_path):
    sgd = optax.inject_hyperparams(optax.sgd)
    before = fit(tmp_path, optimizer=sgd(0.1), epochs=1)[0]
    after = fit(tmp_path, optimizer=sgd(0.5), epochs=2, allow_changes=["optimizer", "state"])[0]
    assert after.opt_state.hyperparams["learning_rate"] == 0.5
    assert after.opt_state.count == 2 * before.opt_state.count


@pytest.mark.slow
def test_a_model_that_runs_only_in_mixed_precision_is_still_compared(tmp_path):
    def run(margin):
        loss, sgd = partial(cfn.triplet_margin_loss, margin=margin), optax.sgd(0.1)
        train_epoch = cfn.make_train_epoch(loss, sgd, 44, compute_dtype="bfloat16")
        weight = INPUTS[:6].astype(jax.numpy.bfloat16)
        state = cfn.init_train_state(weight, None, sgd, key=KEY, apply=apply)
        cfn.fit(train_epoch, state, INPUTS, LABELS, 1, checkpoint_dir=tmp_path)

    def apply(weight, model_state, batch, key, *, inference):
        return jax.lax.mul(batch, weight[:1]), model_state  # Refuses two dtypes, as a conv does.

    run(0.2)
    with pytest.raises(cfn.CheckpointError, match="`loss`"):
        run(0.3)


def test_a_folder_in_use_is_refused_and_is_free_afterwards(tmp_path):
    def second_run(state, metrics):
        with pytest.raises(cfn.CheckpointError, match="another run is using it"):
            fit(tmp_path)
        raise KeyError("the first run fails")

    with pytest.raises(KeyError, match="the first run fails"):
        fit(tmp_path, epoch_callback=second_run)
    assert fit(tmp_path)[0].epoch == 3
    assert not list(tmp_path.glob(".*"))


def test_a_trained_state_is_refused_with_no_epochs_left_and_restarts(finished, tmp_path):
    for target in (None, tmp_path):
        with pytest.raises(ValueError, match=r"already at epoch 3.*epochs=6.*restart"):
            fit(target, state=finished[1])
    fresh = cfn.restart(finished[1], CALL.optimizer)
    assert_same_bits((fresh.model, fresh.opt_state), (finished[1].model, CALL.state().opt_state))
    state, history = fit(tmp_path, state=fresh)
    assert (state.step, len(history)) == (9, 3)


def test_a_model_with_another_stride_or_activation_is_refused(tmp_path):
    def build(stride=1, activation=jax.nn.relu):
        layers = [eqx.nn.Conv1d(1, 2, 3, stride, key=KEY), eqx.nn.Lambda(activation)]
        return eqx.nn.Sequential(layers)

    cfn.save_checkpoint(tmp_path, cfn.init_train_state(build(), None, optax.sgd(1), key=KEY))
    cfn.load_model(tmp_path, build(activation=lambda x: x.clip(0)))
    for other, shown in (
        (build(2), r"stride` at \[1\]"),
        (build(1, jax.nn.gelu), "'relu'.*'gelu'"),
    ):
        with pytest.raises(cfn.CheckpointError, match=shown):
            cfn.load_model(tmp_path, other)
