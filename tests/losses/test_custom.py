"""The losses of the guide get what the built-in ones have."""

import ast
import inspect
import re
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from calibrax_fn import custom
from tests import oracles
from tests.grid import CASE, LABELS, PROXIES, Case, assert_close, batch, float64

GUIDE = Path(__file__).parents[2] / "docs" / "custom-losses.md"
BLOCKS = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
EMB, WHERE = batch()[0], np.arange(len(LABELS)) % 5 != 2

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture(scope="module")
def guide():
    """Only the definitions: the calls run with the other pages."""
    names = {}
    for node in ast.parse("".join(BLOCKS)).body:
        if not isinstance(node, ast.Assign | ast.Expr) or ast.unparse(node).startswith("Pairs"):
            exec(ast.unparse(node), names)
    return names


def weighted_hinge(_, s, pos, neg, triplets=None):
    triplets = list(oracles.all_triplets(pos, neg) if triplets is None else triplets)
    hinges = np.array([s[a, n] - s[a, p] + 0.2 for a, p, n in triplets])
    weights = oracles.held(1 + hinges)
    return [(t[0], w * h, 1) for t, w, h in zip(triplets, weights, hinges) if h > 0]


WEIGHTED = Case("weighted", oracles.on_embeddings(weighted_hinge, "l2_squared"))


def test_the_weighted_hinge_is_short():
    (code,) = [block for block in BLOCKS if "def weighted_hinge" in block]
    assert len(code.splitlines()) <= 12


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_weighted_hinge_with_a_mask(guide, reduction):
    def total(emb):
        return guide["weighted_triplet_loss"](
            None, emb, LABELS, where=WHERE, reduction=reduction
        ).sum()

    def expected(emb):
        return WEIGHTED.expected(emb, LABELS[WHERE], reduction).sum()

    value, grad = jax.value_and_grad(total)(np.where(WHERE[:, None], EMB, np.nan))
    assert_close(value, expected(EMB[WHERE]))
    assert_close(grad[WHERE], oracles.gradient(expected, float64(EMB[WHERE])), 1e-4)
    assert not grad[~WHERE].any()


def test_the_weighted_hinge_sees_only_mined_triplets_by_its_own_distance(guide):
    d = oracles.distances(float64(EMB), float64(EMB), "l2_squared")
    triplets = oracles.mine_hard_negatives(d, *oracles.masks(LABELS))
    loss = cfn.mined_loss(guide["weighted_triplet_loss"], cfn.mine_hard_negatives)
    assert_close(loss(None, EMB, LABELS), WEIGHTED.expected(EMB, LABELS, triplets=triplets))


def test_towers_and_a_bank_use_a_reference_set(guide):
    loss, other = guide["pull_loss"], batch(1)[0]
    hinges = np.maximum(oracles.distances(EMB, other, "l2") - 0.1, 0)
    assert_close(cfn.two_tower_loss(loss)(None, (EMB, other), None), hinges.diagonal().mean())
    banked = cfn.memory_bank_loss(loss)
    bank = banked(cfn.init_memory_bank(14, 5), other, LABELS, has_aux=True)[1]["params"]
    stored = hinges[LABELS[:, None] == LABELS].sum()
    own = loss(None, EMB, LABELS, reduction="sum")
    assert_close(banked(bank, EMB, LABELS, reduction="sum"), own + stored)


def test_a_margin_for_each_row(guide):
    margins = np.clip(0.05 * np.linalg.norm(10 * EMB, axis=1), 0.1, 0.5)
    s = oracles.cosines(float64(PROXIES), float64(EMB))
    own = np.arange(14), LABELS
    s[own] = np.cos(np.arccos(s[own]) + margins)
    expected = np.logaddexp.reduce(30 * s, axis=1) - 30 * s[own]
    assert_close(guide["magnitude_loss"](PROXIES, 10 * EMB, LABELS, reduction="none"), expected)


@pytest.mark.parametrize("name", ["weighted_triplet_loss", "magnitude_loss"])
def test_on_a_mesh(guide, name):
    key, sgd, params = jax.random.key(0), optax.sgd(0.1), PROXIES if "magn" in name else None
    state = cfn.init_train_state(eqx.nn.Linear(5, 5, key=key), params, sgd, key=key)
    one, four = (
        cfn.make_train_step(guide[name], sgd, mesh=mesh)(state, EMB[:12], LABELS[:12])[0].model
        for mesh in (None, jax.make_mesh((4,), ("data",)))
    )
    assert_close(four, one, 1e-4)


