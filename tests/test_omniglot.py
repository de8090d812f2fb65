import json

import numpy as np
import pytest
from PIL import Image

from examples import omniglot_files
from tests.scripts import run


def draw(path, row):
    """As in the official files: black on white, one bit deep. It is one stroke, at a given row."""
    path.parent.mkdir(parents=True, exist_ok=True)
    paper = np.ones((105, 105), bool)
    paper[15 * row : 15 * row + 15] = False
    Image.fromarray(paper).save(path)


def rows(images):
    return (images.mean(-1).argmax(-1) // 4).tolist()


def test_the_official_folders(tmp_path):
    names = (
        "Greek/character01/1",
        "Greek/character01/2",
        "Greek/character02/1",
        "Latin/character01/1",
    )
    for row, name in enumerate(names):
        draw(tmp_path / "python/images_background" / f"{name}.png", row)
    images, labels, alphabets = omniglot_files.characters(tmp_path, "train")
    assert (images.shape, images.dtype, rows(images)) == ((4, 28, 28), np.uint8, [0, 1, 2, 3])
    assert (labels.tolist(), alphabets.tolist()) == ([0, 0, 1, 2], [0, 0, 0, 1])
    with pytest.raises(SystemExit, match="images_evaluation"):
        omniglot_files.characters(tmp_path, "test")

    matches = [
        (f"run01/test/item0{i}.png", f"run01/training/class0{(i + 1) % 3}.png") for i in range(3)
    ]
    for row, pair in enumerate(matches):
        for name in pair:
            draw(tmp_path / name, row)
    (tmp_path / "run01/class_labels.txt").write_text("\n".join(map(" ".join, matches)))
    supports, queries, answers = omniglot_files.one_shot_runs(tmp_path)
    assert (rows(supports), rows(queries), answers.tolist()) == (
        [[2, 0, 1]],
        [[0, 1, 2]],
        [[1, 2, 0]],
    )


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.usefixtures("users_flags")
def test_the_example_reaches_its_targets(data_dir):
    scores = json.loads(run("omniglot.py", data_dir / "omniglot").splitlines()[-1])
    assert scores["recall@1"] >= 0.86
    assert scores["one_shot"] >= 0.94


@pytest.mark.slow
@pytest.mark.usefixtures("users_flags")
def test_the_table_of_losses(data_dir):
    options = "--epochs", "1", "--losses", "supcon"
    _, name, recall, *_ = (
        run("omniglot_losses.py", data_dir / "omniglot", *options).splitlines()[-1].split("|")
    )
    assert name.strip() == "`supcon_loss`"
    assert float(recall) > 40  # The pixels themselves give 30.
