"""A save is proven before it counts, and a folder before the first step."""

import errno
import importlib.metadata
import os
import stat
from pathlib import Path

import jax
import optax
import pytest

import calibrax_fn as cfn
from calibrax_fn._training.checkpoint import storage
from tests.grid import assert_same_bits
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

SGD = optax.sgd(0.1)
TRAIN_EPOCH = cfn.make_train_epoch(cfn.supcon_loss, SGD, 16)


def fit(folder, epochs=2, **options):
    start = linear_state(SGD)
    return cfn.fit(TRAIN_EPOCH, start, INPUTS, LABELS, epochs, checkpoint_dir=folder, **options)[0]


def never(*_):
    pytest.fail("An epoch was trained.")


@pytest.mark.parametrize("name", ["mlp-[64, 32]", "[a]/run", "what? *é* %20#{x}"])
def test_any_name(tmp_path, name):
    fit(tmp_path / name, 1)
    assert_same_bits(fit(tmp_path / name), fit(None))


def test_sharded_tables_in_a_folder_with_brackets(tmp_path):
    def run(epochs, folder, devices=4, shard=True):
        mesh = jax.make_mesh((devices,), ("data",), devices=jax.devices()[:devices])
        train_epoch = cfn.make_train_epoch(
            cfn.cosface_loss, SGD, 12, mesh=mesh, shard_classes=shard
        )
        start = linear_state(SGD, cfn.init_proxies(16, 3, key=KEY))
        return cfn.fit(train_epoch, start, INPUTS, LABELS, epochs, checkpoint_dir=folder)[0]

    run(1, tmp_path / "[4]")
    assert run(2, tmp_path / "[4]").step == 8
    with pytest.raises(ValueError, match="Without `shard_classes`"):
        run(3, tmp_path / "[4]", devices=3)
    assert run(3, tmp_path / "[4]", devices=3, shard=False).step == 12


@pytest.mark.parametrize("fault", ["nothing written", "other values"])
def test_a_save_that_does_not_read_back_is_dropped_and_prunes_nothing(tmp_path, monkeypatch, fault):
    def faulty(folder, arrays):
        write(
            folder, {k: v + 1 for k, v in arrays.items()} if fault == "other values" else {"x": 1}
        )

    good, write = fit(tmp_path, keep_last=1), storage._write_arrays
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(storage, "_write_arrays", faulty)
    with pytest.raises(cfn.CheckpointError, match="does not read back"):
        fit(tmp_path, 3, keep_last=1)
    assert set(tmp_path.rglob("*")) == before
    assert_same_bits(cfn.load_checkpoint(cfn.latest_checkpoint(tmp_path), good), good)


@pytest.mark.parametrize("path", ["s3://bucket/run", Path("gs://bucket/run"), "a**b", "a\\b"])
def test_a_path_that_would_go_elsewhere(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"URL|cannot be stored"):
        fit(path, epoch_callback=never)
    with pytest.raises(ValueError, match=r"URL|cannot be stored"):
        cfn.save_checkpoint(path, linear_state(SGD))
    assert not list(tmp_path.iterdir())


def test_a_read_only_folder_is_refused_for_training_but_can_be_read(tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    done = fit(tmp_path)
    monkeypatch.setattr("os.mkdir", read_only)
    monkeypatch.setattr("filelock.FileLock", read_only)
    with pytest.raises(OSError, match=r"cannot be written.*Read-only"):
        fit(tmp_path, 3, epoch_callback=never)
    assert_same_bits(fit(tmp_path), done)


def test_a_disk_with_no_room_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("os.statvfs", lambda _: os.statvfs_result([1] * 10))
    with pytest.raises(OSError, match="1 are free"):
        fit(tmp_path, epoch_callback=never)


def test_no_installed_version_and_no_fsync_of_folders(tmp_path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    fit(tmp_path, 1)
    monkeypatch.setattr("os.fsync", files_only)
    monkeypatch.setattr("importlib.metadata.Distribution.from_name", not_installed)
    fit(tmp_path)
    assert cfn.latest_checkpoint(tmp_path).name == "epoch-000002"


def test_a_callback_that_changes_the_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("elsewhere").mkdir()
    fit("run", epoch_callback=lambda *_: os.chdir(tmp_path / "elsewhere"))
    assert cfn.latest_checkpoint(tmp_path / "run").name == "epoch-000002"
