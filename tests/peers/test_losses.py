"""Parity with pytorch-metric-learning, calibrax and optax, wherever the docs say that we agree."""

import jax
import numpy as np
import pytest

import calibrax_fn as cfn
from tests.grid import CASE, CLASSES, GRID, assert_close, batch

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("default")]


def assert_agrees(case, peer, emb, labels, **options):
    value, grad = jax.value_and_grad(case.loss, 1)(case.params, emb, labels, **options)
    their_value, their_grad = peer.build(case.params, emb, labels)()
    assert value > 0.01
    assert_close(value, np.float32(their_value), 2e-5)
    assert_close(grad, np.asarray(their_grad), 1e-3 if case.name == "gsap" else 1e-4)


@pytest.mark.parametrize("case", GRID, ids=lambda case: case.name)
@pytest.mark.parametrize("seed", [0, 1])
def test_on_ragged_shuffled_batches(case, seed):
    from examples.benchmarks.peers import PEERS

    emb, labels = batch(seed, np.random.default_rng(seed).integers(CLASSES - 2, size=37))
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


def test_batch_hard_mining():
    import torch
    from pytorch_metric_learning import miners

    emb, labels = batch()
    mined = cfn.mine_batch_hard(emb, labels, distance="l2")
    theirs = miners.BatchHardMiner()(torch.tensor(emb), torch.tensor(labels))
    ours = [x[mined.mask].tolist() for x in (mined.anchors, mined.positives, mined.negatives)]
    assert ours == [x.tolist() for x in theirs]
