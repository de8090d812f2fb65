"""Small data and models, and a run with everything switched on that a test can start and kill."""

import os
import signal
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import calibrax_fn as cfn

KEY = jax.random.key(0)
LABELS = np.arange(44) % 4
_random = np.random.default_rng(0)
INPUTS = (_random.normal(size=(4, 6))[LABELS] + _random.normal(size=(44, 6))).astype("f4")


def linear_state(optimizer, loss_params=None, key=KEY):
    return cfn.init_train_state(eqx.nn.Linear(6, 3, key=KEY), loss_params, optimizer, key=key)


def stateful(key):
    first, second = jax.random.split(key)
    return eqx.nn.Sequential(
        [
            eqx.nn.Linear(6, 8, key=first),
            eqx.nn.BatchNorm(8, "batch", mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Dropout(0.2),
            eqx.nn.Linear(8, 3, key=second),
        ]
    )


def jitter(batch, key):
    return batch + 0.1 * jax.random.normal(key, batch.shape)


def everything():
    """Dropout, BatchNorm, augmentation, a schedule, accumulation, proxies and a bfloat16 leaf."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.02, 20))
    model, model_state = eqx.nn.make_with_state(stateful)(KEY)
    proxies = jax.tree.map(lambda x: x.astype("bfloat16"), cfn.init_proxies(4, 3, key=KEY))
    params = cfn.init_combined({"arc": proxies, "pairs": None})
    loss = cfn.combined_loss({"arc": cfn.arcface_loss, "pairs": cfn.triplet_loss})
    state = cfn.init_train_state(model, params, optimizer, key=KEY, model_state=model_state)
    return cfn.make_train_epoch(loss, optimizer, 8, 4, cfn.class_balanced(4), jitter), state


def main(folder, kill_at):
    """Train for 6 epochs; `kill_at` is `"epoch"`, `"save"` or `"never"`."""

    def callback(state, metrics):
        if metrics["epoch"] == 4 and kill_at == "epoch":
            os.kill(os.getpid(), signal.SIGKILL)
        if metrics["epoch"] == 5 and kill_at == "save":
            Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        return {"score": [0.2, 0.9, 0.5, 0.6, 0.7, 0.8][metrics["epoch"] - 1]}

    options = {"checkpoint_dir": folder, "epoch_callback": callback, "monitor": "score"}
    cfn.fit(*everything(), INPUTS, LABELS, epochs=6, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
