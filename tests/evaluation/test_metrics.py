import jax
import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import calibrax_fn as cfn
from calibrax_fn._evaluation import pair_counts, ranks, tiles
from tests.evaluation import oracles
from tests.grid import normal

SHALLOW = ["recall@3", "precision@3", "ndcg@3", "mrr"]


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    """Also run with limits so low that small data needs many tiles, batches and rounds."""
    if request.param == "in pieces":
        monkeypatch.setattr(tiles, "_TILE", 32)
        monkeypatch.setattr(pair_counts, "_MOST_DISTINCT", 40)
        monkeypatch.setattr(pair_counts, "_BUFFER", 25)
        monkeypatch.setattr(ranks, "_MOST_COUNTED", 5)
        monkeypatch.setattr(ranks, "_SCORES_PER_CALL", 1)


def data(seed, size, lattice):
    random = np.random.default_rng(seed)
    labels = np.minimum(random.geometric(0.15, size), 25)
    emb = normal(7, 26, 4)[labels] + 0.7 * normal(seed, size, 4)
    return np.round(emb) if lattice else emb, labels, random.integers(3, size=size)


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("grouped", [False, True], ids=["", "groups"])
@pytest.mark.parametrize("alone", [True, False], ids=["self", "gallery"])
@pytest.mark.parametrize("distance", ["cosine", "euclidean", "l2_squared"])
def test_against_a_full_sort(distance, alone, grouped):
    # Euclidean distances on a lattice are exact, and full of ties.
    # With this seed no positive pair scores within float32 rounding of a negative one.
    query, labels, groups = data(24, 90, distance == "euclidean")
    gallery, their_labels, their_groups = (
        (query, labels, groups) if alone else data(1, 70, distance == "euclidean")
    )
    same = labels[:, None] == their_labels
    valid = ~(same & (groups[:, None] == their_groups) & grouped)
    valid &= ~np.eye(*same.shape, dtype=bool) | (not alone)
    options = {"distance": distance, "query_groups": groups if grouped else None}
    if not alone:
        options |= {"gallery": gallery, "gallery_labels": their_labels}
        options |= {"gallery_groups": their_groups if grouped else None}
    scores = oracles.score_matrix(query, gallery, distance)
    scores = (scores + scores.T) / 2 if alone else scores

    expected = oracles.retrieval(scores, same, valid, 3)
    assert expected["skipped"]
    for names in (list(expected), SHALLOW):
        got = cfn.retrieval_metrics(query, labels, include=names, **options)
        assert got == pytest.approx({name: expected[name] for name in names}, abs=1e-12)
    expected = oracles.global_list(scores, same, valid)
    got = cfn.global_metrics(query, labels, include=list(expected), **options)
    assert got == pytest.approx(expected, abs=1e-6)


def test_scikit_learn_agrees_on_real_embeddings():
    pixels, digits = load_digits(return_X_y=True)
    emb = PCA(20, random_state=0).fit_transform(pixels)
    sides = emb[:150], digits[:150], emb[150:], digits[150:]
    scores, same = oracles.score_matrix(sides[0], sides[2]), sides[1][:, None] == sides[3]
    precision, recall, _ = sk.precision_recall_curve(same.ravel(), scores.ravel())
    far, tar, _ = sk.roc_curve(same.ravel(), scores.ravel(), drop_intermediate=False)
    expected = {
        "gap": sk.average_precision_score(same.ravel(), scores.ravel()),
        "auc": sk.roc_auc_score(same.ravel(), scores.ravel()),
        "eer": far[np.abs(1 - tar - far).argmin()],
        "recall@precision=0.9": recall[precision >= 0.9].max(),
        "tar@far=1e-3": tar[far <= 1e-3].max(),
    }
    assert cfn.global_metrics(*sides, include=list(expected)) == pytest.approx(expected, abs=1e-5)
    expected = {
        "map": sk.label_ranking_average_precision_score(same, scores),
        "ndcg": sk.ndcg_score(same, scores),
        "ndcg@10": sk.ndcg_score(same, scores, k=10),
    }
    assert cfn.retrieval_metrics(*sides, include=list(expected)) == pytest.approx(
        expected, abs=1e-6
    )


