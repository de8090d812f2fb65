"""Folders and tables of photos, and their way into the trainer."""

from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from PIL import Image

import calibrax_fn as cfn
from calibrax_fn import data
from calibrax_fn._evaluation.identities import UnknownLabel


def write(root, *names, colour="red", size=(12, 8)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, colour).save(root / name, "PNG")


def test_a_folder_gives_all_its_photos_and_no_stray_file(tmp_path):
    photos = ["007/a.JPG", "007/b.heic", "NA/day 1/c.png", "NA/day 2/more/d.tif"]
    strays = [".DS_Store", "007/._a.JPG", "007/Thumbs.db", "__MACOSX/007/a.jpg", "NA/notes.txt"]
    write(tmp_path, *photos, *strays)
    (tmp_path / "NA/loop").symlink_to(tmp_path)
    found = data.photo_folder(tmp_path)
    assert found.paths.tolist() == [str(tmp_path / name) for name in photos]
    assert found.labels.tolist() == ["007", "007", "NA", "NA"]
    assert found.groups.tolist() == ["007", "007", "NA/day 1", "NA/day 2/more"]
    assert found.splits is None


def test_what_is_left_out_is_named(tmp_path):
    write(tmp_path, "ant/a.jpg", "ant/b.CR3", "loose.jpg")
    with pytest.warns(UserWarning, match=r"ant.b\.CR3, loose\.jpg"):
        assert data.photo_folder(tmp_path).labels.tolist() == ["ant"]
    with pytest.raises(ValueError, match=r"no photos as <class>/<photo>.*a\.jpg"):
        data.photo_folder(tmp_path / "ant")


@pytest.fixture
def table(tmp_path):
    write(tmp_path, "in/a.png", "in/b.png")

    def read(text, **options):
        (tmp_path / "t.csv").write_text(text)
        return data.photo_table(tmp_path / "t.csv", **options)

    return read


def test_a_table_with_every_column(table, tmp_path):
    photos = table(
        "Path;Label;Split;Day;x;y;w;h\nin\\a.png;NA;Train.;01;1;2;4,0;5\nin/b.png;;test;02;NA;NA;;\n",
        split="split",
        group="day",
        box=list("xywh"),
        box_format="xywh",
        unknown="?",
    )
    assert photos.labels.tolist() == ["NA", "?"]
    np.testing.assert_array_equal(photos.boxes, [[1, 2, 5, 7], [np.nan] * 4])
    train = data.select(photos, "train")
    assert (train.paths.tolist(), train.groups.tolist()) == ([str(tmp_path / "in/a.png")], ["01"])
    assert data.select(photos, (1, 0)).groups.tolist() == ["02", "01"]
    sizes = data.photo_stream(photos, transform=lambda photo: photo.size)
    assert [sizes.transform(row) for row in sizes.source] == [(4, 5), (12, 8)]
    with pytest.raises(ValueError, match=r"no split 'val', only \['Train.', 'test'\]"):
        data.select(photos, "val")


def test_a_box_in_one_cell(table):
    photos = table('path,label,bbox\nin/a.png,a,"[1, 2, 5.5,7]"\n', box="bbox", box_format="xyxy")
    assert photos.boxes.tolist() == [[1, 2, 5.5, 7]]


@pytest.mark.parametrize(
    ("cells", "box_format", "message"),
    [
        ("1;2;3;4", None, "`box_format` must be one of"),
        ("1;2;3;", "xywh", r"a\.png must be four numbers"),
        ("1;2;1,234;4", "xywh", r"a\.png must be four numbers"),
        ("0.1;0.1;0.5;0.5", "xywh", "not in fractions"),
        ("5;5;3;3", "xyxy", r"a\.png.* as xyxy"),
    ],
)
def test_a_wrong_box_is_refused(table, cells, box_format, message):
    with pytest.raises(ValueError, match=message):
        table(f"path;label;a;b;c;d\nin/a.png;x;{cells}\n", box=list("abcd"), box_format=box_format)


def test_a_missing_photo_is_named_at_once(table):
    with pytest.raises(FileNotFoundError, match=r"1 of the 2 photos.*gone\.png"):
        table("path,label\nin/a.png,x\nin/gone.png,x\n")


def test_training_and_inference_see_one_scale(tmp_path):
    write(tmp_path, "blue/a.png", "blue/b.png", colour=(0, 0, 255), size=(9, 30))
    write(tmp_path, "red/a.png", "red/b.png", colour=(255, 51, 0))
    photos = data.photo_folder(tmp_path)
    inputs, ((labels,), _) = data.photo_stream(photos, size=4), data.encode_labels(photos.labels)

    def apply(model, model_state, batch, key, *, inference):
        return model * data.normalize_images(batch, mean=0.5, std=0.5).mean((1, 2)), model_state

    def total(params, emb, labels, key):
        return emb.sum()

    optimizer, colours = optax.sgd(0.0), np.repeat([[-1, -1, 1], [1, -0.6, -1]], 2, 0)
    state = cfn.init_train_state(
        np.float32([[1]]), None, optimizer, key=jax.random.key(0), apply=apply
    )
    train_epoch = cfn.make_train_epoch(total, optimizer, 4, augment=data.random_flip())
    state, history = cfn.fit(train_epoch, state, inputs, labels, 1, progress=False)
    assert history[0]["loss"] == pytest.approx(colours.sum(), abs=1e-5)
    np.testing.assert_allclose(cfn.embed(state, inputs), colours, atol=1e-6)

    Path(photos.paths[2]).write_bytes(b"")
    with pytest.raises(RuntimeError, match=r"red.a\.png cannot be read"):
        cfn.embed(state, inputs)


def test_strangers_stay_marked(table):
    text = "path,label\nin/a.png,ant\nin/a.png,\nin/b.png,new\nin/b.png,New\n"
    labels = data.select(table(text, unknown="new"), [3, 2, 1, 0]).labels
    assert labels.tolist() == ["new", "new", "new", "ant"]
    assert [isinstance(label, UnknownLabel) for label in labels] == [True, True, True, False]


def test_a_data_frame_is_read_by_position(tmp_path, monkeypatch):
    write(tmp_path, "0.png", "1.png", "2.png")
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"path": ["0.png", "1.png", "2.png"], "label": [7, None, 9]})
    frame = frame.assign(box=[[0, 0, 2 + n, 5] for n in range(3)]).iloc[[2, 0, 1]]
    listed = data.photo_table(frame, box="box", box_format="xyxy", unknown="?")
    assert listed.labels.tolist() == ["9", "7", "?"]
    for photos in (listed, data.Photos(frame.path, frame.label, boxes=frame.box)):
        widths = data.photo_stream(photos, transform=lambda photo: photo.width)
        assert [widths.transform(row) for row in widths.source] == [4, 2, 3]
        assert data.select(photos, frame.label == 7).boxes.tolist() == [[0, 0, 2, 5]]
    with pytest.raises(ValueError, match="'paths': 3, 'labels': 2"):
        data.Photos(frame.path, frame.label.dropna())


def test_a_split_is_found_by_its_usual_name():
    splits = ["Training", "train", "val_set", "test_a", "test_b"]
    photos = data.Photos(list("abcde"), list("vwxyz"), splits)
    assert data.select(photos, "train").paths.tolist() == ["a", "b"]
    assert data.select(photos, "validation").paths.tolist() == ["c"]
    with pytest.raises(ValueError, match=r"no split 'test', only .*'test_a', 'test_b'"):
        data.select(photos, "test")
