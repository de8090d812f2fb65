"""Every loss, as one row of a table that the tests of shared guarantees run over."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import calibrax_fn as cfn
from calibrax_fn._losses.transforms.traits import declares
from tests import oracles
from tests.oracles import on_embeddings

CLASSES, DIM = 16, 5
LABELS = np.array([2, 0, 1, 0, 4, 2, 2, 0, 1, 2, 7, 0, 2, 1])


class Case(NamedTuple):
    name: str
    oracle: Any
    params: Any = None
    formula: Any = None  # The oracle of its twin on a similarity matrix.
    distance: str = "cosine"
    has_rows: bool = True
    adapted: Any = None  # The loss on one array of embeddings, if it takes something else.

    @property
    def loss(self):
        return self.adapted or getattr(cfn, f"{self.name}_loss")

    @property
    def twin(self):
        return getattr(cfn, f"{self.name}_from_similarity")

    def takes(self, keyword):
        return declares(self.loss, keyword)

    @property
    def hyperparameters(self):
        """The options that may be traced, with their defaults."""
        defaults = {k: p.default for k, p in inspect.signature(self.loss).parameters.items()}
        tested_apart = "sample_rate", "negative_drop_rate", "label_smoothing"
        return {k: v for k, v in defaults.items() if type(v) is float and k not in tested_apart}

    def expected(self, emb, labels, reduction="mean", params=None, **options):
        params, emb = float64((params or self.params, emb))
        return oracles.reduce(self.oracle(params, emb, labels, **options), reduction, len(emb))


def table_of(params):
    return getattr(params, "proxies", params)


def float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def batch(seed=0, labels=LABELS):
    """Classes that overlap, so that every loss has terms of every kind."""
    return 0.3 * (normal(seed, len(labels), DIM) + 0.7 * normal(99, CLASSES, DIM)[labels]), labels


def pair_case(name, distance="cosine", params=None, share=1, **fields):
    formula = getattr(oracles, name)
    oracle = getattr(oracles, f"{name}_on_batch", on_embeddings(formula, distance, share))
    return Case(name, oracle, params, formula, distance, **fields)


def views(emb):
    return emb[:, :3], emb[:, 2:]


@functools.wraps(cfn.vicreg_loss)
def vicreg_on_columns(params, emb, *arguments, **options):
    return cfn.vicreg_loss(params, views(emb), *arguments, **options)


PROXIES = cfn.Proxies(normal(1, CLASSES, 1, DIM))
SUBCENTERS = cfn.Proxies(normal(2, CLASSES, 3, DIM))
HEAD = cfn.LinearHead(normal(3, CLASSES, DIM), normal(4, CLASSES))
GRID = [
    pair_case("contrastive", "euclidean", share=0.5),
    pair_case("triplet_margin", "euclidean"),
    pair_case("triplet", "l2_squared"),
    pair_case("ntxent"),
    pair_case("supcon"),
    pair_case("decoupled_contrastive"),
    pair_case("siglip", params=cfn.LogitScale(np.array(1.5, "f4"), np.array(-2, "f4"))),
    pair_case("smooth_ap"),
    pair_case("gsap", has_rows=False),
    pair_case("multi_similarity"),
    pair_case("circle"),
    pair_case("nca", "l2_squared"),
    pair_case("n_pairs"),
    pair_case("lifted_structure", "l2"),
    pair_case("generalized_lifted_structure", "l2"),
    pair_case("margin", "l2", cfn.Boundary(np.array(1.1, "f4"))),
    pair_case("tuplet_margin"),
    pair_case("ranked_list", "l2"),
    pair_case("histogram", has_rows=False),
    pair_case("fast_ap"),
    pair_case("pnp"),
    pair_case("threshold_consistent_margin", has_rows=False),
    pair_case(
        "dynamic_soft_margin", "l2", cfn.RunningHistogram(np.eye(10, dtype="f4")[3:7].mean(0))
    ),
    Case("angular", oracles.angular),
    Case("arcface", oracles.arcface, PROXIES),
    Case("subcenter_arcface", oracles.arcface, SUBCENTERS),
    Case("cosface", oracles.cosface, PROXIES),
    Case("proxy_nca", oracles.proxy_nca, PROXIES, distance="l2"),
    Case("proxy_anchor", oracles.proxy_anchor, PROXIES, has_rows=False),
    Case("softmax", oracles.softmax, HEAD, distance="euclidean"),
    Case("normalized_softmax", oracles.normalized_softmax, PROXIES),
    Case("sphereface", oracles.sphereface, PROXIES),
    Case("soft_triple", oracles.soft_triple, SUBCENTERS),
    Case(
        "adaface",
        oracles.adaface,
        cfn.AdaFaceParams(PROXIES, np.array(0.8, "f4"), np.array(0.1, "f4")),
    ),
    Case("center", oracles.center, cfn.Centers(PROXIES)),
    Case(
        "vicreg",
        lambda _, emb, labels, **options: oracles.vicreg(None, views(emb), **options),
        has_rows=False,
        adapted=vicreg_on_columns,
    ),
]
CASE = {case.name: case for case in GRID}
# Between them, these use every loop and custom derivative.
ONE_OF_EACH_KIND = "triplet supcon siglip smooth_ap gsap lifted_structure fast_ap angular arcface"


def over(cases, quick=None):
    """A test of each case. With `quick`, the default suite has only those that it names."""
    marks = {False: [], True: [pytest.mark.slow]}
    listed = [
        pytest.param(c, id=c.name, marks=marks[bool(quick) and c.name not in quick.split()])
        for c in cases
    ]
    return pytest.mark.parametrize("case", listed)


every_loss = over(GRID)
every_pair_loss = over(case for case in GRID if case.formula)
every_class_loss = over(case for case in GRID if case.takes("sample_rate"))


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
