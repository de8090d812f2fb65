"""Train and test an identifier of photos, and save it for `identify_photos.py`.

python examples/photos.py DATA_DIR OUT_DIR    # DATA_DIR has train/<class>/ and test/<class>/
"""

import argparse
import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import calibrax_fn as cfn
from calibrax_fn import backbones, data, plots

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--backbone", default="facebook/dinov2-small")
args = parser.parse_args()

photos = data.photo_folder(args.folder)
train, test = data.select(photos, "train"), data.select(photos, "test")
backbone = backbones.load(args.backbone)
features, test_features = (backbones.features(backbone, x) for x in (train, test))

# A fifth of the classes stay out of training, so that the threshold meets photos to reject.
split_key, head_key, key = jax.random.split(jax.random.key(0), 3)
names = train.labels
fit, val = data.split_open_set(names, key=split_key, groups=train.groups)
(labels,), _ = data.encode_labels(names[fit])

# A false-accept rate of 1 in n + 1 takes n strangers to measure, and a small folder has few.
target = max(0.1, 1 / (1 + np.isin(names[val], names[fit], invert=True).sum()))
print(f"The threshold aims at {target:.0%} false accepts.")

optimizer = optax.adam(1e-3)
head = eqx.nn.Linear(backbone.dim, 128, key=head_key)
state = cfn.init_train_state(head, None, optimizer, key=key)
batch_size = 4 * min(32, len(set(labels)))
epoch = cfn.make_train_epoch(cfn.gsap_loss, optimizer, batch_size, sampler=cfn.class_balanced(4))
state, _ = cfn.fit(epoch, state, features[fit], labels, epochs=30)

for name, embed in (("frozen", lambda x: x), ("trained", lambda x: cfn.embed(state, x))):
    emb, test_emb = embed(features), embed(test_features)
    gallery = cfn.build_gallery(emb[fit], names[fit])
    # Photos of one class often share a scene, which flatters them. "far" goes by the unknown ones.
    threshold = cfn.choose_threshold(gallery, emb[val], names[val], objective="far", target=target)
    metrics = cfn.open_set_metrics(cfn.with_threshold(gallery, threshold), test_emb, test.labels)
    # The photos that were held out join the gallery, new classes included, with no more training.
    gallery = cfn.build_gallery(emb, names, threshold=threshold)
    enrolled = cfn.open_set_metrics(gallery, test_emb, test.labels)["closed_set_accuracy"]
    shown = {k: metrics[k] for k in ("closed_set_accuracy", "known_accuracy", "far", "auc")}
    print(f"{name}:", *(f"{k} {v:.3f}" for k, v in shown.items()), f"all_enrolled {enrolled:.3f}")

cfn.save_checkpoint(args.out / "head", state)
cfn.save_gallery(args.out / "gallery.npz", gallery)
(args.out / "settings.json").write_text(json.dumps({"backbone": args.backbone}))

few = np.linspace(0, len(test.paths) - 1, 6, dtype=int)
queries, items = ([data.load_photo(p, size=128) for p in x] for x in (test.paths[few], train.paths))
panels = plots.neighbours(gallery, test_emb[few], test.labels[few], queries, items)
panels[0, 0].figure.savefig(args.out / "neighbours.png")
print(f"Saved the head, the gallery and neighbours.png in {args.out}")
