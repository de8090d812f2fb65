"""Learn an embedding of scikit-learn's handwritten digits, then resume a run bit for bit."""

import tempfile

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import optax
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from sklearn.model_selection import train_test_split

import calibrax_fn as cfn

pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(pixels / 16, digits, random_state=0)

model_key, run_key = jax.random.split(jax.random.key(0))
model = eqx.nn.MLP(64, 32, width_size=128, depth=2, key=model_key)
optimizer = optax.adamw(3e-3)
start = cfn.init_train_state(model, None, optimizer, key=run_key)
train_epoch = cfn.make_train_epoch(
    cfn.supcon_loss, optimizer, batch_size=80, sampler=cfn.class_balanced(per_class=8)
)

trained, history = cfn.fit(train_epoch, start, x_train, y_train, epochs=20)

figure, panels = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
for name, state, panel in zip(("before", "after"), (start, trained), panels, strict=True):
    emb = cfn.embed(state, x_test)
    metrics = cfn.retrieval_metrics(emb, y_test, include=("recall@1", "map@r", "map"))
    print(f"{name:>6} training:", "  ".join(f"{k} {v:.3f}" for k, v in metrics.items()))
    flat = TSNE(metric="cosine", random_state=0).fit_transform(emb)
    dots = panel.scatter(*flat.T, c=y_test, cmap="tab10", s=12)
    panel.set(title=f"Held-out digits {name} training (t-SNE)", xticks=[], yticks=[])
figure.legend(*dots.legend_elements(), loc="outside right center")
figure.savefig("embedding.png", dpi=120)
print("Saved embedding.png")

# Stop after 18 epochs; called again with the same folder, `fit` carries on from the checkpoint.
with tempfile.TemporaryDirectory() as folder:
    for epochs in (18, 20):
        resumed, _ = cfn.fit(
            train_epoch, start, x_train, y_train, epochs, checkpoint_dir=folder, progress=False
        )
print("The resumed run equals the unbroken one:", bool(eqx.tree_equal(resumed, trained)))
