import matplotlib.pyplot as plt
import numpy as np
import pytest

import calibrax_fn as cfn
from calibrax_fn import plots
from tests.decisions.digits import EMB, ENROLLED, NAMES, PIXELS, QUERIES, gallery

AWKWARD = [r"$\broken{$", "_hidden", "$5 or $6"]


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_training_curves():
    history = [
        {"epoch": 1, "loss": 2.0, "skipped": 0, "best": True},
        {"epoch": 2, "loss": 1.0, AWKWARD[0]: 0.5, "best": False},
    ]
    loss, other = plots.training_curves(history)
    assert loss.lines[0].get_xydata().tolist() == [[1, 2], [2, 1]]
    assert loss.lines[1].get_xdata()[0] == 1
    assert (other.get_title(), other.lines[0].get_xydata().tolist()) == (AWKWARD[0], [[2, 0.5]])
    with pytest.raises(ValueError, match="Cannot plot"):
        plots.training_curves(history, ["map"])


@pytest.mark.parametrize("method", ["pca", "tsne"])
def test_embedding_keeps_classes_together_and_names_as_text(method):
    emb = np.repeat(np.eye(3), 10, 0) + 0.01 * EMB[:30, :3] / 30
    ax = plt.subplots()[1]
    assert plots.embedding(emb, np.repeat(AWKWARD, 10), method=method, ax=ax) is ax
    points = np.asarray(ax.collections[0].get_offsets())
    assert cfn.retrieval_metrics(points, np.arange(30) // 10, distance="euclidean")["map"] == 1
    assert [text.get_text() for text in ax.get_legend().get_texts()] == sorted(AWKWARD)


def test_score_histograms_and_precision_recall():
    known = gallery(threshold=0.93)
    metrics = cfn.open_set_metrics(known, *QUERIES)
    ax = plots.score_histograms(known, *QUERIES)
    assert [patch.get_data().values.sum() for patch in ax.patches] == pytest.approx([1, 1, 1])
    assert ax.patches[2].get_label() == f"unknown class ({metrics['unknown']})"
    assert ax.lines[0].get_xdata()[0] == 0.93
    curve, dot = plots.precision_recall(known, *QUERIES).lines
    assert dot.get_xydata().tolist() == [[metrics["known_accuracy"], metrics["precision"]]]
    assert curve.get_xdata().max() == metrics["closed_set_accuracy"]


def test_cmc():
    first = 1 / cfn.per_query_metrics(*QUERIES, distance="euclidean")["mrr"]
    line = plots.cmc(*QUERIES, max_rank=4, distance="euclidean").lines[0]
    assert line.get_ydata() == pytest.approx([(first < k + 0.5).mean() for k in range(1, 5)])


@pytest.mark.parametrize(
    "examples",
    [
        PIXELS.reshape(-1, 8, 8),
        np.tile(PIXELS.reshape(-1, 1, 8, 8) - 8, (1, 3, 1, 1)),
        np.resize(AWKWARD, len(PIXELS)),
    ],
    ids=["grey", "channels first", "text"],
)
def test_neighbours(examples):
    rows = [1000, 1015]
    panels = plots.neighbours(
        gallery(), EMB[rows], NAMES[rows], examples[rows], examples[ENROLLED], k=2
    )
    found = NAMES[ENROLLED][np.asarray(cfn.top_k(EMB[rows], EMB[ENROLLED], 2)[1])]
    marks = [[ax.get_title()[0] for ax in row[1:]] for row in panels]
    assert marks == np.where(found == NAMES[rows, None], "✓", "✗").tolist()
    with pytest.raises(ValueError, match="400 panels"):
        plots.neighbours(gallery(), EMB, NAMES, examples, examples[ENROLLED])


def test_neighbours_show_the_decision_and_strangers():
    known = cfn.build_gallery(np.eye(4)[:3], ["cat", "dog", "unknown"], threshold=0.7)
    query = np.array([[4, 1, 0, 0], [2, 1, 0, 4], [0, 1, 4, 0], [1, 4, 0, 0]])
    labels = ["cat", "cat", "unknown", "ant"]
    panels = plots.neighbours(known, query, labels, list("abcd"), list("xyz"), k=2)
    assert [[ax.get_title() for ax in row] for row in panels] == [
        ["cat\n✓ accepted at 0.97\n→ cat", "✓ 0.97\ncat", "✗ 0.24\ndog"],
        ["cat\n✗ rejected at 0.44\n→ unknown", "0.44, same class\ncat", "0.22\ndog"],
        ["stranger\n✓ rejected at 0.97\n→ unknown", "0.97\nstranger", "0.24\ndog"],
        ["stranger: ant\n✗ accepted at 0.97\n→ dog", "✗ 0.97\ndog", "✗ 0.24\ncat"],
    ]


def test_neighbours_read_columns_by_position():
    pd = pytest.importorskip("pandas")
    texts, items = pd.Series(["a", "b"], index=[1, 0]), pd.Series(["x", "y"], index=[1, 0])
    known = cfn.build_gallery(np.eye(2), [0, 1])
    panels = plots.neighbours(known, np.eye(2) + 1, [0, 1], texts, items, k=1)
    assert [ax.texts[0].get_text() for ax in panels.flat] == list("axby")


def test_other_plots_show_strangers_and_skipped_queries():
    labels = np.where(QUERIES[1] == "nine", "unknown", QUERIES[1])
    count = (labels == "unknown").sum()
    assert len(plots.embedding(QUERIES[0], labels).collections[1].get_offsets()) == count
    assert f"{count} of 600 have none" in plots.cmc(QUERIES[0], labels).get_ylabel()
    known = cfn.build_gallery(QUERIES[0], labels)
    count = (cfn.predict(known, EMB[:300]).best == "unknown").sum()
    ax = plots.score_histograms(known, EMB[:300], NAMES[:300])
    assert ax.patches[-1].get_label() == f"matches a stranger ({count})"
