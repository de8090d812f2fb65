"""Plots of individual examples: a 2-D projection, and a grid of nearest neighbours."""

import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from calibrax_fn._contract import options
from calibrax_fn._contract.extras import needs_extra
from calibrax_fn._contract.positional import by_position
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._contract.types import Distance, Size
from calibrax_fn._decisions.gallery import Gallery, check_fits
from calibrax_fn._decisions.open_set import check_held_out
from calibrax_fn._decisions.prediction import predict
from calibrax_fn._evaluation.identities import (
    UNKNOWN,
    Name,
    Names,
    as_labels,
    classes_in,
    codes_in,
    is_unknown,
)
from calibrax_fn._evaluation.scoring import Items, Queries, as_points, check_sides
from calibrax_fn._evaluation.search import top_k
from calibrax_fn.plots._canvas import (
    GREY,
    RIGHT,
    WRONG,
    add_legend,
    grid_of_axes,
    literal,
    one_axes,
)

_MOST_IN_LEGEND = 20
_MOST_PANELS = 400
_MARKS = {True: "✓", False: "✗"}


@typechecked
def embedding(
    emb: Items,
    labels: Names,
    *,
    method: str = "pca",
    distance: Distance = "cosine",
    ax: Axes | None = None,
) -> Axes:
    """Plot the embeddings in two dimensions, coloured by class.

    Examples labelled `"unknown"` are grey crosses. The legend lists the classes if there are at
    most 20.

    Args:
        emb: The embeddings.
        labels: Their labels.
        method: `"pca"` keeps the two directions of most variance. `"tsne"` separates many classes
            better, but the distances between its clusters mean little.
        distance: The embeddings are normalised first, unless the distance depends on their norms,
            as the Euclidean one does.
        ax: Where to draw. By default a new figure is made.
    """
    options.one_of("pca", "tsne")("method", method)
    check_sides(emb, None, distance)
    names = as_labels("labels", labels, len(emb))
    if min(emb.shape) < 2:
        raise ValueError(f"A 2-D view needs two rows and two dimensions, but `emb` is {emb.shape}.")
    with needs_extra("plots"):
        from sklearn.decomposition import PCA
        from sklearn.manifold import TSNE

    tsne = TSNE(perplexity=min(30, (len(emb) - 1) / 3), random_state=0)
    view = tsne if method == "tsne" else PCA(2, random_state=0)
    flat = view.fit_transform(np.asarray(as_points(emb, None, distance).queries))
    classes, ax = classes_in(names), one_axes(ax)
    # The ten strong colours first, then their pale versions.
    palette = mpl.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    codes = codes_in(classes, names, "labels")
    ax.scatter(*flat[codes >= 0].T, c=palette[codes[codes >= 0] % 20], s=12, linewidths=0)
    listed = classes if len(classes) <= _MOST_IN_LEGEND else []
    dots: list[Any] = [
        Line2D([], [], marker="o", linestyle="", color=c) for c in palette[: len(listed)]
    ]
    if UNKNOWN in names:
        dots.append(ax.scatter(*flat[codes < 0].T, c=GREY, s=12, marker="x", linewidths=0.8))
        listed = [*listed, UNKNOWN]
    if listed:
        add_legend(ax, dots, listed, loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    axis = "t-SNE" if method == "tsne" else "principal component"
    ax.set(xlabel=f"{axis} 1", ylabel=f"{axis} 2", xticks=[], yticks=[])
    return ax


@typechecked
def neighbours(
    gallery: Gallery,
    query: Queries,
    labels: Names,
    query_examples: Any,
    gallery_examples: Any,
    *,
    k: Size = 5,
    axes: Any = None,
) -> np.ndarray:
    """Show a row for each query: the query with its prediction, then its `k` nearest items.

    The prediction is marked as correct or wrong; for a query whose class is not in the gallery,
    "unknown" is correct. Each neighbour is marked by whether it has the query's class. The
    neighbours of a rejected query are grey and dashed.

    Args:
        gallery: The gallery to search.
        query: The embeddings of the few queries to show.
        labels: Their labels.
        query_examples, gallery_examples: The text or image for each embedding, in anything that
            supports `len` and indexing. An image is `(height, width)`, or has 1, 3 or 4 channels
            first or last.
        k: The number of neighbours to show.
        axes: A grid of axes, with a row for each query. By default a new figure is made.
    """
    check_fits(gallery, "query", query)
    query_examples, gallery_examples = by_position(query_examples), by_position(gallery_examples)
    if (len(query_examples), len(gallery_examples)) != (len(query), len(gallery.labels)):
        raise ValueError(
            f"There are {len(query)} queries and {len(gallery.labels)} gallery items, but "
            f"{len(query_examples)} and {len(gallery_examples)} examples to show for them."
        )
    scores, found = map(np.asarray, top_k(query, gallery.embeddings, k, distance=gallery.distance))
    shape = len(query), found.shape[1] + 1
    if not 0 < shape[0] * shape[1] <= _MOST_PANELS:
        raise ValueError(f"A grid has 1 to {_MOST_PANELS} panels, not {shape[0]} × {shape[1]}.")
    names, enrolled = check_held_out(gallery, query, labels)
    panels, classes = grid_of_axes(axes, shape, (1.7, 2.0)), np.asarray(gallery.labels)
    answers = predict(gallery, query)
    for row, name in enumerate(names):
        correct = answers.labels[row] == (name if enrolled[row] else UNKNOWN)
        truth = "stranger" if name == UNKNOWN else name if enrolled[row] else f"stranger: {name}"
        answer = f"{_MARKS[correct]} {'accepted' if answers.known[row] else 'rejected'}"
        lines = [truth, f"{answer} at {answers.scores[row]:.2f}", f"→ {answers.labels[row]}"]
        _show(panels[row, 0], query_examples[row], lines, RIGHT if correct else WRONG)
        for ax, score, item in zip(panels[row, 1:], scores[row], found[row].tolist(), strict=True):
            other = gallery.class_names[classes[item]]
            same, shown = (
                enrolled[row] and other == name,
                "stranger" if is_unknown(other) else other,
            )
            if answers.known[row]:
                lines, colour = [f"{_MARKS[same]} {score:.2f}", shown], RIGHT if same else WRONG
            else:
                lines, colour = [f"{score:.2f}{', same class' if same else ''}", shown], GREY
            _show(ax, gallery_examples[item], lines, colour)
    return panels


def _show(ax: Axes, example: Any, lines: list[Name], colour: str) -> None:
    if isinstance(example, str):
        text = textwrap.fill(example, 22, max_lines=7)
        ax.text(0.5, 0.5, "", ha="center", va="center", fontsize=8).set(**literal(text))
    else:
        ax.imshow(_displayable(np.asarray(example)), cmap="gray")
    short = [line if len(line) <= 24 else f"{line[:23]}…" for line in map(str, lines)]
    ax.title.set(**literal("\n".join(short)), color=colour, fontsize=8)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(color=colour, linewidth=2, linestyle="--" if colour == GREY else "-")


def _displayable(image: np.ndarray) -> np.ndarray:
    """Move the channels last, and rescale to [0, 1] an image that was normalised for a model."""
    if image.ndim == 3 and image.shape[-1] not in (1, 3, 4):
        image = np.moveaxis(image, 0, -1)
    if image.dtype == np.uint8:
        return image
    image = image.astype(float)
    low, high = min(image.min(), 0), max(image.max(), 1)
    return (image - low) / (high - low)
