"""Match queries to 150 intents and reject those out of scope, with each of five losses.

python examples/clinc150.py DATA_DIR    # the folder that holds data_full.json
"""

import argparse
import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import calibrax_fn as cfn
from calibrax_fn import backbones, data

LOSSES = {
    "triplet": cfn.triplet_loss,
    "SupCon": cfn.supcon_loss,
    "Smooth-AP": cfn.smooth_ap_loss,
    "ArcFace": cfn.arcface_loss,
    "gSAP": cfn.gsap_loss,
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--losses", nargs="+", choices=LOSSES, default=LOSSES)
args = parser.parse_args()

clinc = json.loads((args.folder / "data_full.json").read_bytes())
splits = clinc["train"], clinc["val"] + clinc["oos_val"], clinc["test"] + clinc["oos_test"]
texts, (train_names, val_names, test_names) = zip(*(zip(*split) for split in splits))
(labels,), encoding = data.encode_labels(train_names)

# The backbone is frozen, so it runs once, and each head trains on its features.
backbone = backbones.load("sentence-transformers/all-MiniLM-L6-v2")
features = [backbones.features(backbone, split) for split in texts]


def scores(train, val, test):
    """No training query is labelled "oos", so those that are match nothing and count as unknown."""
    sides = test, test_names, train, train_names
    gallery = cfn.build_gallery(train, train_names)
    gallery = cfn.with_threshold(gallery, cfn.choose_threshold(gallery, val, val_names))
    decisions = cfn.open_set_metrics(gallery, test, test_names)
    ranking = cfn.retrieval_metrics(*sides, include=("recall@1", "map"))
    gap = cfn.global_metrics(*sides, include=("gap",))["gap"]
    return (
        ranking["recall@1"],
        ranking["map"],
        gap,
        decisions["known_accuracy"],
        1 - decisions["far"],
    )


def trained(loss):
    """For each seed, the embeddings of the three splits."""
    rates = {"model": optax.adam(1e-3), "loss": optax.adam(1e-2)}
    optimizer = optax.partition(rates, {"model": "model", "loss": "loss"})
    epoch = cfn.make_train_epoch(loss, optimizer, 128, sampler=cfn.class_balanced(4))
    for seed in range(args.seeds):
        head_key, proxy_key, key = jax.random.split(jax.random.key(seed), 3)
        head = eqx.nn.Linear(backbone.dim, 128, key=head_key)
        # As long as pytorch-metric-learning's. The shorter ones of `init_proxies` turn faster.
        proxies = cfn.Proxies(jax.random.normal(proxy_key, (encoding.num_classes, 1, 128)))
        params = proxies if loss is cfn.arcface_loss else None
        state = cfn.init_train_state(head, params, optimizer, key=key)
        state, _ = cfn.fit(epoch, state, features[0], labels, epochs=5, progress=False)
        yield [cfn.embed(state, split) for split in features]


print("| | recall@1 | mAP | global AP | in scope: right | out of scope: rejected |")
print("|---|---|---|---|---|---|")
for name, runs in {"frozen": [features], **{n: trained(LOSSES[n]) for n in args.losses}}.items():
    means = np.mean([scores(*run) for run in runs], 0)
    print(f"| {name} |", " | ".join(f"{100 * mean:.1f}" for mean in means), "|", flush=True)
