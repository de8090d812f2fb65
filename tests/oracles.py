"""The documented formulas as float64 loops, with no code in common with the package.

A loss's oracle returns its terms as `(row, value, weight)`: the term counts `weight` times.
"""

import contextvars
import functools
import itertools
import math
from fractions import Fraction

import numpy as np
from scipy import special
from scipy.special import expit, logsumexp


def unit(x):
    norm = np.linalg.norm(x, axis=-1, keepdims=True)
    return x / np.where(norm == 0, 1, norm)


def distances(a, b, name):
    if name == "cosine":
        return 1 - unit(a) @ unit(b).T
    if not name.startswith("euclidean"):
        a, b = unit(a), unit(b)
    squared = np.array([((row - b) ** 2).sum(1) for row in a]).reshape(len(a), len(b))
    return squared if name.endswith("squared") else np.sqrt(squared)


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


_HELD = contextvars.ContextVar("held", default=None)


def held(x):
    """A value that the paper treats as a constant: under `holding`, the one at the first point."""
    return x if _HELD.get() is None else _HELD.get()(x)


def holding(function, x):
    """`function`, with all that it passes through `held` fixed at its value for `x`."""

    def run(y, replace):
        token = _HELD.set(replace)
        try:
            return function(y)
        finally:
            _HELD.reset(token)

    tape = []
    run(x, lambda value: tape.append(value) or value)
    return lambda y: run(y, functools.partial(lambda values, _: next(values), iter(tape)))


def gradient(function, x, step=1e-7):
    """Central differences."""
    function, result = holding(function, x), np.zeros(x.shape)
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


def hinge(x, soft=False):
    return np.logaddexp(0, x) if soft else max(0, x)


def triplet_margin(_, s, pos, neg, margin=0.2, soft=False, triplets=None):
    triplets = all_triplets(pos, neg) if triplets is None else triplets
    return [(a, hinge(s[a, n] - s[a, p] + margin, soft), 1) for a, p, n in triplets]


def triplet(_, s, pos, neg, margin=0.2, mining="semihard", soft=False, triplets=None):
    terms = []
    for a, p, n in all_triplets(pos, neg) if triplets is None else triplets:
        gap, hard = s[a, n] - s[a, p] + margin, s[a, n] >= s[a, p]
        every = triplets is not None or mining == "all"
        if (soft or gap > 0) if every else gap > 0 and hard == (mining == "hard"):
            terms.append((a, hinge(gap, soft), 1))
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


def decoupled_contrastive(_, s, pos, neg, temperature=0.1):
    return [
        (a, np.logaddexp.reduce(row[neg[a]]) - x, 1)
        for a, row in enumerate(s / temperature)
        if neg[a].any()
        for x in row[pos[a]]
    ]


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


def lse(values):
    return np.logaddexp.reduce([-np.inf, *values])


def anchors(s, pos, neg, having=any):
    """Each row with the scores of its positives and its negatives, if it has any, or all, kinds."""
    rows = ((a, row[pos[a]], row[neg[a]]) for a, row in enumerate(s))
    return [(a, p, n) for a, p, n in rows if having([len(p), len(n)])]


def queries(s, pos, neg):
    return anchors(s, pos, neg, lambda sizes: sizes[0])


def multi_similarity(_, s, pos, neg, alpha=2.0, beta=50.0, base=0.5):
    return [
        (a, lse([0, *(-alpha * (p - base))]) / alpha + lse([0, *(beta * (n - base))]) / beta, 1)
        for a, p, n in anchors(s, pos, neg)
    ]


def circle(_, s, pos, neg, margin=0.4, scale=80.0):
    terms = []
    for a, p, n in anchors(s, pos, neg, all):
        pull = -scale * held(np.maximum(1 + margin - p, 0)) * (p - (1 - margin))
        push = scale * held(np.maximum(n + margin, 0)) * (n - margin)
        terms.append((a, lse([0, lse(pull) + lse(push)]), 1))
    return terms


def nca(_, s, pos, neg, scale=1.0, log=True):
    logs = [(a, lse(scale * p) - lse([*scale * p, *scale * n])) for a, p, n in queries(s, pos, neg)]
    return [(a, -x if log else -math.expm1(x), 1) for a, x in logs]


