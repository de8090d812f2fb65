"""Time an epoch beside the same steps in a Python loop, for a CNN and an MLP.

python examples/benchmarks/epoch.py
"""

import equinox as eqx
import jax
import numpy as np
import optax
from omniglot import convnet
from timing import best_times, keep_freed_memory, print_header, print_machine, print_row

import calibrax_fn as cfn


def compare(name, model, model_state, shape, steps):
    key, optimizer = jax.random.key(0), optax.adamw(1e-3)
    inputs = jax.random.normal(key, (128 * steps, *shape))
    labels = jax.device_put(np.arange(len(inputs)) // 4)
    batches = list(zip(inputs.reshape(steps, 128, *shape), labels.reshape(steps, 128)))
    start = cfn.init_train_state(model, None, optimizer, key=key, model_state=model_state)
    step = jax.jit(cfn.make_train_step(cfn.supcon_loss, optimizer))
    epoch = cfn.make_train_epoch(cfn.supcon_loss, optimizer, sampler=cfn.class_balanced(4))
    jitted = jax.jit(epoch)

    def loop():
        state = start
        for batch in batches:
            state, _ = step(state, *batch)
        return state

    calls = {
        "jitted": lambda: jitted(start, inputs, labels),
        "plain": lambda: epoch(start, inputs, labels),
        "loop": loop,
    }
    ms = {k: 1000 * seconds / steps for k, seconds in best_times(calls).items()}
    print_row(name, *(f"{x:.2f}" for x in (*ms.values(), ms["jitted"] / ms["loop"])))


if __name__ == "__main__":
    keep_freed_memory()
    print_machine("equinox")
    print_header(
        "model (ms per step)", "jitted epoch", "plain epoch", "Python loop", "epoch / loop"
    )
    compare("CNN", *eqx.nn.make_with_state(convnet)(jax.random.key(0)), (1, 28, 28), steps=20)
    compare("MLP", eqx.nn.MLP(384, 128, 256, 1, key=jax.random.key(0)), None, (384,), steps=200)
