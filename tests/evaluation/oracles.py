"""The metrics from a fully sorted list, in float64."""

import numpy as np

from tests import oracles


def score_matrix(query, gallery, distance="cosine"):
    d = oracles.distances(np.asarray(query, float), np.asarray(gallery, float), distance)
    return 1 - d if distance == "cosine" else -d


def ranked(scores, relevant):
    """Relevance down the list, with negatives first among ties."""
    return [hit for _, hit in sorted(zip(-scores, relevant))]


def query_metrics(hits, k):
    ranks, r = [i + 1 for i, hit in enumerate(hits) if hit], sum(hits)

    def gain(ranks):
        return sum(1 / np.log2(rank + 1) for rank in ranks)

    return {
        f"recall@{k}": any(hits[:k]),
        f"precision@{k}": sum(hits[:k]) / k,
        f"ndcg@{k}": gain(x for x in ranks if x <= k) / gain(range(1, min(r, k) + 1)),
        "r_precision": sum(hits[:r]) / r,
        "map@r": sum((i + 1) / x for i, x in enumerate(ranks) if x <= r) / r,
        "map": sum((i + 1) / x for i, x in enumerate(ranks)) / r,
        "mrr": 1 / ranks[0],
        "ndcg": gain(ranks) / gain(range(1, r + 1)),
    }


def retrieval(scores, same, valid, k):
    rows = [
        query_metrics(ranked(s[v], m[v]), k) for s, m, v in zip(scores, same, valid) if m[v].any()
    ]
    means = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
    return means | {"queries": len(rows), "skipped": len(scores) - len(rows)}


def global_list(scores, same, valid, precision=0.5, far=0.1):
    p, n = scores[same & valid], scores[~same & valid]
    tar, fars = (np.array([(x >= t).mean() for t in [*set(p), np.inf]]) for x in (p, n))
    precise = tar * len(p) >= precision * (tar * len(p) + fars * len(n)) - 1e-9
    return {
        "gap": query_metrics(ranked(scores[valid], same[valid]), 1)["map"],
        "auc": np.mean([(x > n).mean() + (x == n).mean() / 2 for x in p]),
        "eer": np.maximum(fars, 1 - tar).min(),
        f"recall@precision={precision}": tar[precise].max(),
        f"tar@far={far}": tar[fars <= far].max(),
    }