def test_two_tight_classes_of_two():
    emb, labels = np.repeat(np.eye(2), 2, 0), [0, 0, 1, 1]
    perfect = dict.fromkeys(["recall@1", "recall@5", "recall@10", "r_precision", "map@r", "map"], 1)
    assert cfn.retrieval_metrics(emb, labels) == perfect | {"mrr": 1, "queries": 4, "skipped": 0}
    assert cfn.global_metrics(emb, labels) == {"gap": 1, "auc": 1, "eer": 0}


def test_a_match_ranked_5000th_counts():
    gallery, labels = np.arange(6000.0)[:, None], np.arange(6000) == 4999
    metrics = cfn.retrieval_metrics(
        -np.ones((1, 1)), [1], gallery, labels.astype(int), distance="euclidean"
    )
    assert metrics["map"] == metrics["mrr"] == 1 / 5000


@pytest.mark.parametrize("distance", ["cosine", "l2", "l2_squared", "euclidean"])
def test_a_collapsed_model_scores_worst_in_any_order(distance):
    emb, labels = np.tile(normal(0, 1, 37), (301, 1)), np.arange(301) // 43
    for order in (labels, np.random.default_rng(0).permutation(labels)):
        metrics = cfn.retrieval_metrics(emb, order, distance=distance)
        assert (metrics["recall@10"], metrics["mrr"]) == (0, pytest.approx(1 / 259))
        pooled = cfn.global_metrics(emb, order, distance=distance)
        assert (pooled["auc"], pooled["eer"]) == (0.5, 1)
        assert pooled["gap"] < 42 / 300


@pytest.mark.parametrize("distance", ["cosine", "l2", "euclidean"])
def test_a_negative_twin_in_another_tile_always_ranks_first(distance):
    anchors = normal(0, 700, 37)
    near = anchors + np.float32(0.1) * normal(1, 700, 37) * (np.arange(700) != 3)[:, None].astype(
        "f4"
    )
    emb, labels = np.concatenate([anchors, near, near]), np.r_[0:700, 0:700, -700:0]
    for sides in ((emb, labels), (emb[:700], labels[:700], emb[700:], labels[700:])):
        assert set(cfn.per_query_metrics(*sides, distance=distance)["mrr"][:700]) == {0.5}


def test_float64_tells_apart_what_float32_cannot():
    gallery = np.array([[1.0], [1 + 1e-12]])
    with jax.enable_x64():
        sides = np.zeros((1, 1)), [0], gallery, [0, 1]
        assert cfn.retrieval_metrics(*sides, distance="euclidean")["mrr"] == 1
        assert cfn.global_metrics(*sides, distance="euclidean")["auc"] == 1


def test_labels_as_strings_and_64_bit_ids():
    emb, labels, _ = data(0, 90, False)
    expected = cfn.retrieval_metrics(emb[:30], labels[:30], emb[30:], labels[30:])
    wide = labels.astype(np.uint64) + np.uint64(2**62)
    for ours, theirs in [
        (labels * 2**32,) * 2,
        (wide, wide.astype(np.int64)),
        (labels.astype(str), [str(x) for x in labels]),
        (jax.numpy.asarray(labels), labels.astype(object)),
    ]:
        got = cfn.retrieval_metrics(emb[:30], ours[:30], emb[30:], theirs[30:])
        assert got == pytest.approx(expected)


@pytest.mark.parametrize("function", [cfn.retrieval_metrics, cfn.global_metrics])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_labels": [0, 1, 2, 3]}, "No query has a match"),
        ({"query_groups": list("aabb")}, "No query has a match"),
        ({"query": np.diag([1, 1, np.nan, 1])}, "NaN.*row 2"),
        ({"query": np.diag([1, 1e300, 1, 1])}, "infinity.*row 1"),
        ({"query_labels": [0.0, 0.0, 1.0, 1.0]}, "holds float"),
        ({"query_labels": [0, "0", 1, 1]}, "int and str"),
        ({"query_labels": [0, 0, 1]}, "each of 4 rows"),
        ({"gallery": np.eye(4)}, "both `gallery` and `gallery_labels`"),
        ({"gallery": np.eye(4), "gallery_labels": list("0011")}, "both must be strings"),
        ({"gallery": np.eye(4), "gallery_labels": [0] * 4, "query_groups": [0] * 4}, "groups for"),
        ({"include": ["recall@0"]}, "but the metrics are"),
        ({"distance": "l1"}, "`distance` must be one of"),
    ],
)
def test_bad_input(function, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{"query": np.eye(4), "query_labels": [0, 0, 1, 1]} | change)