def n_pairs(_, s, pos, neg):
    return ntxent(None, s, pos, neg, 1, negatives_only=True)


def tuplet_margin(_, s, pos, neg, margin=math.radians(5.73), scale=64.0):
    return [
        (a, lse([0, *(scale * (n - math.cos(math.acos(np.clip(x, -1, 1)) - margin)))]), 1)
        for a, p, n in queries(s, pos, neg)
        for x in p
    ]


def lifted_structure(_, s, pos, neg, pos_margin=0.0, neg_margin=1.0):
    d, terms = 1 - s, []
    for a, p in np.argwhere(pos):
        near = lse([*(neg_margin - d[a, neg[a]]), *(neg_margin - d[neg[:, p], p])])
        terms.append((a, hinge(near + d[a, p] - pos_margin) ** 2 / 2, 1))
    return terms


def generalized_lifted_structure(_, s, pos, neg, pos_margin=0.0, neg_margin=1.0):
    return [
        (a, hinge(lse(p - pos_margin) + lse(neg_margin - n)), 1)
        for a, p, n in anchors(1 - s, pos, neg, all)
    ]


def ranked_list(
    _, s, pos, neg, margin=0.4, boundary=None, pos_scale=0.0, neg_scale=10.0, neg_weight=0.5
):
    def mean(violations, scale):
        v = violations[violations > 0]
        return np.average(v, weights=np.exp(scale * v)) if len(v) else 0

    far, terms = 1 + margin / 2 if boundary is None else boundary, []
    for a, p, n in anchors(1 - s, pos, neg):
        pull, push = mean(p - (far - margin), pos_scale), mean(far - n, neg_scale)
        terms.append((a, (1 - neg_weight) * pull + neg_weight * push, 1))
    return terms


def margin(params, s, pos, neg, margin=0.2, nu=0.0, per_pair=False, triplets=None):
    triplets = all_triplets(pos, neg) if triplets is None else triplets
    pairs = np.argwhere(pos | neg) if per_pair else [(a, j) for a, *js in triplets for j in js]
    terms, betas = [], np.broadcast_to(params.beta, len(s))
    for a, j in pairs:
        value = hinge((1 if pos[a, j] else -1) * (1 - s[a, j] - betas[a]) + margin)
        if per_pair or value > 0:
            terms.append((a, value + nu * betas[a], 1))
    return terms


def tents(values, low, high, nodes):
    """The mass at evenly spaced nodes."""
    away = np.abs(np.clip(values, low, high)[:, None] - np.linspace(low, high, nodes))
    return np.maximum(1 - away * (nodes - 1) / (high - low), 0).sum(0)


def running_histogram(old, gaps, momentum=0.01, limit=2.0):
    new = tents(gaps, -limit, limit, len(old)) / len(gaps)
    return (1 - momentum) * old + momentum * new if old.any() else new


def dynamic_soft_margin(params, s, pos, neg, momentum=0.01, limit=2.0, triplets=None):
    triplets = list(all_triplets(pos, neg) if triplets is None else triplets)
    if not triplets:
        return []
    gaps = np.array([s[a, n] - s[a, p] for a, p, n in triplets])
    mass = running_histogram(params.mass, gaps, momentum, limit)
    nodes = np.linspace(-limit, limit, len(mass))
    weights = held([mass[0] + mass[1:][nodes[1:] <= gap].sum() for gap in gaps])
    return [(t[0], weight * gap, 1) for t, weight, gap in zip(triplets, weights, gaps)]


def histogram(_, s, pos, neg, num_bins=100):
    if not (pos.any() and neg.any()):
        return []
    p, n = (tents(s[side], -1, 1, num_bins + 1) / side.sum() for side in (pos, neg))
    return [(0, sum(n[r] * p[: r + 1].sum() for r in range(len(n))), 1)]


def fast_ap(_, s, pos, neg, num_bins=10):
    terms = []
    for a, p, n in queries(2 - 2 * s, pos, neg):
        plus, both = (tents(d, 0, 4, num_bins + 1) for d in (p, np.append(p, n)))
        found = [h * plus[: r + 1].sum() / both[: r + 1].sum() for r, h in enumerate(plus) if h]
        terms.append((a, 1 - sum(found) / len(p), 1))
    return terms


