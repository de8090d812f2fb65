import jax.numpy as jnp
import numpy as np
import pytest

import calibrax_fn as cfn
from calibrax_fn import plots
from tests.grid import normal

EMB, LABELS = normal(0, 600, 24), np.arange(600) % 20
GALLERY = EMB[:200], LABELS[:200]
SHUFFLED = np.random.default_rng(0).permutation(200)[:12]
OVERLAPS = {
    "the same array": GALLERY,
    "a shuffled subset": (EMB[SHUFFLED], LABELS[SHUFFLED]),
    "a superset": (EMB, LABELS),
    "a quarter": (EMB[150:350], LABELS[150:350]),
    "rounded": (GALLERY[0] + 1e-6 * normal(1, 200, 24), GALLERY[1]),
    "in bfloat16": (jnp.asarray(GALLERY[0], "bfloat16"), GALLERY[1]),
    "normalised": (cfn.normalize(GALLERY[0]), GALLERY[1]),
    "among strangers": (EMB[190:], np.r_[LABELS[190:200], np.full(400, 99)]),
}


def against(function, **options):
    return lambda *query: function(cfn.build_gallery(*GALLERY, **options), *query)


CALLS = {
    "retrieval": lambda *query: cfn.retrieval_metrics(*query, *GALLERY),
    "per query": lambda *query: cfn.per_query_metrics(*query, *GALLERY, distance="euclidean"),
    "global": lambda *query: cfn.global_metrics(*query, *GALLERY),
    "threshold": against(cfn.choose_threshold),
    "calibrate": against(cfn.calibrate, method="vote"),
    "open set": against(cfn.open_set_metrics, method="centroid"),
    "histograms": against(plots.score_histograms),
    "precision": against(plots.precision_recall),
    "cmc": lambda *query: plots.cmc(*query, *GALLERY),
    "neighbours": against(lambda *sides: plots.neighbours(*sides, sides[1], GALLERY[0])),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_function_refuses_them(call):
    with pytest.raises(ValueError, match="overlap: 12 of 12") as error:
        call(*OVERLAPS["a shuffled subset"])
    assert any(
        f"query {i}, which is gallery row {j}." in str(error.value) for i, j in enumerate(SHUFFLED)
    )


@pytest.mark.parametrize("name", ["retrieval", "open set"])
@pytest.mark.parametrize("query", OVERLAPS.values(), ids=OVERLAPS)
def test_in_any_form(name, query):
    with pytest.raises(ValueError, match="overlap"):
        CALLS[name](*query)


def test_a_small_gallery_among_many_queries_and_one_coarse_array():
    with pytest.raises(ValueError, match="20 of 20 sampled gallery rows"):
        cfn.retrieval_metrics(EMB, LABELS, EMB[:20], LABELS[:20])
    coarse = np.sign(EMB[:, :2]), LABELS
    with pytest.raises(ValueError, match="the same rows"):
        cfn.retrieval_metrics(*coarse, *coarse)


def test_groups_that_leave_the_own_row_out():
    ids = {"query_groups": range(200), "gallery_groups": range(200)}
    expected = cfn.retrieval_metrics(*GALLERY)
    assert cfn.retrieval_metrics(*GALLERY, *GALLERY, **ids) == pytest.approx(expected)
    with pytest.raises(ValueError, match="overlap"):
        cfn.retrieval_metrics(*GALLERY, *GALLERY, **ids | {"query_groups": range(200, 400)})


def test_a_few_true_duplicates_count():
    per_query = cfn.per_query_metrics(EMB[195:295], LABELS[195:295], *GALLERY)
    assert per_query["recall@1"][:5].tolist() == [1] * 5


@pytest.mark.parametrize("classes", [20, 200])
@pytest.mark.parametrize("row", [EMB[:1], np.zeros((1, 24))], ids=["a point", "zero"])
def test_a_collapsed_model_scores_worst(row, classes):
    side = np.repeat(row, 200, 0), np.arange(200) % classes
    assert cfn.retrieval_metrics(*side, *side)["recall@10"] == 0


@pytest.mark.parametrize(
    "embed",
    [
        lambda centres, noise: np.sign(centres + 0.5 * noise)[:, :8],
        lambda centres, noise: np.sign(centres + 0.1 * noise),
        lambda centres, noise: np.round(centres + 0.7 * noise)[:, :3],
        lambda centres, noise: (centres + 0.01 * noise)[:, :2],
        lambda centres, noise: centres,
    ],
    ids=["8 bits", "24 bits", "lattice", "plane", "a point per class"],
)
@pytest.mark.parametrize("sizes", [(40, 40), (20, 200), (200, 20)], ids=str)
def test_honest_ties_are_not_refused(embed, sizes):
    for seed in range(5):
        query, items = (
            embed(normal(seed, 20, 24)[LABELS[:size]], normal(10 + 2 * seed + i, size, 24))
            for i, size in enumerate(sizes)
        )
        gallery = cfn.build_gallery(items, LABELS[: sizes[1]])
        assert cfn.open_set_metrics(gallery, query, LABELS[: sizes[0]])["known"] == sizes[0]