def test_per_query_and_per_class_results():
    emb, labels, _ = data(0, 90, False)
    per_query = cfn.per_query_metrics(emb, labels)
    scores, expected = oracles.score_matrix(emb, emb), np.full(90, np.nan)
    for i in range(90):
        hits = oracles.ranked(np.delete(scores[i], i), np.delete(labels == labels[i], i))
        expected[i] = oracles.query_metrics(hits, 1)["map"] if any(hits) else np.nan
    np.testing.assert_allclose(per_query["map"], expected)
    per_class = cfn.per_class_metrics(per_query, labels)
    assert set(per_class) == set(labels[~np.isnan(expected)])
    for label, row in per_class.items():
        mine = expected[labels == label]
        assert (row["map"], row["queries"]) == (pytest.approx(mine.mean()), len(mine))


def test_bootstrap_intervals_match_the_normal_approximation():
    values, key = normal(0, 400).astype(float), jax.random.key(0)
    expected = pytest.approx(values.mean() + np.array([-1.96, 1.96]) * values.std() / 20, abs=0.01)
    intervals = cfn.bootstrap_intervals({"m": np.append(values, np.nan)}, key=key)
    assert intervals["m"] == expected
    assert intervals == cfn.bootstrap_intervals({"m": values}, key=key)
    copies = {"m": np.repeat(values, 9)}
    assert cfn.bootstrap_intervals(copies, key=key, clusters=np.arange(3600) // 9)["m"] == expected


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("alone", [True, False], ids=["self", "gallery"])
def test_strangers_match_nothing(alone):
    emb, labels, _ = data(0, 120, False)
    names = np.where(labels == 1, "unknown", np.where(labels == 2, "Unknown ", labels.astype(str)))
    query, items = (slice(None),) * 2 if alone else (slice(50), slice(50, None))
    sides = (emb, names) if alone else (emb[query], names[query], emb[items], names[items])
    same = (labels[query, None] == labels[items]) & (labels[items] > 2)
    valid = ~np.eye(*same.shape, dtype=bool) | (not alone)
    scores = oracles.score_matrix(emb[query], emb[items])
    scores = (scores + scores.T) / 2 if alone else scores
    expected = oracles.retrieval(scores, same, valid, 3)
    assert cfn.retrieval_metrics(*sides, include=list(expected)) == pytest.approx(expected)
    expected = oracles.global_list(scores, same, valid)
    assert cfn.global_metrics(*sides, include=list(expected)) == pytest.approx(expected, abs=1e-6)


def test_means_over_a_minority_warn_unless_the_rest_are_counted_or_strangers():
    emb, labels = normal(0, 12, 4), list("aabbcdefghij")
    with pytest.warns(UserWarning, match="8 of 12 queries have no match"):
        cfn.retrieval_metrics(emb, labels, include=["map"])
    assert cfn.retrieval_metrics(emb, labels)["skipped"] == 8
    cfn.retrieval_metrics(emb, labels[:4] + ["unknown"] * 8, include=["map"])


@pytest.mark.parametrize("distance", ["l2", "l2_squared"])
def test_a_zero_row_ranks_as_under_cosine(distance):
    emb, labels = normal(0, 60, 16) * (np.arange(60) % 7 > 0)[:, None], np.arange(60) % 7
    query, items = (emb[:20], labels[:20]), (emb[20:], labels[20:])
    expected = np.argsort(-oracles.score_matrix(query[0], items[0]), stable=True)
    np.testing.assert_array_equal(cfn.top_k(query[0], items[0], 40, distance=distance)[1], expected)
    for function in (cfn.retrieval_metrics, cfn.global_metrics):
        assert function(emb, labels, distance=distance) == pytest.approx(function(emb, labels))
    for method in ("nearest", "centroid"):
        ours, cosine = (
            cfn.predict(cfn.build_gallery(*items, distance=d, method=method), query[0])
            for d in (distance, "cosine")
        )
        assert ours.best.tolist() == cosine.best.tolist()
        squared = ours.scores**2 if distance == "l2" else -ours.scores
        assert squared == pytest.approx(2 - 2 * cosine.scores, abs=1e-6)
