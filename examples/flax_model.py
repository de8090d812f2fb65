"""Train a Flax NNX model, with BatchNorm and dropout, on scikit-learn's digits. Needs `flax`."""

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import calibrax_fn as cfn


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)
        self.head = nnx.Linear(128, 32, rngs=rngs)

    def __call__(self, batch, key, *, inference):
        hidden = nnx.relu(self.norm(self.hidden(batch), use_running_average=inference))
        return self.head(self.dropout(hidden, deterministic=inference, rngs=nnx.Rngs(key)))


# The trainer holds the arrays: parameters to optimise, and statistics to carry along.
graph, params, statistics = nnx.split(Encoder(nnx.Rngs(0)), nnx.Param, nnx.BatchStat)


def apply(params, statistics, batch, key, *, inference):
    # BatchNorm updates its variables in place, so it gets copies.
    model = nnx.merge(graph, params, statistics, copy=True)
    emb = model(batch, key, inference=inference)
    return emb, nnx.state(model, nnx.BatchStat)


pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(pixels / 16, digits, random_state=0)

optimizer = optax.adamw(3e-3)
start = cfn.init_train_state(
    params, None, optimizer, key=jax.random.key(0), model_state=statistics, apply=apply
)
train_epoch = cfn.make_train_epoch(
    cfn.supcon_loss, optimizer, batch_size=80, sampler=cfn.class_balanced(per_class=8)
)
trained, _ = cfn.fit(train_epoch, start, x_train, y_train, epochs=20)

for name, state in (("before", start), ("after", trained)):
    metrics = cfn.retrieval_metrics(cfn.embed(state, x_test), y_test, include=("recall@1", "map@r"))
    print(f"{name:>6} training:", "  ".join(f"{k} {v:.3f}" for k, v in metrics.items()))

# An ordinary Flax model again.
encoder = nnx.merge(graph, cfn.get_model(trained), cfn.get_model_state(trained))
