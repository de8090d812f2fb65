"""Parity with pytorch-metric-learning, calibrax and optax, wherever the docs say that we agree."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calibrax_fn as cfn
from tests.grid import CASE, CLASSES, GRID, assert_close, batch, views

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("default")]


def ragged(seed):
    return batch(seed, np.random.default_rng(seed).integers(CLASSES - 2, size=37))


def assert_agrees(case, peer, emb, labels, **options):
    value, grad = jax.value_and_grad(case.loss, 1)(case.params, emb, labels, **options)
    given, pull_back = jax.vjp(lambda x: jnp.stack(views(x)) if case.adapted else x, emb)
    their_value, their_grad = peer.build(case.params, given, labels)()
    (their_grad,) = pull_back(np.asarray(their_grad))
    assert abs(value) > 0.01
    assert_close(value, np.float32(their_value), 2e-5)
    assert_close(grad, their_grad, 1e-3 if case.name == "gsap" else 1e-4)


# No peer has AdaFace. Its float64 loop holds it to the paper's formula.
@pytest.mark.parametrize("case", [c for c in GRID if c.name != "adaface"], ids=lambda c: c.name)
@pytest.mark.parametrize("seed", [0, 1])
def test_on_ragged_shuffled_batches(case, seed):
    from examples.benchmarks.peers import PEERS

    emb, labels = ragged(seed)
    if case.name == "arcface":  # calibrax has no branch past π − margin.
        near = np.asarray(cfn.class_logits(case.params, emb))[np.arange(37), labels] > -0.8
        emb, labels = emb[near], labels[near]
    peers = [p for k, row in PEERS.items() if k.split()[0] == case.name for p in row]
    peers = [peer for peer in peers if peer.equals is not None]
    assert peers
    for peer in peers:
        assert_agrees(case, peer, emb, labels, **peer.equals)


def test_arcface_past_the_branch():
    from examples.benchmarks.peers import PEERS

    case, (emb, labels) = CASE["arcface"], batch()
    assert_agrees(case, PEERS["arcface"][0], 0.3 * emb - case.params.weight[labels, 0], labels)


@pytest.mark.parametrize("name", ["supcon", "proxy_anchor"])
def test_calibrax_agrees_once_every_class_is_present_twice(name):
    from examples.benchmarks.peers import PEERS

    labels = np.random.default_rng(0).permutation(37) % CLASSES
    assert_agrees(CASE[name], PEERS[name][1], *batch(0, labels))


def test_the_running_histogram_stays_level_over_several_batches():
    import torch
    from pytorch_metric_learning import losses

    theirs, params = losses.DynamicSoftMarginLoss(), cfn.init_running_histogram()
    for emb, labels in map(ragged, range(3)):
        value, aux = cfn.dynamic_soft_margin_loss(params, emb, labels, has_aux=True)
        params = aux["params"]
        assert_close(value, theirs(torch.tensor(emb), torch.tensor(labels)).numpy(), 2e-5)
        assert_close(params.mass, theirs.hist.numpy())


def test_mislabelled_examples():
    import torch
    from pytorch_metric_learning import losses

    (emb, labels), proxies = ragged(0), CASE["subcenter_arcface"].params
    theirs = losses.SubCenterArcFaceLoss(CLASSES, emb.shape[1])
    theirs.weight.data = torch.tensor(proxies.weight).flatten(0, 1)
    outliers = theirs.get_outliers(torch.tensor(emb), torch.tensor(labels))[0].tolist()
    assert 0 < len(outliers) < len(emb)
    assert np.flatnonzero(cfn.find_mislabelled(proxies, emb, labels)).tolist() == sorted(outliers)


@pytest.mark.parametrize(
    ("ours", "name"),
    [
        (partial(cfn.mine_batch_hard, distance="l2"), "BatchHardMiner"),
        (cfn.mine_easy_positive, "BatchEasyHardMiner"),
        (cfn.mine_multi_similarity, "MultiSimilarityMiner"),
        (cfn.mine_pair_margin, "PairMarginMiner"),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_miners_select_the_same_pairs(ours, name, seed):
    import torch
    from pytorch_metric_learning import miners

    emb, labels = ragged(seed)
    found = [x.tolist() for x in getattr(miners, name)()(torch.tensor(emb), torch.tensor(labels))]
    theirs = sorted(zip(found[0], found[1])), sorted(zip(found[-2 if found[3:] else 0], found[-1]))
    mined = ours(emb, labels)
    if isinstance(mined, cfn.MinedPairs):
        sides = [np.nonzero(side) for side in (mined.positive, mined.negative)]
    else:
        sides = [
            (mined.anchors[mined.mask], x[mined.mask]) for x in (mined.positives, mined.negatives)
        ]
    assert all(theirs)
    assert tuple(sorted(zip(a.tolist(), b.tolist())) for a, b in sides) == theirs


def test_distance_weighted_negatives_have_the_same_distribution():
    import torch
    from pytorch_metric_learning import miners

    (emb, labels), draws = batch(), 1000
    torch.manual_seed(0)
    counts = np.zeros((2, len(emb), len(emb)))
    for _ in range(draws):
        a, _, n = miners.DistanceWeightedMiner()(torch.tensor(emb), torch.tensor(labels))
        np.add.at(counts[0], (a, n), 1)
    keys = jax.random.split(jax.random.key(0), 10 * draws)
    mined = jax.device_get(jax.vmap(partial(cfn.mine_distance_weighted, emb, labels))(keys))
    np.add.at(counts[1], (mined.anchors[mined.mask], mined.negatives[mined.mask]), 1)
    theirs, ours = counts / np.maximum(counts.sum(2, keepdims=True), 1)
    assert ours.max() > 0.2
    assert np.abs(ours - theirs).max() < 0.05
