import asyncio
import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits
from tests.training.runs import KEY, linear_state

SGD = optax.sgd(0.1)


def odd_state(fill, key):
    params = {
        "half": jnp.full((2, 3), fill, jnp.bfloat16),
        "empty": jnp.zeros((0, 3)),
        "flag": jnp.array(fill > 0),
        "nan": jnp.array([np.nan, -0.0]) * fill,
        "weak": jnp.zeros(()),
    }
    state = linear_state(optax.adam(0.1), params, key)
    return eqx.tree_at(lambda s: s.loss_params["weak"], state, jnp.asarray(fill))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_every_kind_of_leaf_comes_back(tmp_path, monkeypatch, make_key):
    monkeypatch.chdir(tmp_path)
    state, like = odd_state(1.5, make_key(3)), odd_state(0.0, make_key(4))
    cfn.save_checkpoint("a/relative path", like)
    cfn.save_checkpoint("a/relative path", state)
    loaded = cfn.load_checkpoint("a/relative path", like=like)
    assert_same_bits(loaded, state)
    assert [x.weak_type for x in jax.tree.leaves(loaded.loss_params)] == [False] * 4 + [True]
    assert len(list(Path("a").glob("*/*"))) == 2


def test_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        cfn.save_checkpoint(tmp_path, linear_state(SGD))
        return cfn.load_checkpoint(tmp_path, like=linear_state(SGD))

    assert_same_bits(asyncio.run(cell()), linear_state(SGD))


@pytest.mark.parametrize(
    ("weight", "shown"),
    [(jnp.ones((5, 1, 3)), r"float32\[5"), (jnp.ones((4, 1, 3), "f2"), "float16")],
)
def test_a_mismatch_names_the_leaf(tmp_path, weight, shown):
    cfn.save_checkpoint(tmp_path, linear_state(SGD, cfn.init_proxies(4, 3, key=KEY)))
    with pytest.raises(cfn.CheckpointError, match=rf"loss_params\.weight.*float32\[4.*{shown}"):
        cfn.load_checkpoint(tmp_path, like=linear_state(SGD, cfn.Proxies(weight)))


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damage_to_any_file_is_reported(tmp_path, damage):
    state, good = linear_state(SGD), tmp_path / "good"
    cfn.save_checkpoint(good, state)
    files = [file.relative_to(good) for file in good.rglob("*") if file.is_file()]
    assert len(files) > 2
    assert not any(str(tmp_path).encode() in (good / name).read_bytes() for name in files)
    for index, name in enumerate(files):
        file = shutil.copytree(good, tmp_path / str(index)) / name
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.unlink()
        if damage != "delete":
            file.write_bytes(content if damage == "flip" else content[: len(content) // 2])
        with pytest.raises(cfn.CheckpointError, match=r"damaged|not a whole"):
            cfn.load_checkpoint(tmp_path / str(index), like=state)


def test_a_full_disk_leaves_the_old_checkpoint_and_nothing_else(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    old = linear_state(SGD)
    cfn.save_checkpoint(tmp_path / "old", old)
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr("os.fsync", no_space)
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            cfn.save_checkpoint(tmp_path / name, linear_state(SGD, key=jax.random.key(1)))
    assert set(tmp_path.rglob("*")) == before
    assert_same_bits(cfn.load_checkpoint(tmp_path / "old", like=old), old)


def test_what_is_not_a_checkpoint_is_left_alone(tmp_path):
    (tmp_path / "data.csv").write_text("mine")
    for path in (tmp_path, tmp_path / "data.csv"):
        with pytest.raises(cfn.CheckpointError, match="not a checkpoint"):
            cfn.save_checkpoint(path, linear_state(SGD))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(FileNotFoundError):
        cfn.load_checkpoint(tmp_path / "nowhere", like=linear_state(SGD))


def test_another_machine_gives_a_warning_and_a_later_format_an_error(tmp_path, monkeypatch):
    state = linear_state(SGD)
    cfn.save_checkpoint(tmp_path, state)
    assert json.loads((tmp_path / "calibrax_fn.json").read_text())["format_version"] == 1
    monkeypatch.setenv("XLA_FLAGS", "--other")
    with pytest.warns(UserWarning, match="XLA_FLAGS was .* and is '--other'"):
        cfn.load_checkpoint(tmp_path, like=state)
    monkeypatch.setattr("calibrax_fn._training.checkpoint.storage.FORMAT_VERSION", 0)
    with pytest.raises(cfn.CheckpointError, match="upgrade"):
        cfn.load_checkpoint(tmp_path, like=state)


def test_importing_the_package_imports_nothing_heavy():
    heavy = "{'orbax.checkpoint', 'torch', 'matplotlib', 'sklearn'}"
    code = f"import sys, calibrax_fn; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
