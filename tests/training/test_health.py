"""Training that does not train. Warnings are errors here, so each sound run shows there is none."""

from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import calibrax_fn as cfn
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

PIXELS, DIGITS = load_digits(return_X_y=True)
PIXELS, DIGITS = (PIXELS[:1200] / 16).astype("f4"), DIGITS[:1200]


def on_digits(model, loss, optimizer, epochs, model_state=None):
    state = cfn.init_train_state(model, None, optimizer, key=KEY, model_state=model_state)
    train_epoch = cfn.make_train_epoch(loss, optimizer, 80, sampler=cfn.class_balanced(8))
    return cfn.fit(train_epoch, state, PIXELS, DIGITS, epochs)


def fit(optimizer, epochs, loss=cfn.supcon_loss, labels=LABELS, batch_size=16, sampler=None):
    train_epoch = cfn.make_train_epoch(loss, optimizer, batch_size, sampler=sampler)
    inputs = np.resize(INPUTS, (len(labels), 6))
    return cfn.fit(train_epoch, linear_state(optimizer), inputs, labels, epochs)


def test_collapse_under_hardest_only_mining():
    run = partial(on_digits, eqx.nn.MLP(64, 16, 64, 2, key=KEY), optimizer=optax.adam(1e-2))
    with pytest.warns(UserWarning, match=r"collapsed.*hardest"):
        history = run(cfn.mined_loss(cfn.triplet_loss, cfn.mine_batch_hard), epochs=8)[1]
    assert history[-1]["loss"] == pytest.approx(0.2, abs=0.005)
    assert run(cfn.triplet_loss, epochs=8)[1][-1]["loss"] < 0.15


def test_a_model_that_starts_near_a_point_gets_time_to_spread_out():
    def shrink(params, emb, labels, key):
        return 1 + emb.var(0).sum()

    sgd, linear = optax.sgd(0.01), eqx.nn.Linear(6, 3, key=KEY)
    near_a_point = eqx.tree_at(lambda m: m.bias, linear, np.full(3, 100, "f4"))
    state = cfn.init_train_state(near_a_point, None, sgd, key=KEY)
    run = partial(cfn.fit, cfn.make_train_epoch(shrink, sgd, 4), state, INPUTS, LABELS)
    run(2)
    with pytest.warns(UserWarning, match="collapsed"):
        run(10)


@pytest.mark.filterwarnings("ignore:The loss has been exactly 0", "ignore:The embeddings have")
@pytest.mark.parametrize(
    "batches",
    [{"labels": LABELS * 0}, {"sampler": cfn.class_balanced(8), "batch_size": 8}],
    ids=["one label", "one class in each batch"],
)
def test_batches_with_no_negative(batches):
    with pytest.warns(UserWarning, match="no negatives to learn from"):
        fit(optax.sgd(0.1), 1, cfn.triplet_loss, **batches)


def test_a_loss_that_selects_nothing():
    with pytest.warns(UserWarning, match="exactly 0 from the first step"):
        fit(optax.sgd(0.1), 2, partial(cfn.triplet_loss, margin=0.0))


def test_epochs_past_the_end_of_a_schedule():
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.01, 2, 6))
    fit(optimizer, 6, batch_size=44)
    with pytest.warns(UserWarning, match=r"No weight has moved.*end of a schedule") as caught:
        fit(optimizer, 12, batch_size=44)
    assert len(caught) == 1


def test_a_plateau_that_is_fed_each_batch():
    def optimizer(**options):
        return optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau(**options))

    with pytest.warns(UserWarning, match=r"No weight has moved.*accumulation_size"):
        fit(optimizer(), 30, batch_size=8)
    fit(optimizer(accumulation_size=6), 30, batch_size=8)


def test_epochs_shorter_than_one_update_are_sound():
    assert fit(optax.MultiSteps(optax.sgd(0.1), 7), 5)[0].step == 15


def test_a_class_with_half_of_the_rows():
    labels = np.maximum(np.arange(400) // 10 - 19, 0)
    with pytest.warns(UserWarning, match=r"37% of the rows unseen.*largest class has 50%"):
        fit(optax.sgd(0.1), 1, labels=labels, batch_size=32, sampler=cfn.class_balanced(4))
    fit(optax.sgd(0.1), 1, labels=labels, batch_size=32)


def test_batchnorm_statistics_that_lag():
    def build(momentum):
        def block(key):
            norm = eqx.nn.BatchNorm(64, "batch", momentum=momentum, mode="batch")
            return [eqx.nn.Linear(64, 64, key=key), norm, eqx.nn.Lambda(jax.nn.relu)]

        a, b, c = jax.random.split(KEY, 3)
        return eqx.nn.Sequential([*block(a), *block(b), eqx.nn.Linear(64, 16, key=c)])

    def score(momentum):
        model, model_state = eqx.nn.make_with_state(build)(momentum)
        state = on_digits(model, cfn.supcon_loss, optax.adam(1e-3), 7, model_state)[0]
        return cfn.retrieval_metrics(cfn.embed(state, PIXELS), DIGITS)["map@r"]

    with pytest.warns(UserWarning, match="momentum=0.9"):
        lagging = score(0.99)
    assert score(0.9) > lagging + 0.05


def test_an_augmentation_that_normalises():
    sgd = optax.sgd(0.1)
    train_epoch = cfn.make_train_epoch(cfn.supcon_loss, sgd, 16, augment=lambda x, key: x / 255)
    with pytest.warns(UserWarning, match="`embed` does not run it"):
        cfn.fit(train_epoch, linear_state(sgd), INPUTS * 255, LABELS, 1)


def test_an_augmentation_may_give_floats_to_a_model_that_scales_integers():
    def apply(weight, model_state, batch, key, *, inference):
        return (batch / 255 if batch.dtype == np.uint8 else batch) @ weight, model_state

    sgd = optax.sgd(0.1)
    train_epoch = cfn.make_train_epoch(cfn.supcon_loss, sgd, 44, augment=lambda x, key: x / 255)
    state = cfn.init_train_state(INPUTS[:6], None, sgd, key=KEY, apply=apply)
    cfn.fit(train_epoch, state, (128 + 30 * INPUTS).clip(0, 255).astype("u1"), LABELS, 1)


def test_a_loss_that_has_fallen_to_zero_in_earlier_calls():
    sgd = optax.sgd(0.1)
    train_epoch = cfn.make_train_epoch(partial(cfn.triplet_loss, margin=0.0), sgd, 44)
    trained = train_epoch(linear_state(sgd), INPUTS, LABELS)[0]
    assert cfn.fit(train_epoch, trained, INPUTS, LABELS, 2)[1][0]["loss"] == 0


def test_dropout_drawn_from_a_counter_in_the_models_state_is_no_lag():
    def apply(weight, model_state, batch, key, *, inference):
        mean, count = model_state
        if inference:
            return (batch - mean[None]) @ weight, model_state
        kept = jax.random.bernoulli(jax.random.key(count), shape=batch.shape)
        mean = batch.mean(0)
        return (2 * kept * (batch - mean[None])) @ weight, (mean, count + 1)

    sgd, model_state = optax.sgd(0.1), (np.zeros(6, "f4"), np.zeros((), "i4"))
    state = cfn.init_train_state(
        INPUTS[:6], None, sgd, key=KEY, model_state=model_state, apply=apply
    )
    cfn.fit(cfn.make_train_epoch(cfn.supcon_loss, sgd, 44), state, INPUTS, LABELS, 1)
