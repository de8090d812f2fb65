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
    "names", [["", "É 猫 $x$ "], [-(2**63), 2**63 - 1], [1, 2**64 - 1], ["1", "2"]], ids=str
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
