"""The documented formulas as float64 loops, with no code in common with the package.

A loss's oracle returns its terms as `(row, value, weight)`: the term counts `weight` times.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
from scipy.special import expit, logsumexp


def unit(x):
    norm = np.linalg.norm(x, axis=-1, keepdims=True)
    return x / np.where(norm == 0, 1, norm)


def distances(a, b, name):
    if name == "cosine":
        return 1 - unit(a) @ unit(b).T
    if name != "euclidean":
        a, b = unit(a), unit(b)
    squared = np.array([((row - b) ** 2).sum(1) for row in a]).reshape(len(a), len(b))
    return squared if name == "l2_squared" else np.sqrt(squared)


def masks(labels):
    same = labels[:, None] == labels[None, :]
    return same & ~np.eye(len(labels), dtype=bool), ~same


def reduce(terms, reduction, batch):
    rows = np.zeros(batch)
    for row, value, weight in terms:
        rows[row] += weight * value
    if reduction == "none":
        return rows
    return rows.sum() / (1 if reduction == "sum" else sum(t[2] for t in terms) or 1)


def gradient(function, x, step=1e-7):
    """Central differences."""
    result = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        result[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return result


# Losses on a score matrix `s`, with masks of the positive and the negative pairs.


def contrastive(_, s, pos, neg, margin=1.0):
    return [
        (i, (1 - s[i, j]) ** 2 if pos[i, j] else max(0, margin - (1 - s[i, j])) ** 2, 1)
        for i, j in np.argwhere(pos | neg)
    ]


def all_triplets(pos, neg):
    return [(a, p, n) for a, p in np.argwhere(pos) for n in np.flatnonzero(neg[a])]


def triplet_margin(_, s, pos, neg, margin=0.2, triplets=None):
    triplets = all_triplets(pos, neg) if triplets is None else triplets
    return [(a, max(0, s[a, n] - s[a, p] + margin), 1) for a, p, n in triplets]


def triplet(_, s, pos, neg, margin=0.2, mining="semihard", triplets=None):
    terms = []
    for a, p, n in all_triplets(pos, neg) if triplets is None else triplets:
        hinge, hard = s[a, n] - s[a, p] + margin, s[a, n] >= s[a, p]
        if hinge > 0 and (triplets is not None or mining == "all" or hard == (mining == "hard")):
            terms.append((a, hinge, 1))
    return terms


def ntxent(_, s, pos, neg, temperature=0.5, negatives_only=False):
    terms = []
    for a, row in enumerate(s / temperature):
        if negatives_only:
            terms += [(a, np.logaddexp.reduce([x, *row[neg[a]]]) - x, 1) for x in row[pos[a]]]
        elif pos[a].any():
            terms.append((a, np.mean(np.logaddexp.reduce(row[pos[a] | neg[a]]) - row[pos[a]]), 1))
    return terms


def supcon(_, s, pos, neg, temperature=0.1):
    return ntxent(None, s, pos, neg, temperature)


def siglip(params, s, pos, neg):
    return [
        (a, np.logaddexp(0, -row[pos[a]]).sum() + np.logaddexp(0, row[neg[a]]).sum(), 1)
        for a, row in enumerate(np.exp(params.log_scale) * s + params.bias)
        if (pos[a] | neg[a]).any()
    ]


def _one_minus_ap(positives, negatives, temperature):
    values = []
    for score in positives:
        rank_among_positives = expit((positives - score) / temperature).sum()
        negatives_ahead = expit((negatives - score) / temperature).sum()
        values.append(negatives_ahead / (rank_among_positives + negatives_ahead))
    return np.mean(values)


def smooth_ap(_, s, pos, neg, temperature=0.01):
    return [
        (a, _one_minus_ap(row[pos[a]], row[neg[a]], temperature), 1)
        for a, row in enumerate(s)
        if pos[a].any()
    ]


def gsap(_, s, pos, neg, temperature=0.001, negative_drop_rate=0.9):
    dropped = math.floor(Fraction(str(negative_drop_rate)) * int(neg.sum()))
    kept = np.sort(s[neg])[dropped:]
    return [(0, _one_minus_ap(s[pos], kept, temperature), 1)] if pos.any() else []


def on_embeddings(formula, distance="cosine", share=1):
    """The batch form of a loss on scores, which are 1 minus the distance."""

    def loss(params, emb, labels, distance=distance, pairs=None, **options):
        scores = 1 - distances(emb, emb, distance)
        terms = formula(params, scores, *(pairs or masks(labels)), **options)
        return [(row, value, share) for row, value, _ in terms]

    return loss


# Losses over a table of classes.


def cosines(params, emb):
    return np.einsum("bd,ckd->bck", unit(emb), unit(params.weight)).max(2)


def _cross_entropy(logits, labels):
    return [(i, np.logaddexp.reduce(logits[i]) - logits[i, y], 1) for i, y in enumerate(labels)]


def softmax(params, emb, labels):
    return _cross_entropy(emb @ params.weight.T + params.bias, labels)


def cosface(params, emb, labels, margin=0.35, scale=64.0):
    s = cosines(params, emb)
    s[np.arange(len(s)), labels] -= margin
    return _cross_entropy(scale * s, labels)


def arcface(params, emb, labels, margin=0.5, scale=64.0):
    s = cosines(params, emb)
    for i, y in enumerate(labels):
        m, theta = np.broadcast_to(margin, s.shape[1])[y], math.acos(np.clip(s[i, y], -1, 1))
        s[i, y] = math.cos(theta + m) if theta <= math.pi - m else s[i, y] - m * math.sin(m)
    return _cross_entropy(scale * s, labels)


def proxy_nca(params, emb, labels, scale=1.0, distance="l2", include_positive=False):
    d = np.min([distances(emb, c, distance) for c in params.weight.swapaxes(0, 1)], 0)
    return [
        (i, np.logaddexp.reduce(row if include_positive else np.delete(row, y)) - row[y], 1)
        for i, (row, y) in enumerate(zip(-scale * d, labels, strict=True))
    ]


def proxy_anchor(params, emb, labels, margin=0.1, scale=32.0):
    s = cosines(params, emb).T
    pull = [logsumexp([0, *(-scale * (s[c, labels == c] - margin))]) for c in set(labels)]
    push = [logsumexp([0, *(scale * (row[labels != c] + margin))]) for c, row in enumerate(s)]
    return [(0, np.mean(pull) + np.mean(push), 1)] if len(labels) else []


# Miners return a set of triplets. Python's `min` and `max` take the first of equals.


def mine_hard_negatives(d, pos, neg):
    return mine_semihard(d, pos, neg, margin=None)


def mine_semihard(d, pos, neg, margin=1.0):
    found = set()
    for (a, p), group in itertools.groupby(all_triplets(pos, neg), lambda t: t[:2]):
        fits = [n for *_, n in group if margin is None or d[a, p] < d[a, n] < d[a, p] + margin]
        if fits:
            found.add((a, p, min(fits, key=d[a].__getitem__)))
    return found


def mine_batch_hard(d, pos, neg):
    return {
        (
            a,
            max(np.flatnonzero(pos[a]), key=row.__getitem__),
            min(np.flatnonzero(neg[a]), key=row.__getitem__),
        )
        for a, row in enumerate(d)
        if pos[a].any() and neg[a].any()
    }
