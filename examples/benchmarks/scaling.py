"""Time and peak memory of each way to scale training, beside the plain epoch.

    python examples/benchmarks/scaling.py

Memory is the peak of a fresh process's own pages, less what it held before the data was opened.
That includes the compiler's. A memory map's pages are the system's to drop, and do not count. The
reading needs Linux.
"""

import multiprocessing
import re
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
from timing import best_times, header, keep_freed_memory, machine, row

import calibrax_fn as cfn

WIDTH, DIM, BATCH, CLASSES, EXAMPLES = 1024, 128, 1024, 10_240, 16_384
MODES = {
    "plain": {},
    "stream from a memory map": {"mapped": True},
    "micro_batch_size=256": {"micro_batch_size": 256},
    "compute_dtype=bfloat16": {"compute_dtype": "bfloat16"},
    "mesh of 2": {"devices": 2},
    "memory bank of 4096": {"bank": 4096},
    "two views": {"loss": cfn.two_view_loss(cfn.supcon_loss), "views": True},
    "Matryoshka, 3 sizes": {"loss": cfn.matryoshka_loss(cfn.supcon_loss, (32, 64, 128))},
    "ArcFace": {"proxies": True},
    "ArcFace, sample_rate=0.2": {"proxies": True, "sample_rate": 0.2},
    "ArcFace, mesh of 2, shard_classes": {"proxies": True, "devices": 2, "shard_classes": True},
}


def two_views(model, model_state, batch, key, *, inference):
    return tuple(jax.vmap(model)(x) for x in (batch, batch[:, ::-1])), model_state


def epoch_of(
    path,
    mapped=False,
    devices=1,
    bank=0,
    views=False,
    proxies=False,
    sample_rate=1,
    loss=cfn.supcon_loss,
    **options,
):
    key, optimizer, params = jax.random.key(0), optax.adam(1e-3), None
    inputs = np.load(path, mmap_mode="r") if mapped else jax.device_put(np.load(path))
    labels = np.arange(len(inputs)) // 4 % CLASSES
    if bank:
        loss, params = cfn.memory_bank_loss(loss), cfn.init_memory_bank(bank, DIM)
    if proxies:
        loss = partial(cfn.arcface_loss, sample_rate=sample_rate)
        params = cfn.init_proxies(CLASSES, DIM, key=key)
    mesh = jax.make_mesh((devices,), ("data",)) if devices > 1 else None
    model = eqx.nn.MLP(WIDTH, DIM, 512, 4, key=key)
    state = cfn.init_train_state(
        model, params, optimizer, key=key, apply=two_views if views else None
    )
    train_epoch = cfn.make_train_epoch(loss, optimizer, BATCH, mesh=mesh, **options)
    return partial(train_epoch, state, inputs, labels)


def own_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def peak_memory(path, name):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.block_until_ready(jax.numpy.zeros(1))
    readings = [own_megabytes()]
    worker = threading.Thread(target=lambda: jax.block_until_ready(epoch_of(path, **MODES[name])()))
    worker.start()
    while worker.is_alive():
        readings.append(own_megabytes())
        time.sleep(0.002)
    return max(readings) - readings[0]


def buffers(call):
    """The working memory of the compiled epoch on each device. A stream has no one program."""
    if isinstance(call.args[1], np.memmap):
        return ""
    compiled = jax.jit(call.func).lower(*call.args).compile()
    return f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f}"


def write_data(path, examples):
    data = np.lib.format.open_memmap(path, "w+", np.float32, (examples, WIDTH))
    np.random.default_rng(0).standard_normal(dtype=np.float32, out=data)
    return path


def main(folder):
    def memory(path, name):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return f"{pool.apply(peak_memory, (path, name)):.0f}"

    path = write_data(Path(folder) / "inputs.npy", EXAMPLES)
    print(machine("equinox"), end="\n\n")
    calls = {name: epoch_of(path, **mode) for name, mode in MODES.items()}
    seconds = best_times(calls, 0.1)
    print(header("mode", "epoch, s", "against plain", "peak MB", "XLA's buffers, MB"))
    for name, taken in seconds.items():
        print(
            row(
                name,
                f"{taken:.2f}",
                f"{taken / seconds['plain']:.2f}",
                memory(path, name),
                buffers(calls[name]),
            )
        )
    print()
    print(header("data, MB", "in memory, peak MB", "streamed, peak MB"))
    for times in (4, 24):
        path = write_data(Path(folder) / "large.npy", times * EXAMPLES)
        print(row(path.stat().st_size // 10**6, *(memory(path, name) for name in list(MODES)[:2])))


if __name__ == "__main__":
    keep_freed_memory()
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
