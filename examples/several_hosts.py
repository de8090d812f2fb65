"""Train on several hosts: run this once on each, with a checkpoint folder that all can reach.

To try it on one machine, with two processes of two CPU devices each:

    python examples/several_hosts.py run --coordinator 127.0.0.1:9911 --processes 2 --id 0 &
    python examples/several_hosts.py run --coordinator 127.0.0.1:9911 --processes 2 --id 1

Under Slurm or on a TPU pod, `jax.distributed.initialize()` needs no arguments.
"""

import argparse

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits

import calibrax_fn as cfn


def train(checkpoint_dir, epochs=4, epoch_callback=None):
    """Every process makes the same calls, with the same keys. Each loads only its own rows."""
    pixels, digits = load_digits(return_X_y=True)
    inputs, labels = cfn.stream(pixels[:1200] / 16), digits[:1200]
    model_key, loss_key, key = jax.random.split(jax.random.key(0), 3)
    mesh = jax.make_mesh((jax.device_count(),), ("data",))

    optimizer = optax.adam(3e-3)
    loss = cfn.combined_loss({"proxies": cfn.cosface_loss, "pairs": cfn.supcon_loss})
    classes = 10 + -10 % mesh.size  # Sharding needs a multiple of the devices.
    params = cfn.init_combined(
        {"proxies": cfn.init_proxies(classes, 16, key=loss_key), "pairs": None}
    )
    state = cfn.init_train_state(
        eqx.nn.MLP(64, 16, 64, 1, key=model_key), params, optimizer, key=key
    )
    train_epoch = cfn.make_train_epoch(loss, optimizer, 64, mesh=mesh, shard_classes=True)
    state, _ = cfn.fit(
        train_epoch,
        state,
        inputs,
        labels,
        epochs,
        checkpoint_dir=checkpoint_dir,
        epoch_callback=epoch_callback,
    )
    metrics = cfn.retrieval_metrics(cfn.embed(state, pixels[1200:] / 16), digits[1200:])
    print(f"Process {jax.process_index()}: recall@1 {metrics['recall@1']:.3f}")
    return state


def connect(coordinator, processes, process_id):
    """Join the other processes. It must come before any other use of JAX."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkpoint_dir")
    parser.add_argument("--coordinator", required=True, help="host:port of process 0")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--id", type=int, required=True)
    given = parser.parse_args()
    connect(given.coordinator, given.processes, given.id)
    train(given.checkpoint_dir)
