"""Pictures of single examples: where they lie, and what their neighbours are."""

import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from calibrax_fn._contract import options
from calibrax_fn._contract.extras import needs_extra
from calibrax_fn._contract.types import Size, typechecked
from calibrax_fn.decisions.gallery import Gallery, check_fits
from calibrax_fn.evaluation.identities import Names, as_names, check_same_kind, codes_in
from calibrax_fn.evaluation.scoring import Items, Queries, as_points, check_sides
from calibrax_fn.evaluation.search import top_k
from calibrax_fn.plots.canvas import RIGHT, WRONG, add_legend, grid_of_axes, literal, one_axes

_MOST_IN_LEGEND = 20
_MOST_PANELS = 400


@typechecked
def embedding(
    emb: Items,
    labels: Names,
    *,
    method: str = "pca",
    distance: str = "cosine",
    ax: Axes | None = None,
) -> Axes:
    """The embeddings in two dimensions, coloured by class, with a legend for up to 20 classes.

    `"pca"` keeps the two directions of most variance. `"tsne"` shows many classes better, but its
    distances between clusters mean little. Only the Euclidean distances heed lengths.
    """
    options.one_of("pca", "tsne")("method", method)
    check_sides(emb, None, distance)
    names = as_names("labels", labels, len(emb))
    if min(emb.shape) < 2:
        raise ValueError(f"A 2-D view needs two rows and two dimensions, but `emb` is {emb.shape}.")
    with needs_extra("plots"):
        from sklearn.decomposition import PCA
        from sklearn.manifold import TSNE

    tsne = TSNE(perplexity=min(30, (len(emb) - 1) / 3), random_state=0)
    view = tsne if method == "tsne" else PCA(2, random_state=0)
    flat = view.fit_transform(np.asarray(as_points(emb, None, distance).queries))
    classes, ax = sorted(set(names)), one_axes(ax)
    # The ten strong colours first, then their pale twins.
    palette = mpl.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    ax.scatter(*flat.T, c=palette[codes_in(classes, names, "labels") % 20], s=12, linewidths=0)
    if len(classes) <= _MOST_IN_LEGEND:
        dots = [Line2D([], [], marker="o", linestyle="", color=c) for c in palette[: len(classes)]]
        add_legend(ax, dots, classes, loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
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
    """A row for each query: the query, then its `k` nearest gallery items, marked right or wrong.

    The examples are anything with `len` and indexing that gives texts or images. An image is
    `(height, width)`, or has 1, 3 or 4 channels first or last. Pass the few queries to look at.
    """
    check_fits(gallery, "query", query)
    names = as_names("labels", labels, len(query))
    check_same_kind(gallery.class_names, names, "labels")
    if (len(query_examples), len(gallery_examples)) != (len(query), len(gallery.labels)):
        raise ValueError(
            f"There are {len(query)} queries and {len(gallery.labels)} gallery items, but "
            f"{len(query_examples)} and {len(gallery_examples)} examples to show for them."
        )
    scores, found = map(np.asarray, top_k(query, gallery.embeddings, k, distance=gallery.distance))
    shape = len(query), found.shape[1] + 1
    if not 0 < shape[0] * shape[1] <= _MOST_PANELS:
        raise ValueError(f"A grid has 1 to {_MOST_PANELS} panels, not {shape[0]} × {shape[1]}.")
    panels, classes = grid_of_axes(axes, shape, (1.7, 1.8)), np.asarray(gallery.labels)
    for row, name in enumerate(names):
        _show(panels[row, 0], query_examples[row], "query", name, "black")
        for ax, score, item in zip(panels[row, 1:], scores[row], found[row].tolist(), strict=True):
            other = gallery.class_names[classes[item]]
            mark, colour = ("✓", RIGHT) if other == name else ("✗", WRONG)
            _show(ax, gallery_examples[item], f"{mark} {score:.2f}", other, colour)
    return panels


def _show(ax: Axes, example: Any, heading: str, name: Any, colour: str) -> None:
    if isinstance(example, str):
        text = textwrap.fill(example, 22, max_lines=7)
        ax.text(0.5, 0.5, "", ha="center", va="center", fontsize=8).set(**literal(text))
    else:
        ax.imshow(_displayable(np.asarray(example)), cmap="gray")
    short = str(name) if len(str(name)) <= 24 else f"{str(name)[:23]}…"
    ax.title.set(**literal(f"{heading}\n{short}"), color=colour, fontsize=8)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(color=colour, linewidth=2)


def _displayable(image: np.ndarray) -> np.ndarray:
    """Channels last, and stretched into [0, 1] if it was normalised for a model."""
    if image.ndim == 3 and image.shape[-1] not in (1, 3, 4):
        image = np.moveaxis(image, 0, -1)
    if image.dtype == np.uint8:
        return image
    image = image.astype(float)
    low, high = min(image.min(), 0), max(image.max(), 1)
    return (image - low) / (high - low)
