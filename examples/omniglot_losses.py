"""Train every supervised loss on Omniglot, with its defaults and the same budget.

python examples/omniglot_losses.py DATA_DIR
"""

import argparse
import inspect

import equinox as eqx
import jax
from omniglot import DIM, network, train
from omniglot_files import characters

import calibrax_fn as cfn

SUPERVISED = [
    name.removesuffix("_loss")
    for name in cfn.__all__
    if name.endswith("_loss")
    and name != "vicreg_loss"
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
        "siglip": cfn.init_logit_scale,
        "margin": cfn.init_boundary,
        "dynamic_soft_margin": cfn.init_running_histogram,
        "softmax": lambda: cfn.init_linear_head(classes, DIM, key=key),
        "subcenter_arcface": lambda: cfn.init_subcenters(classes, DIM, key=key),
        "soft_triple": lambda: cfn.init_proxies(classes, DIM, key=key, sub_centers=10),
    }
    return special.get(name, lambda: cfn.init_proxies(classes, DIM, key=key))()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--losses", nargs="+", choices=SUPERVISED, default=SUPERVISED)
    args = parser.parse_args()
    images, labels, _ = characters(args.folder, "train")
    unseen, unseen_labels, _ = characters(args.folder, "test")

    rows = {}
    for name in args.losses:
        params = params_for(name, labels.max() + 1, jax.random.key(1))
        # Pairs need positives in each batch. A proxy learns best if its examples come one by one.
        sampler = cfn.shuffled if hasattr(params, "weight") else cfn.class_balanced(4)
        loss = getattr(cfn, f"{name}_loss")
        state = train(centred, images, labels, loss, params, epochs=args.epochs, sampler=sampler)
        sides = cfn.embed(state, unseen[..., None]), unseen_labels
        scores = cfn.retrieval_metrics(*sides, include=("recall@1", "map@r"))
        rows[name] = scores["recall@1"], scores["map@r"], cfn.global_metrics(*sides)["gap"]

    print("| loss | recall@1 | MAP@R | global AP |\n|---|---|---|---|")
    for name in sorted(rows, key=lambda name: -rows[name][1]):
        print(f"| `{name}_loss` |", " | ".join(f"{100 * x:.1f}" for x in rows[name]), "|")


if __name__ == "__main__":
    main()
