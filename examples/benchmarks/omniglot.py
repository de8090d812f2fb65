"""Train the reference CNN on Omniglot for 10 epochs, and score the unseen test classes.

    python examples/benchmarks/omniglot.py DATA_DIR

DATA_DIR holds `omniglot.npz`, with `{train,test}_{images,labels}` as 28×28 uint8 and integers
(Lake, Salakhutdinov and Tenenbaum, Science 2015; github.com/brendenlake/omniglot).
"""

import json
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import calibrax_fn as cfn


def convnet(key):
    """Three 3×3 convolutions with BatchNorm and pooling, from stock Equinox layers."""
    keys, layers = jax.random.split(key, 4), []
    for into, out, layer_key in zip((1, 32, 64), (32, 64, 64), keys, strict=False):
        layers += [
            eqx.nn.Conv2d(into, out, 3, padding=1, use_bias=False, key=layer_key),
            eqx.nn.BatchNorm(out, "batch", momentum=0.9, mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.MaxPool2d(2, 2),
        ]
    head = [eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(64 * 3 * 3, 128, key=keys[3])]
    return eqx.nn.Sequential(layers + head)


def run(folder, epochs=10):
    data = np.load(Path(folder) / "omniglot.npz")
    train, test = (data[f"{s}_images"][:, None].astype(np.float32) / 255 for s in ("train", "test"))
    model, model_state = eqx.nn.make_with_state(convnet)(jax.random.key(0))
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, epochs * -(-len(train) // 128)))
    state = cfn.init_train_state(
        model, None, optimizer, key=jax.random.key(1), model_state=model_state
    )
    train_epoch = cfn.make_train_epoch(cfn.supcon_loss, optimizer, sampler=cfn.class_balanced(4))
    start = time.perf_counter()
    state, _ = cfn.fit(train_epoch, state, train, data["train_labels"], epochs=epochs)
    seconds = time.perf_counter() - start
    emb = cfn.embed(state, test)
    metrics = cfn.retrieval_metrics(emb, data["test_labels"], include=("recall@1", "map@r"))
    return metrics | {"seconds": round(seconds)}


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1])))
