"""Plots of training, embeddings and open-set decisions. Needs the `plots` extra.

Each function draws on the axes that it is given, or on a new figure, and returns the axes.
"""

from calibrax_fn._contract.extras import needs_extra

with needs_extra("plots"):
    from calibrax_fn.plots._curves import cmc, precision_recall, score_histograms, training_curves
    from calibrax_fn.plots._examples import embedding, neighbours

__all__ = [
    "cmc",
    "embedding",
    "neighbours",
    "precision_recall",
    "score_histograms",
    "training_curves",
]
