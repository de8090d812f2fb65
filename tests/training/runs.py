"""Small data and models, and runs with everything switched on that a test can start and kill."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import calibrax_fn as cfn

LABELS = np.arange(44) % 4
_random = np.random.default_rng(0)
INPUTS = (_random.normal(size=(4, 6))[LABELS] + _random.normal(size=(44, 6))).astype("f4")
KEY = np.array([0, 0], np.uint32)

MODES = ["stream", "cache", "mesh", "bank", "views", "bfloat16", "distractors"]


def linear_state(optimizer, loss_params=None, key=None):
    key = jax.random.key(0) if key is None else key
    return cfn.init_train_state(eqx.nn.Linear(6, 3, key=KEY), loss_params, optimizer, key=key)


def stateful(key, norm=None):
    first, second = jax.random.split(key)
    return eqx.nn.Sequential(
        [
            eqx.nn.Linear(6, 8, key=first),
            norm or eqx.nn.BatchNorm(8, "batch", mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Dropout(0.2),
            eqx.nn.Linear(8, 3, key=second),
        ]
    )


def jitter(batch, key):
    return batch + 0.1 * jax.random.normal(key, batch.shape)


def both_views(model, model_state, views, key, *, inference):
    keys = jax.random.split(key, (2, len(views[0])))
    return tuple(jax.vmap(model)(x, key=k) for x, k in zip(views, keys)), model_state


def everything(mode="plain"):
    """The arguments of `fit`, for a run in one of the `MODES`.

    Dropout, BatchNorm, augmentation, a schedule, accumulation, proxies and a bfloat16 leaf are on,
    wherever the mode allows them.
    """
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.02, 20))
    model, model_state = eqx.nn.make_with_state(stateful)(KEY)
    proxies = jax.tree.map(lambda x: x.astype("bfloat16"), cfn.init_proxies(12, 3, key=KEY))
    params, labels, apply = {"arc": proxies, "pairs": None}, LABELS, None
    losses = {"arc": cfn.arcface_loss, "pairs": cfn.triplet_loss}
    options = {"accumulation_steps": 4, "sampler": cfn.class_balanced(4), "augment": jitter}
    if mode in ("cache", "views"):
        model, model_state = stateful(KEY, eqx.nn.LayerNorm(8)), None
    if mode == "stream":
        options["accumulation_steps"] = 2
    elif mode == "cache":
        options["micro_batch_size"] = 3
    elif mode == "mesh":
        losses["arc"] = partial(cfn.arcface_loss, sample_rate=0.7)
        options |= {"mesh": jax.make_mesh((4,), ("data",)), "shard_classes": True}
    elif mode == "bank":
        losses["pairs"] = cfn.memory_bank_loss(
            cfn.matryoshka_loss(cfn.supcon_loss, (2, 3)), warmup=2
        )
        params["pairs"] = cfn.init_memory_bank(100, 3)
    elif mode == "views":
        losses = {"clip": cfn.two_tower_loss(cfn.learned_temperature(cfn.ntxent_loss))}
        params, labels, apply = {"clip": cfn.init_logit_scale()}, None, both_views
        options |= {"sampler": None, "augment": lambda x, key: (x, jitter(x, key))}
    elif mode == "bfloat16":
        options["compute_dtype"] = "bfloat16"
    elif mode == "distractors":
        labels = np.maximum(LABELS, np.arange(44) - 32)
        options["sampler"] = cfn.class_balanced(3, distractors=2)
    state = cfn.init_train_state(
        model,
        cfn.init_combined(params),
        optimizer,
        key=jax.random.key(0),
        model_state=model_state,
        apply=apply,
    )
    train_epoch = cfn.make_train_epoch(cfn.combined_loss(losses), optimizer, 8, **options)
    return train_epoch, state, INPUTS, labels


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def train(mode, folder, kill_at):
    """Train for 6 epochs; `kill_at` is `"epoch"`, `"save"`, `"part-way"` or `"never"`."""

    def callback(state, metrics):
        if metrics["epoch"] == 4 and kill_at == "epoch":
            die()
        if metrics["epoch"] == 5 and kill_at == "save":
            Path.replace = die
        return {"score": [0.2, 0.9, 0.5, 0.6, 0.7, 0.8][metrics["epoch"] - 1]}

    def read(index):
        if kill_at == "part-way" and (Path(folder) / "epoch-000002-batch-000000002").exists():
            die()
        return INPUTS[index]

    train_epoch, state, inputs, labels = everything(mode)
    options = {"checkpoint_dir": folder, "epoch_callback": callback, "monitor": "score"}
    options["mode"] = "max"
    if mode == "stream":
        workers = 0 if kill_at == "part-way" else 3
        inputs = cfn.stream(range(44), transform=read, num_workers=workers, chunk_bytes=1)
        options["checkpoint_batches"] = 2
    return cfn.fit(train_epoch, state, inputs, labels, epochs=6, **options)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    train(*sys.argv[1:])