def pnp(_, s, pos, neg, temperature=0.01, variant="O", alpha=1.0, b=2.0, own=()):
    terms = []
    for a, p, n in queries(s, pos, neg):
        r = np.array([expit((n - x) / temperature).sum() for x in [*p, *own]])
        values = {"O": r, "Ds": np.log(1 + r), "Dq": 1 - 1 / (1 + r) ** alpha}
        values |= {"Iu": (1 + r) * np.log(1 + r), "Ib": (b * r - np.log(1 + b * r)) / b**2}
        terms.append((a, values[variant].mean(), 1))
    return terms


def threshold_consistent_margin(
    _, s, pos, neg, pos_margin=0.9, neg_margin=0.5, pos_weight=1.0, neg_weight=1.0
):
    sides = (pos_weight, pos_margin - s[pos]), (neg_weight, s[neg] - neg_margin)
    means = [weight * v[v >= 0].mean() for weight, v in sides if (v >= 0).any()]
    return [(0, sum(means), 1)] if means else []


# Losses on a batch.


def on_embeddings(formula, distance="cosine", share=1):
    """The batch form of a loss on scores, which are 1 minus the distance."""

    def loss(params, emb, labels, distance=distance, pairs=None, **options):
        scores = 1 - distances(emb, emb, distance)
        terms = formula(params, scores, *(pairs or masks(labels)), **options)
        return [(row, value, share) for row, value, _ in terms]

    return loss


def pnp_on_batch(params, emb, labels, include_self=True, **options):
    return on_embeddings(pnp)(params, emb, labels, own=[1.0] * include_self, **options)


def histogram_on_batch(params, emb, labels, pairs=None, all_pairs=False, **options):
    pos, neg = pairs or masks(labels)
    neg = neg if all_pairs else neg & np.logical_or.outer(pos.any(1), pos.any(1))
    return on_embeddings(histogram)(params, emb, labels, pairs=(pos, neg), **options)


def n_pairs_on_batch(_, emb, labels, pairs=None, normalize=True, norm_weight=0.0):
    first = {labels[a]: (a, p) for a, p in np.argwhere((pairs or masks(labels))[0])[::-1]}
    x, terms = unit(emb) if normalize else emb, []
    for a, p in first.values():
        value = lse([x[a] @ x[other] for _, other in first.values()]) - x[a] @ x[p]
        terms.append((a, value + norm_weight * (x[a] @ x[a] + x[p] @ x[p]) / 2, 1))
    return terms


def angular(_, emb, labels, pairs=None, alpha=math.radians(40), others=None):
    (pos, neg), t, terms = pairs or masks(labels), math.tan(alpha) ** 2, []
    x, y = unit(emb), unit(emb if others is None else others)
    for a, p in np.argwhere(pos):
        f = 4 * t * y[neg[a]] @ (x[a] + y[p]) - 2 * (1 + t) * x[a] @ y[p]
        terms.append((a, lse([0, *f]), 1))
    return terms


def vicreg(
    _, views, invariance_weight=25.0, variance_weight=25.0, covariance_weight=1.0, epsilon=1e-4
):
    if not len(views[0]):
        return []
    value = invariance_weight * np.mean((views[0] - views[1]) ** 2)
    for c in (np.cov(view.T) for view in views if len(view) > 1):
        value += variance_weight * np.maximum(0, 1 - np.sqrt(np.diag(c) + epsilon)).mean() / 2
        value += covariance_weight * ((c - np.diag(np.diag(c))) ** 2).sum() / len(c)
    return [(0, value, 1)]


# Losses over a table of classes.


def cosines(params, emb):
    return np.einsum("bd,ckd->bck", unit(emb), unit(params.weight)).max(2)


def _cross_entropy(logits, labels, label_smoothing=0.0, class_weights=None):
    terms = []
    for i, (row, y) in enumerate(zip(logits, labels)):
        target = (1 - label_smoothing) * (np.arange(len(row)) == y) + label_smoothing / len(row)
        weight = 1 if class_weights is None else class_weights[y]
        terms.append((i, weight * target @ (np.logaddexp.reduce(row) - row), 1))
    return terms


