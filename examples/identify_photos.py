"""Name new photos with the identifier that `photos.py` saved.

python examples/identify_photos.py OUT_DIR PHOTO...
"""

import argparse
import json
from pathlib import Path

import jax

import calibrax_fn as cfn
from calibrax_fn import backbones

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("saved", type=Path)
parser.add_argument("photos", type=Path, nargs="+")
args = parser.parse_args()

gallery = cfn.load_gallery(args.saved / "gallery.npz")
backbone = backbones.load(json.loads((args.saved / "settings.json").read_text())["backbone"])
model = backbones.with_head(backbone, gallery.embeddings.shape[1], key=jax.random.key(0))
model["head"] = cfn.get_model(cfn.load_model(args.saved / "head", like=model["head"]))

answers = cfn.predict(gallery, backbones.features(model, args.photos))
for photo, label, best, score in zip(args.photos, answers.labels, answers.best, answers.scores):
    print(f"{photo.name} -> {label} (nearest: {best}, {score:.2f})")
