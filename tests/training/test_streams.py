import os
import tracemalloc

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from tests.grid import assert_same_bits, normal
from tests.training import runs
from tests.training.runs import INPUTS, KEY, LABELS, linear_state

SGD = optax.sgd(0.1)
TRAIN_EPOCH = cfn.make_train_epoch(cfn.supcon_loss, SGD, 8)


class Source:
    """Like a torch Dataset: nothing but `len` and indexing by an integer."""

    def __init__(self, read, size=44):
        self.read, self.size = read, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int
        return self.read(index)


@pytest.mark.optimised
def test_any_source_and_worker_count_gives_the_bits_of_the_epoch_in_memory(tmp_path):
    train_epoch, state, *_ = runs.everything()
    np.save(tmp_path / "inputs.npy", INPUTS)
    pairs = Source(lambda i: (INPUTS[i].tolist(), "label"))
    sources = [np.load(tmp_path / "inputs.npy", mmap_mode="r"), Source(INPUTS.__getitem__)]
    # With the flags for quick compilation, XLA rounds the program for two batches differently.
    chunk = 4 * INPUTS[:8].nbytes * 2 if os.environ["XLA_FLAGS"] else 1
    sources += [
        cfn.stream(pairs, num_workers=workers, transform=lambda item: item[0], chunk_bytes=chunk)
        for workers in (0, 1, 4)
    ]
    expected = train_epoch(state, INPUTS, LABELS)
    emb = cfn.embed(expected[0], INPUTS, batch_size=8)
    for source in sources:
        assert_same_bits(train_epoch(state, source, LABELS), expected)
        assert_same_bits(cfn.embed(expected[0], source, batch_size=8), emb)


def test_a_cnn_with_an_odd_number_of_batches():
    model = eqx.nn.Sequential([eqx.nn.Conv2d(1, 4, 3, key=KEY), eqx.nn.Lambda(jax.numpy.ravel)])
    state, images = cfn.init_train_state(model, None, SGD, key=KEY), normal(0, 35, 1, 6, 6)
    streamed = TRAIN_EPOCH(state, cfn.stream(images, chunk_bytes=1), LABELS[:35])
    assert_same_bits(streamed, jax.jit(TRAIN_EPOCH)(state, images, LABELS[:35]))


def test_a_state_from_part_way_finishes_its_epoch_but_not_under_jit(tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_batches": 2, "keep_last": None}
    whole, history = cfn.fit(jax.jit(TRAIN_EPOCH), linear_state(SGD), INPUTS, LABELS, 1, **options)
    assert history == cfn.fit(TRAIN_EPOCH, linear_state(SGD), INPUTS, LABELS, 1)[1]
    part_way = cfn.load_checkpoint(tmp_path / "epoch-000000-batch-000000004", like=whole)
    assert (part_way.position, part_way.step) == (4, 4)
    assert_same_bits(TRAIN_EPOCH(part_way, INPUTS, LABELS)[0], whole)
    assert jax.jit(TRAIN_EPOCH)(part_way, INPUTS, LABELS)[1]["skipped"].all()


@pytest.mark.parametrize(
    ("at_17", "message"),
    [
        (lambda: 1 / 0, "Example 17 could not be loaded: ZeroDivisionError"),
        (lambda: np.zeros(5, "f4"), r"one shape.*example 17 is .*\(5,\)"),
        (lambda: "cat.jpg", "Example 17 must be numbers"),
        (lambda: np.full(6, np.nan, "f4"), "NaN or infinity, in example 17"),
    ],
)
def test_a_failure_names_the_example(at_17, message):
    source = cfn.stream(Source(lambda i: at_17() if i == 17 else INPUTS[i]), num_workers=2)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        cfn.fit(TRAIN_EPOCH, linear_state(SGD), source, LABELS, 1)


def test_memory_stays_flat_on_a_source_far_larger_than_what_is_held():
    example, size = normal(0, 4096), 4000
    source = cfn.stream(Source(lambda i: example + i % 4, size), num_workers=2, chunk_bytes=2**19)
    state = cfn.init_train_state(eqx.nn.Linear(4096, 2, key=KEY), None, SGD, key=KEY)
    TRAIN_EPOCH(state, source, np.arange(size) % 4)
    tracemalloc.start()
    try:
        TRAIN_EPOCH(state, source, np.arange(size) % 4)
        cfn.embed(state, source, batch_size=32)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2**19 < peak < size * example.nbytes / 10
