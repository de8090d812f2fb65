"""Every loss, as one row of a table that the tests of shared guarantees run over."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import calibrax_fn as cfn
from tests import oracles
from tests.oracles import on_embeddings

CLASSES, DIM = 16, 5
LABELS = np.array([2, 0, 1, 0, 4, 2, 2, 0, 1, 2, 7, 0, 2, 1])


class Case(NamedTuple):
    name: str
    oracle: Any
    params: Any = None
    formula: Any = None  # The oracle of its twin on a similarity matrix.
    has_rows: bool = True

    @property
    def loss(self):
        return getattr(cfn, f"{self.name}_loss")

    @property
    def twin(self):
        return getattr(cfn, f"{self.name}_from_similarity")

    @property
    def hyperparameters(self):
        """The options that may be traced, with their defaults."""
        parameters = inspect.signature(self.loss).parameters
        return {
            k: parameters[k].default for k in ("margin", "scale", "temperature") if k in parameters
        }

    def expected(self, emb, labels, reduction="mean", params=None, **options):
        params, emb = float64((params or self.params, emb))
        return oracles.reduce(self.oracle(params, emb, labels, **options), reduction, len(emb))


def float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def batch(seed=0, labels=LABELS):
    """Classes that overlap, so that every loss has terms of every kind."""
    return 0.3 * (normal(seed, len(labels), DIM) + 0.7 * normal(99, CLASSES, DIM)[labels]), labels


def pair_case(name, distance="cosine", params=None, share=1, **fields):
    formula = getattr(oracles, name)
    return Case(name, on_embeddings(formula, distance, share), params, formula, **fields)


PROXIES = cfn.Proxies(normal(1, CLASSES, 1, DIM))
GRID = [
    pair_case("contrastive", "euclidean", share=0.5),
    pair_case("triplet_margin", "euclidean"),
    pair_case("triplet", "l2_squared"),
    pair_case("ntxent"),
    pair_case("supcon"),
    pair_case("siglip", params=cfn.LogitScale(np.array(1.5, "f4"), np.array(-2, "f4"))),
    pair_case("smooth_ap"),
    pair_case("gsap", has_rows=False),
    Case("arcface", oracles.arcface, PROXIES),
    Case("subcenter_arcface", oracles.arcface, cfn.Proxies(normal(2, CLASSES, 3, DIM))),
    Case("cosface", oracles.cosface, PROXIES),
    Case("proxy_nca", oracles.proxy_nca, PROXIES),
    Case("proxy_anchor", oracles.proxy_anchor, PROXIES, has_rows=False),
    Case("softmax", oracles.softmax, cfn.LinearHead(normal(3, CLASSES, DIM), normal(4, CLASSES))),
]
CASE = {case.name: case for case in GRID}


def over(cases):
    return pytest.mark.parametrize("case", list(cases), ids=lambda case: case.name)


every_loss = over(GRID)
every_pair_loss = over(case for case in GRID if case.formula)
every_class_loss = over(case for case in GRID if not case.formula)


@functools.cache
def _differentiated(loss):
    def call(params, emb, hyperparameters, labels, where):
        return loss(params, emb, labels, where=where, **hyperparameters)

    return jax.jit(jax.value_and_grad(call, (0, 1, 2)))


def value_and_grads(case, emb, labels, where=None, params=None, **hyperparameters):
    """The loss, and its gradients by parameters, embeddings and hyperparameters, all traced."""
    where = np.ones(len(labels), bool) if where is None else where
    hyperparameters = case.hyperparameters | hyperparameters
    return _differentiated(case.loss)(params or case.params, emb, hyperparameters, labels, where)


def assert_close(got, want, tolerance=1e-5, floor=1e-3):
    """Within `tolerance` of each leaf's largest entry, or of `floor` if that is more."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.shape(a) == np.shape(b)
        scale = max(np.abs(b).max(initial=0), floor)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_same_bits(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
