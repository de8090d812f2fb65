"""Two real processes on loopback."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import calibrax_fn as cfn
from examples import several_hosts
from tests.grid import assert_close, assert_same_bits

ROOT = Path(__file__).parents[2]

KILLED = """
import os, signal, sys
import jax
from jax.experimental import multihost_utils
from examples.several_hosts import connect, train

def callback(state, metrics):
    assert not any(leaf.is_fully_addressable for leaf in jax.tree.leaves(state))
    if metrics["epoch"] == 3:
        multihost_utils.sync_global_devices("die")
        os.kill(os.getpid(), signal.SIGKILL)
    return {"stop": True} if jax.process_index() else None

connect(sys.argv[3], 2, int(sys.argv[-1]))
train(sys.argv[1], epoch_callback=callback)
"""


def on_two_hosts(program, folder, code=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folders = folder if isinstance(folder, list) else [folder] * 2
    command = [
        sys.executable,
        *program,
    ]
    options = ["--coordinator", address, "--processes", "2", "--id"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    processes = [
        subprocess.Popen([*command, own, *options, index], **pipes)
        for index, own in zip("01", folders)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert processes[0].returncode == code or processes[1].returncode == code != 0, outputs
    return outputs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Training on from")
def test_two_hosts_match_one_and_resume_bit_for_bit(tmp_path):
    example = [several_hosts.__file__]
    outputs = on_two_hosts(example, tmp_path / "whole")
    first, second = (float(re.search(r"recall@1 (\S+)", output)[1]) for output in outputs)
    assert first == second > 0.8
    on_two_hosts(["-c", KILLED], tmp_path / "cut", -signal.SIGKILL)
    assert cfn.latest_checkpoint(tmp_path / "cut").name == "epoch-000002"
    on_two_hosts(example, tmp_path / "cut")

    alone = several_hosts.train(None)
    whole, resumed = (
        cfn.load_checkpoint(tmp_path / name / "epoch-000004", like=alone)
        for name in ("whole", "cut")
    )
    assert_same_bits(resumed, whole)
    assert_close(*[jax.device_get((s.model, s.loss_params)) for s in (whole, alone)], 1e-3)


@pytest.mark.slow
def test_two_hosts_whose_folders_are_not_shared(tmp_path):
    outputs = on_two_hosts([several_hosts.__file__], [tmp_path / "a", tmp_path / "b"], code=1)
    assert all("file system that all hosts share" in output for output in outputs)
    assert not list(tmp_path.glob("*/*"))
