"""SIGKILL, then a new process: the run must end with the bits of one that never stopped."""

import signal
import subprocess
import sys

import jax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training import runs


def killed(mode, folder, kill_at):
    command = [sys.executable, runs.__file__, mode, folder, kill_at]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    return cfn.latest_checkpoint(folder).name


def assert_ends_alike(mode, folder):
    """Finish the killed run in this process, and repeat all of it unbroken."""
    with jax.numpy_rank_promotion("allow"):
        resumed, resumed_history = runs.train(mode, folder / "cut", "never")
        whole, history = runs.train(mode, folder / "whole", "never")
    assert_same_bits(resumed, whole)
    assert resumed_history == history
    assert [entry["skipped"] for entry in history] == [0] * 6
    kept = [sorted(entry.name for entry in (folder / name).iterdir()) for name in ("cut", "whole")]
    assert kept[0] == kept[1]
    assert cfn.best_checkpoint(folder / "cut").name == "epoch-000002"


def test_killed_in_an_epoch_and_again_in_a_save(tmp_path):
    assert killed("plain", tmp_path / "cut", "epoch") == "epoch-000003"
    assert killed("plain", tmp_path / "cut", "save") == "epoch-000004"
    assert_ends_alike("plain", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("mode", runs.MODES)
def test_every_mode(tmp_path, mode):
    if mode == "stream":
        assert killed(mode, tmp_path / "cut", "part-way") == "epoch-000002-batch-000000002"
    else:
        assert killed(mode, tmp_path / "cut", "epoch") == "epoch-000003"
    assert_ends_alike(mode, tmp_path)