def softmax(params, emb, labels, **shared):
    return _cross_entropy(emb @ params.weight.T + params.bias, labels, **shared)


def normalized_softmax(params, emb, labels, temperature=0.05, **shared):
    return _cross_entropy(cosines(params, emb) / temperature, labels, **shared)


def sphereface(params, emb, labels, margin=4.0, scale=1.0, annealing=0.0, **shared):
    s = cosines(params, emb)
    for i, y in enumerate(labels):
        theta = math.acos(np.clip(s[i, y], -1, 1))
        k = math.floor(margin * theta / math.pi)
        psi = (-1) ** k * math.cos(margin * theta) - 2 * k
        s[i, y] = (annealing * s[i, y] + psi) / (1 + annealing)
    return _cross_entropy(scale * np.linalg.norm(emb, axis=1)[:, None] * s, labels, **shared)


def soft_triple(
    params, emb, labels, margin=0.01, scale=20.0, temperature=0.1, center_weight=0.0, **shared
):
    centres = unit(params.weight)
    each = np.einsum("bd,ckd->bck", unit(emb), centres)
    s = (special.softmax(each / temperature, 2) * each).sum(2)
    s[np.arange(len(s)), labels] -= margin
    pairs = itertools.combinations(centres.swapaxes(0, 1), 2)
    spread = np.mean([np.linalg.norm(a - b, axis=1) for a, b in pairs]) / 2
    terms = _cross_entropy(scale * s, labels, **shared)
    return [(i, value + center_weight * spread, 1) for i, value, _ in terms]


def cosface(params, emb, labels, margin=0.35, scale=64.0, **shared):
    s = cosines(params, emb)
    s[np.arange(len(s)), labels] -= margin
    return _cross_entropy(scale * s, labels, **shared)


def arcface(params, emb, labels, margin=0.5, scale=64.0, **shared):
    s = cosines(params, emb)
    for i, y in enumerate(labels):
        m, theta = np.broadcast_to(margin, s.shape[1])[y], math.acos(np.clip(s[i, y], -1, 1))
        s[i, y] = math.cos(theta + m) if theta <= math.pi - m else s[i, y] - m * math.sin(m)
    return _cross_entropy(scale * s, labels, **shared)


def adaface_statistics(params, emb, momentum=0.01):
    lengths = np.linalg.norm(emb, axis=1)
    if len(lengths) < 2:
        return params.mean, params.std
    share = momentum if params.mean > 0 else 1
    new = lengths.mean(), lengths.std(ddof=1)
    return [share * x + (1 - share) * old for x, old in zip(new, (params.mean, params.std))]


def adaface(
    params, emb, labels, margin=0.4, scale=64.0, concentration=0.333, momentum=0.01, **shared
):
    s, (mean, std) = cosines(params.proxies, emb), adaface_statistics(params, emb, momentum)
    lengths = np.linalg.norm(emb, axis=1)
    quality = held(np.clip((lengths - mean) / (std + 1e-3) * concentration, -1, 1))
    for i, y in enumerate(labels):
        theta = math.acos(np.clip(s[i, y], -1, 1)) - margin * quality[i]
        s[i, y] = math.cos(np.clip(theta, 0, math.pi)) - (margin * quality[i] + margin)
    return _cross_entropy(scale * s, labels, **shared)


def center(params, emb, labels, rate=0.5):
    centres = params.proxies.weight[:, 0]
    return [(i, ((emb[i] - centres[y]) ** 2).sum() / 2, 1) for i, y in enumerate(labels)]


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


def mine_easy_positive(d, pos, neg, negatives="semihard"):
    found = set()
    for a in np.flatnonzero(pos.any(1)):
        p = min(np.flatnonzero(pos[a]), key=d[a].__getitem__)
        fits = [n for n in np.flatnonzero(neg[a]) if negatives == "hard" or d[a, n] > d[a, p]]
        if fits:
            found.add((a, p, min(fits, key=d[a].__getitem__)))
    return found
