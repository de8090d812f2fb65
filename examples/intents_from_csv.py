"""Match support queries to their intents, and say "unknown" to those that fit none.

python examples/intents_from_csv.py train.csv test.csv --ask "When will my card arrive?"
"""

import argparse

import equinox as eqx
import jax
import optax

import calibrax_fn as cfn
from calibrax_fn import backbones, data

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("train")
parser.add_argument("test")
parser.add_argument("--text", default="text", help="the column of queries")
parser.add_argument("--label", default="category", help="the column of intents")
parser.add_argument("--ask", nargs="+", help="new queries to answer")
args = parser.parse_args()

texts, names = data.read_table(args.train, args.text, args.label).values()
test_texts, test_names = data.read_table(args.test, args.text, args.label).values()
backbone = backbones.load("sentence-transformers/all-MiniLM-L6-v2")
features, test_features = (backbones.features(backbone, x) for x in (texts, test_texts))

# A fifth of the intents stay out of training, so that the threshold meets queries to reject.
split_key, head_key, key = jax.random.split(jax.random.key(0), 3)
fit, val = data.split_open_set(names, key=split_key)
(labels,), _ = data.encode_labels(names[fit])

optimizer = optax.adam(1e-3)
head = eqx.nn.Linear(backbone.dim, 128, key=head_key)
state = cfn.init_train_state(head, None, optimizer, key=key)
batch_size = 4 * min(32, len(set(labels)))
epoch = cfn.make_train_epoch(cfn.gsap_loss, optimizer, batch_size, sampler=cfn.class_balanced(4))
state, _ = cfn.fit(epoch, state, features[fit], labels, epochs=30)

for name, embed in (("frozen", lambda x: x), ("trained", lambda x: cfn.embed(state, x))):
    emb, test_emb = embed(features), embed(test_features)
    gallery = cfn.build_gallery(emb[fit], names[fit])
    gallery = cfn.with_threshold(gallery, cfn.choose_threshold(gallery, emb[val], names[val]))
    metrics = cfn.open_set_metrics(gallery, test_emb, test_names)
    # The rows that were held out join the gallery, new intents included, with no more training.
    gallery = cfn.enrol(gallery, emb[val], names[val])
    enrolled = cfn.open_set_metrics(gallery, test_emb, test_names)["closed_set_accuracy"]
    shown = {k: metrics[k] for k in ("closed_set_accuracy", "known_accuracy", "far", "auc")}
    print(f"{name}:", *(f"{k} {v:.3f}" for k, v in shown.items()), f"all_enrolled {enrolled:.3f}")

if args.ask:
    model = {"backbone": backbone, "head": cfn.get_model(state)}
    answers = cfn.predict(gallery, backbones.features(model, args.ask))
    for text, label, best, score in zip(args.ask, answers.labels, answers.best, answers.scores):
        print(f"{text} -> {label} (nearest: {best}, {score:.2f})")