def test_the_weighted_hinge_needs_no_more_than_three_times_the_memory(guide):
    def memory(loss):
        shapes = jax.ShapeDtypeStruct((512, 128), "f4"), jax.ShapeDtypeStruct((512,), "i4")
        program = jax.jit(jax.grad(partial(loss, None))).lower(*shapes).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(guide["weighted_triplet_loss"]) < 3 * memory(cfn.triplet_loss)


def test_mistakes_in_writing_a_loss():
    with pytest.raises(TypeError, match=r"Unpack\[custom\.PairOptions\]"):
        custom.loss()(lambda params, emb, labels, **shared: 0)
    with pytest.raises(TypeError, match="must be named `params, emb, labels`"):
        custom.loss()(lambda emb, labels: 0)

    @custom.loss()
    def closing(params, emb, labels, *, margin=0.1):
        pairs = custom.pair_scores(emb, labels)
        return custom.reduce_rows(lambda block: (block.scores.sum(1) * margin, 1), pairs)

    with pytest.raises(ValueError, match="margin=margin"):
        closing(None, EMB, LABELS)


@pytest.mark.parametrize("name", ["adaface", "center", "decoupled_contrastive"])
def test_the_new_losses_import_public_names_only(name):
    source = inspect.getsource(inspect.getmodule(CASE[name].loss))
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    ours = {node.module for node in imports if node.module.startswith("calibrax_fn")}
    assert ours == {"calibrax_fn", "calibrax_fn.custom"}


def test_adaface_keeps_running_statistics_of_the_kept_rows():
    params = cfn.init_adaface(16, 5, key=jax.random.key(0))
    for emb in (EMB, 3 * EMB):
        expected = oracles.adaface_statistics(float64(params), float64(emb[WHERE]))
        params = cfn.adaface_loss(params, emb, LABELS, where=WHERE, has_aux=True)[1]["params"]
        assert_close([params.mean, params.std], expected)
    spoiled = cfn.adaface_loss(params, EMB * np.nan, LABELS, has_aux=True)[1]["params"]
    assert (spoiled.mean, spoiled.std) == (params.mean, params.std)


def test_centres_move_by_the_papers_rule_in_the_trainer():
    key, adamw, start = jax.random.key(0), optax.adamw(0.1), cfn.Centers(PROXIES)
    state = cfn.init_train_state(eqx.nn.Identity(), start, adamw, key=key)
    with jax.numpy_dtype_promotion("standard"):
        state, _ = cfn.make_train_step(cfn.center_loss, adamw)(state, EMB, LABELS, where=WHERE)
    expected = float64(PROXIES.weight[:, 0])
    for label in set(LABELS[WHERE]):
        rows = EMB[WHERE & (label == LABELS)]
        expected[label] -= 0.5 * (expected[label] - rows).sum(0) / (1 + len(rows))
    assert_close(state.loss_params.proxies.weight[:, 0], expected)


def test_results_and_options_of_the_wrong_shape():
    pairs, scores = custom.pair_scores(EMB, LABELS), custom.class_scores(PROXIES, EMB, LABELS)
    for formula in (lambda block: block.scores.sum(1), lambda block: (block.scores.sum(), 1)):
        with pytest.raises(ValueError, match=r"must return `\(sums, counts\)`"):
            custom.reduce_rows(formula, pairs)
    with pytest.raises(ValueError, match=r"`margin` has shape \(16,\).*per_row"):
        custom.cross_entropy(scores, target=lambda own, margin: own - margin, margin=np.ones(16))


def test_anchors_with_no_terms_are_left_out(guide):
    def loss(emb):
        pairs = custom.pair_scores(emb, LABELS, WHERE)
        return custom.reduce_rows(guide["softmax_terms"], pairs, temperature=0.5)

    value, grad = jax.value_and_grad(loss)(EMB)
    expected = CASE["nca"].expected(EMB[WHERE], LABELS[WHERE], scale=2.0, distance="cosine")
    assert_close(value, expected)
    assert np.isfinite(grad).all()


def test_the_active_share_of_your_own_triplets(guide):
    pairs = custom.pair_scores(EMB, LABELS, distance="l2_squared")
    aux = custom.reduce_positives(guide["weighted_hinge"], pairs, has_aux=True, margin=0.2)[1]
    assert_close(aux, cfn.triplet_loss(None, EMB, LABELS, mining="all", has_aux=True)[1])
