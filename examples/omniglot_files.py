"""Omniglot as 28 × 28 images with white ink, from the official folders or from two `.npz` files."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from calibrax_fn import data

OFFICIAL = {"train": "images_background", "test": "images_evaluation"}


def find(folder, name):
    return next(Path(folder).rglob(name), None)


def shrunk(paths):
    drawings = (data.open_photo(path).convert("L") for path in paths)
    return np.stack([ImageOps.invert(x).resize((28, 28), Image.LANCZOS) for x in drawings])


def characters(folder, split):
    """The images of a split, and for each the number of its character and of its alphabet."""
    if packed := find(folder, "omniglot.npz"):
        return [np.load(packed)[f"{split}_{k}"] for k in ("images", "labels", "alphabets")]
    if not (root := find(folder, OFFICIAL[split])):
        raise SystemExit(f"{folder} holds neither omniglot.npz nor {OFFICIAL[split]}/.")
    paths = sorted(root.rglob("[!.]*.png"))
    folders = ([str(path.parents[up]) for path in paths] for up in (0, 1))
    return [shrunk(paths), *(np.unique(names, return_inverse=True)[1] for names in folders)]


def one_shot_runs(folder):
    """For each run: the support images, the queries, and which support each query matches."""
    if packed := find(folder, "one_shot_runs.npz"):
        return [np.load(packed)[k] for k in ("support_images", "query_images", "query_labels")]
    runs = []
    for key in sorted(Path(folder).rglob("class_labels.txt")):
        queries, matches = np.loadtxt(key, str, unpack=True)
        supports, answers = np.unique(matches, return_inverse=True)
        images = (shrunk(key.parent.parent / name for name in x) for x in (supports, queries))
        runs.append((*images, answers))
    if not runs:
        raise SystemExit(f"{folder} holds neither one_shot_runs.npz nor the unpacked all_runs.zip.")
    return [np.stack(part) for part in zip(*runs)]
