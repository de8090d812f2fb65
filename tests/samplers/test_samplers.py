import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrax_fn as cfn


def draw(labels, per_class, batch_size, seed=0):
    sampler, key = cfn.class_balanced(per_class), jax.random.key(seed)
    return jax.device_get(sampler(key, labels, size=len(labels), batch_size=batch_size))


@pytest.mark.parametrize("size", [3, 8, 21])
def test_shuffled_uses_every_example_once(size):
    batches = jax.device_get(cfn.shuffled(jax.random.key(0), None, size=size, batch_size=8))
    assert batches.indices.shape == (-(-size // 8), 8)
    assert sorted(batches.indices[batches.mask]) == list(range(size))
    assert batches.indices.max() < size


@given(st.integers(0, 10**6), st.floats(0.3, 1.0))
def test_balanced_batches_for_any_class_sizes(seed, evenness):
    random = np.random.default_rng(seed)
    tail = random.choice(12, 66, p=(p := evenness ** np.arange(12)) / p.sum())
    labels = random.permutation(np.concatenate([np.arange(4), tail])) * 1000 - 5
    batches = draw(labels, 3, 12, seed)
    assert batches.indices.shape == (6, 12)
    for rows, mask in zip(batches.indices, batches.mask):
        assert len(set(rows[mask])) == mask.sum()
        classes, counts = np.unique(labels[rows[mask]], return_counts=True)
        assert len(classes) == 4
        assert counts.tolist() == [min(3, (labels == c).sum()) for c in classes]


def test_three_classes_of_four():
    labels = np.repeat([0, 1, 2], 4)
    for seed in range(20):
        indices = draw(labels, 2, 4, seed).indices
        assert [len(set(row)) for row in labels[indices]] == [2, 2, 2]
        assert sorted(indices.ravel()) == list(range(12))


def test_classes_of_unequal_size_are_visited_evenly():
    labels = np.repeat(np.arange(20), np.arange(20) + 5)
    visits = np.array(
        [np.bincount(draw(labels, 4, 16, s).indices.ravel(), minlength=290) for s in range(100)]
    )
    assert visits.max() <= 2
    assert np.abs(visits.mean(0) - 304 / 290).max() < 0.2


def test_classes_meet_new_neighbours_within_an_epoch():
    labels = np.repeat(np.arange(64), 20)
    classes = labels[draw(labels, 4, 32).indices]
    met = [len(set(classes[(classes == c).any(1)].ravel())) - 1 for c in range(64)]
    assert np.mean(met) > 24  # Five batches with seven others each; the same seven would give 7.


def test_too_few_classes():
    labels, sampler = np.arange(12) % 2, cfn.class_balanced(2)
    with pytest.raises(ValueError, match="needs 3 classes"):
        draw(labels, 2, 6)
    with pytest.raises(ValueError, match="must divide"):
        draw(labels, 2, 5)
    traced = jax.jit(lambda y: sampler(jax.random.key(0), y, size=12, batch_size=6))(labels)
    assert not traced.feasible


def test_distractors_are_classes_of_one_and_take_turns():
    labels = np.random.default_rng(0).permutation(np.r_[np.arange(48) % 6, 100:112])
    sampler = cfn.class_balanced(4, distractors=2)
    batches = jax.device_get(sampler(jax.random.key(0), labels, size=60, batch_size=10))
    assert batches.mask.all()
    assert sorted(batches.indices.ravel()) == list(range(60))
    for row in labels[batches.indices]:
        assert sorted(np.unique(row, return_counts=True)[1]) == [1, 1, 4, 4]
    with pytest.raises(ValueError, match="only 0 examples"):
        sampler(jax.random.key(0), labels % 6, size=60, batch_size=10)
    with pytest.raises(ValueError, match="less the 2 distractors"):
        sampler(jax.random.key(0), labels, size=60, batch_size=12)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_balanced_batches_with_other_kinds_of_key(impl):
    labels = np.arange(160) % 10
    batches = cfn.class_balanced(4)(jax.random.key(0, impl=impl), labels, size=160, batch_size=20)
    assert batches.mask.all()
    assert sorted(np.ravel(batches.indices)) == list(range(160))
    assert all(set(np.bincount(row)) <= {0, 4} for row in labels[batches.indices])
