"""The examples that use a pretrained model, each on a small part of its real data."""

import csv
import json
import re
import shutil

import pytest
from PIL import Image

from tests.scripts import run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("users_flags")]


def figures(output, row):
    line = re.search(f"^{row}: (.*)", output, re.MULTILINE)[1].split()
    return dict(zip(line[::2], map(float, line[1::2])))


def test_clinc150(data_dir, tmp_path):
    clinc = json.loads((data_dir / "clinc150/data_full.json").read_bytes())
    intents = sorted({intent for _, intent in clinc["train"]})[:32]
    steps = {"train": 5, "val": 10, "test": 10}
    part = {k: [row for row in clinc[k] if row[1] in intents][::step] for k, step in steps.items()}
    part |= {"oos_val": clinc["oos_val"][:30], "oos_test": clinc["oos_test"][::25]}
    (tmp_path / "data_full.json").write_text(json.dumps(part))
    output = run("clinc150.py", tmp_path, "--seeds", "1", "--losses", "ArcFace")
    frozen, trained = (list(map(float, line.split("|")[2:-1])) for line in output.splitlines()[2:])
    recall, _, gap, right, rejected = trained
    assert gap > frozen[2] + 3
    assert min(recall, right, rejected) > 75


def test_intents_from_csv(data_dir, tmp_path):
    for name, step in (("train.csv", 6), ("test.csv", 8)):
        with open(data_dir / "banking77" / name, newline="", encoding="utf-8") as file:
            rows = list(csv.reader(file))[1:]
        intents = sorted({intent for _, intent in rows})[::8]
        with open(tmp_path / name, "w", newline="", encoding="utf-8") as file:
            kept = [row for row in rows if row[1] in intents][::step]
            csv.writer(file).writerows([("query", "intent"), *kept])
    known, other = next(row for row in kept if row[1] == intents[0]), "How tall is Everest?"
    files = tmp_path / "train.csv", tmp_path / "test.csv"
    columns = "--text", "query", "--label", "intent"
    output = run("intents_from_csv.py", *files, *columns, "--ask", known[0], other)
    assert figures(output, "trained")["all_enrolled"] > 0.85
    assert figures(output, "trained")["auc"] > 0.85
    assert f"{known[0]} -> {known[1]}" in output
    assert f"{other} -> unknown" in output


def test_photos_then_a_new_process(data_dir, tmp_path):
    classes = [folder.name for folder in sorted((data_dir / "grocery/train").iterdir())[::14]]
    for split, count in (("train", 6), ("test", 3)):
        for name in classes:
            (tmp_path / "photos" / split / name).mkdir(parents=True)
            for photo in sorted((data_dir / "grocery" / split / name).iterdir())[:count]:
                shutil.copy(photo, tmp_path / "photos" / split / name)
    out, backbone = tmp_path / "out", "timm/resnet18.a1_in1k"
    output = run("photos.py", tmp_path / "photos", out, "--backbone", backbone)
    assert figures(output, "trained")["all_enrolled"] > 0.6
    assert (out / "neighbours.png").stat().st_size > 100_000

    # Only the saved head gives a photo of the gallery a score of 1.
    enrolled = next((tmp_path / "photos/train" / classes[0]).iterdir())
    Image.new("L", (50, 80)).save(tmp_path / "black.png")
    output = run("identify_photos.py", out, enrolled, tmp_path / "black.png")
    assert f"{enrolled.name} -> {classes[0]} (nearest: {classes[0]}, 1.00)" in output
    assert "black.png -> unknown" in output
