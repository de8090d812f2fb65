"""`fit` runs an epoch a few batches at a time, so that it can be stopped."""

import itertools
import os

import jax
import pytest

import calibrax_fn as cfn
from calibrax_fn._training import chunks
from tests.grid import assert_same_bits
from tests.training import runs


@pytest.mark.optimised
@pytest.mark.parametrize("seconds_per_call", [1e-3, 0.4, 100.0])
@pytest.mark.parametrize("large", [0, 2**20], ids=["in place", "copied"])
def test_any_pace_gives_the_bits_of_one_scan(monkeypatch, seconds_per_call, large, run):
    monkeypatch.setattr(chunks, "_LARGE_STATE", large)
    (train_epoch, state, inputs, labels), expected = run
    clock, updates = itertools.count(0, seconds_per_call), []
    monkeypatch.setattr(chunks, "perf_counter", lambda: next(clock))
    monkeypatch.setattr("tqdm.auto.tqdm.update", lambda bar, n=1: updates.append((bar.total, n)))
    assert_same_bits(cfn.fit(train_epoch, state, inputs, labels, 1)[0], expected)
    steps = {1e-3: [1, 5], 0.4: [1, 2, 3], 100.0: [1] * 6}[seconds_per_call]
    assert [n for total, n in updates if total == 6] == steps
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.fixture(scope="module")
def run():
    arguments = runs.everything()
    with jax.numpy_dtype_promotion("standard"):
        # With the flags for quick compilation, one more `jit` makes XLA round another way.
        whole = arguments[0] if os.environ["XLA_FLAGS"] else jax.jit(arguments[0])
        return arguments, whole(*arguments[1:])[0]


def test_later_runs_compile_nothing_and_callbacks_may_keep_states(run, compilations, monkeypatch):
    monkeypatch.setattr(chunks, "_LARGE_STATE", 0)
    kept = []
    cfn.fit(*run[0], 2)
    compilations.clear()
    cfn.fit(*run[0], 3, epoch_callback=lambda state, _: kept.append(state))
    assert not compilations
    assert [int(state.step) for state in kept] == [2, 4, 6]
