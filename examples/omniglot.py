"""Learn to match handwritten characters from scratch, and score alphabets that were never seen.

python examples/omniglot.py DATA_DIR
"""

import argparse
import json
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from omniglot_files import characters, one_shot_runs

import calibrax_fn as cfn
from calibrax_fn import data

DIM, BATCH = 128, 128
# The channels, the kernel's size and the stride of each convolution.
LAYERS = (32, 5, 2), (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 1)


def network(key):
    layers, into = [eqx.nn.Lambda(lambda x: data.normalize_images(x).transpose(2, 0, 1))], 1
    head_key, *keys = jax.random.split(key, 1 + len(LAYERS))
    for (out, size, stride), key in zip(LAYERS, keys):
        layers += [
            eqx.nn.Conv2d(into, out, size, stride, size // 2, use_bias=False, key=key),
            eqx.nn.BatchNorm(out, "batch", momentum=0.9, mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
        ]
        into = out
    head = eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(into * 4 * 4, DIM, key=head_key)
    return eqx.nn.Sequential([*layers, *head])


def train(network, images, labels, loss, loss_params=None, *, epochs, sampler, seed=0):
    model_key, key = jax.random.split(jax.random.key(seed))
    model, model_state = eqx.nn.make_with_state(network)(model_key)
    steps = epochs * -(-len(images) // BATCH)
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 20, steps)
    optimizer = optax.adamw(rate, weight_decay=0.1)
    state = cfn.init_train_state(model, loss_params, optimizer, key=key, model_state=model_state)
    train_epoch = cfn.make_train_epoch(
        loss, optimizer, BATCH, sampler=sampler, augment=data.affine_jitter()
    )
    return cfn.fit(train_epoch, state, images[..., None], labels, epochs=epochs)[0]


def turns(images):
    """Each image turned and mirrored in all eight ways, each of which is a character of its own."""
    return [np.rot90(x, k, (1, 2)) for x in (images, images[:, :, ::-1]) for k in range(4)]


def embed(state, images):
    """The embeddings of all eight views side by side, which works like an ensemble."""
    return jnp.hstack([cfn.normalize(cfn.embed(state, x[..., None])) for x in turns(images)])


def one_shot(state, supports, queries, answers):
    supports, queries = (
        embed(state, np.concatenate(x)).reshape(*x.shape[:2], -1) for x in (supports, queries)
    )
    guesses = jax.vmap(cfn.cosine_similarity)(queries, supports).argmax(-1)
    return float(np.mean(np.asarray(guesses) == answers))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validate", action="store_true", help="score every 4th training alphabet")
    args = parser.parse_args()

    images, labels, alphabets = characters(args.folder, "train")
    if args.validate:
        held = np.isin(alphabets, np.unique(alphabets)[::4])
        unseen, unseen_labels, runs = images[held], labels[held], None
        images, labels = images[~held], labels[~held]
    else:
        unseen, unseen_labels, _ = characters(args.folder, "test")
        runs = one_shot_runs(args.folder)

    views = np.concatenate(turns(images))
    classes = np.concatenate([8 * labels + view for view in range(8)])
    loss, sampler = partial(cfn.supcon_loss, temperature=0.05), cfn.class_balanced(4)
    state = train(
        network, views, classes, loss, epochs=args.epochs, sampler=sampler, seed=args.seed
    )

    emb = embed(state, unseen)
    scores = cfn.retrieval_metrics(emb, unseen_labels, include=("recall@1", "map@r"))
    print(json.dumps(scores | ({"one_shot": one_shot(state, *runs)} if runs else {})))


if __name__ == "__main__":
    main()
