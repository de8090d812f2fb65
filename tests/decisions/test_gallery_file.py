import errno
import os
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest

import calibrax_fn as cfn
from tests.decisions.digits import QUERIES, gallery


@pytest.mark.parametrize("method", [None, "logistic", "isotonic"])
def test_a_gallery_comes_back_whole(tmp_path, method):
    saved = gallery(threshold=-12.345678912345, distance="euclidean", method="vote", k=3)
    saved = cfn.calibrate(saved, *QUERIES, method=method) if method else saved
    cfn.save_gallery(tmp_path / "new" / "digits.gallery", saved)
    loaded = cfn.load_gallery(tmp_path / "new" / "digits.gallery")
    assert eqx.tree_equal(loaded, saved, typematch=True)


@pytest.mark.parametrize(
    "names", [["-", "É 猫 $x$ "], [-(2**63), 2**63 - 1], [1, 2**64 - 1], ["1", "2"]], ids=str
)
def test_plain_numpy_reads_it(tmp_path, names):
    cfn.save_gallery(tmp_path / "g.npz", cfn.build_gallery(np.eye(2), names))
    with np.load(tmp_path / "g.npz", allow_pickle=False) as file:
        content = {name: array.tolist() for name, array in file.items()}
    assert [content["class_names"][i] for i in content["labels"]] == names
    assert (content["format_version"], content["threshold"]) == (1, -np.inf)
    assert cfn.load_gallery(tmp_path / "g.npz").class_names == tuple(names)


def test_no_damaged_byte_changes_the_gallery_unnoticed(tmp_path):
    path, saved = tmp_path / "g.npz", cfn.build_gallery(np.eye(2), ["a", "b"], threshold=0.5)
    cfn.save_gallery(path, saved)
    content, refused = path.read_bytes(), 0
    for at in range(0, len(content), 7):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert eqx.tree_equal(cfn.load_gallery(path), saved)
            except ValueError:
                refused += 1
    assert refused > 1.5 * len(content) / 7


def test_a_failed_save_keeps_the_old_file_and_a_new_one_keeps_its_permissions(
    tmp_path, monkeypatch
):
    def no_space(_):
        raise OSError("No space left on device")

    path = tmp_path / "g.npz"
    path.touch(0o600)
    cfn.save_gallery(path, gallery(threshold=0.5))
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr("os.fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        cfn.save_gallery(path, gallery())
    assert list(tmp_path.iterdir()) == [path]
    assert cfn.load_gallery(path).threshold == 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": np.eye(2)}, "not a gallery"),
        ({"format": np.array([{}], object)}, "allow_pickle"),
        ({"format": "calibrax_fn.gallery", "format_version": 2}, "upgrade"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    np.savez(tmp_path / "other.npz", **content)
    with pytest.raises(ValueError, match=message):
        cfn.load_gallery(tmp_path / "other.npz")


def test_a_save_that_does_not_read_back_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "g.npz"
    cfn.save_gallery(path, gallery(threshold=0.5))
    monkeypatch.setattr("os.fsync", lambda descriptor: os.ftruncate(descriptor, 2000))
    with pytest.raises(OSError, match="did not read back"):
        cfn.save_gallery(path, gallery())
    assert list(tmp_path.iterdir()) == [path]
    assert cfn.load_gallery(path).threshold == 0.5


def test_a_file_system_that_cannot_fsync(tmp_path, monkeypatch):
    def unsupported(_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("os.fsync", unsupported)
    cfn.save_gallery(tmp_path / "g.npz", gallery(threshold=0.5))
    assert cfn.load_gallery(tmp_path / "g.npz").threshold == 0.5


def test_only_a_gallery_is_overwritten(tmp_path):
    np.savez(tmp_path / "features.npz", emb=np.eye(2))
    (tmp_path / "notes.txt").write_text("Keep me.")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in (*before, tmp_path):
        with pytest.raises(FileExistsError, match="not a gallery file"):
            cfn.save_gallery(path, gallery())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_urls_are_refused_and_other_names_are_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for url in ("s3://b/g.npz", Path("gs://b/g.npz"), "simplecache::s3://b/g.npz"):
        with pytest.raises(ValueError, match="is a URL"):
            cfn.save_gallery(url, gallery())
        with pytest.raises(ValueError, match="is a URL"):
            cfn.load_gallery(url)
    for name in ("run:1/g.npz", "C:/g.npz", "~/g.npz", "~draft.npz"):
        cfn.save_gallery(name, gallery(threshold=0.5))
        assert cfn.load_gallery(name).threshold == 0.5
    assert {path.name for path in tmp_path.iterdir()} == {"run:1", "C:", "home", "~draft.npz"}


def test_enrolment_warns_once_the_gallery_has_doubled_across_saves(tmp_path):
    known = cfn.enrol(gallery(threshold=0.9), QUERIES[0][:200], QUERIES[1][:200])
    cfn.save_gallery(tmp_path / "g.npz", known)
    known, more = cfn.load_gallery(tmp_path / "g.npz"), [x[200:400] for x in QUERIES]
    with pytest.warns(UserWarning, match=f"more than doubled.* {len(gallery().labels)} items"):
        cfn.enrol(known, *more)
    cfn.enrol(cfn.with_threshold(known, 0.95), *more)
    cfn.enrol(gallery(), *QUERIES)
