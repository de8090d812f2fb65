"""Train every supervised loss on Omniglot, with its defaults and the same budget.

python examples/omniglot_losses.py DATA_DIR
python examples/omniglot_losses.py DATA_DIR --tuned    # those whose defaults do badly here
"""

import argparse
import inspect
from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax
from omniglot import BATCH, DIM, network, train
from omniglot_files import characters

import calibrax_fn as cfn

SUPERVISED = [
    name.removesuffix("_loss")
    for name in cfn.__all__
    if name.endswith("_loss")
    and name not in ("vicreg_loss", "center_loss")
    and "labels" in inspect.signature(getattr(cfn, name)).parameters
]


def centred(key):
    """In a run this short, the losses over classes need embeddings that are spread out at once."""
    norm = eqx.nn.BatchNorm(DIM, "batch", momentum=0.9, mode="batch", channelwise_affine=False)
    return eqx.nn.Sequential([*network(key).layers, norm])


def params_for(name, classes, key):
    """What a loss learns. Most of those that learn anything have one proxy for each class."""
    if inspect.signature(getattr(cfn, f"{name}_loss")).parameters["params"].annotation is None:
        return None
    special = {
        "adaface": lambda: cfn.init_adaface(classes, DIM, key=key),
        "siglip": cfn.init_logit_scale,
        "margin": cfn.init_boundary,
        "dynamic_soft_margin": cfn.init_running_histogram,
        "softmax": lambda: cfn.init_linear_head(classes, DIM, key=key),
        "subcenter_arcface": lambda: cfn.init_subcenters(classes, DIM, key=key),
        "soft_triple": lambda: cfn.init_proxies(classes, DIM, key=key, sub_centers=10),
    }
    return special.get(name, lambda: cfn.init_proxies(classes, DIM, key=key))()


def scaled_n_pairs(params, emb, labels, key, *, where=None):
    """The N-pair loss has no temperature, so the embeddings' norm stands in for one."""
    return cfn.n_pairs_loss(None, 3.5 * cfn.normalize(emb), labels, where=where, normalize=False)


def tuned_losses(steps):
    """Settings that were chosen with `--validate`."""

    def linear(start, end):
        return optax.linear_schedule(start, end, steps)

    def geometric(start, end):
        return optax.exponential_decay(start, steps, end / start)

    scheduled, squared = cfn.scheduled_loss, partial(cfn.proxy_nca_loss, distance="l2_squared")
    return {
        "nca": scheduled(cfn.nca_loss, scale=linear(5, 15)),
        "ntxent": scheduled(cfn.ntxent_loss, temperature=geometric(0.1, 0.05)),
        "proxy_anchor": scheduled(cfn.proxy_anchor_loss, scale=geometric(4, 16)),
        "proxy_nca": scheduled(squared, scale=linear(5, 15)),
        "dynamic_soft_margin": cfn.mined_loss(
            cfn.dynamic_soft_margin_loss, cfn.mine_hard_negatives
        ),
        "n_pairs": scaled_n_pairs,
        "generalized_lifted_structure": partial(
            cfn.generalized_lifted_structure_loss, distance="euclidean"
        ),
        "lifted_structure": partial(cfn.lifted_structure_loss, distance="euclidean"),
        "contrastive": scheduled(cfn.contrastive_loss, margin=linear(16, 24)),
        "sphereface": scheduled(cfn.sphereface_loss, annealing=geometric(1000, 5)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--losses", nargs="+", choices=SUPERVISED)
    parser.add_argument("--tuned", action="store_true", help="use the settings of `tuned_losses`")
    parser.add_argument("--validate", action="store_true", help="score every 4th training alphabet")
    args = parser.parse_args()
    images, labels, alphabets = characters(args.folder, "train")
    if args.validate:
        held = np.isin(alphabets, np.unique(alphabets)[::4])
        unseen, unseen_labels = images[held], labels[held]
        images, labels = images[~held], np.unique(labels[~held], return_inverse=True)[1]
    else:
        unseen, unseen_labels, _ = characters(args.folder, "test")
    tuned = tuned_losses(args.epochs * -(-len(images) // BATCH)) if args.tuned else {}

    rows = {}
    for name in args.losses or tuned or SUPERVISED:
        params = params_for(name, labels.max() + 1, jax.random.key(1))
        loss = tuned.get(name, getattr(cfn, f"{name}_loss"))
        # Pairs need positives in each batch. A proxy learns best if its examples come one by one.
        balanced = cfn.class_balanced(2 if loss is scaled_n_pairs else 4)
        sampler = (
            cfn.shuffled if hasattr(getattr(params, "proxies", params), "weight") else balanced
        )
        state = train(centred, images, labels, loss, params, epochs=args.epochs, sampler=sampler)
        sides = cfn.embed(state, unseen[..., None]), unseen_labels
        scores = cfn.retrieval_metrics(*sides, include=("recall@1", "map@r"))
        rows[name] = scores["recall@1"], scores["map@r"], cfn.global_metrics(*sides)["gap"]

    print("| loss | recall@1 | MAP@R | global AP |\n|---|---|---|---|")
    for name in sorted(rows, key=lambda name: -rows[name][1]):
        print(f"| `{name}_loss` |", " | ".join(f"{100 * x:.1f}" for x in rows[name]), "|")


if __name__ == "__main__":
    main()
