"""Time search and metrics beside faiss and pytorch-metric-learning. Needs the `peers` extra.

    python examples/benchmarks/evaluation.py

The peer's uncapped mAP takes about 20 GB.
"""

from functools import partial

import faiss
import torch
from at_scale import clusters
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN, FaissKNN
from timing import best_times, keep_freed_memory, print_header, print_machine, print_row

import calibrax_fn as cfn

SHALLOW = "recall@1", "r_precision", "map@r"


def flat_index(emb):
    index = faiss.IndexFlatIP(emb.shape[1])
    index.add(emb)
    return index.search(emb, 10)


def compare(name, ours, peers, rounds=3):
    seconds = best_times({"ours": ours} | peers, rounds=rounds)
    mine, peer = seconds.pop("ours"), min(seconds, key=seconds.get)
    print_row(name, f"{mine:.2f}", peer, f"{seconds[peer]:.2f}", f"{seconds[peer] / mine:.1f}")


def main():
    emb, labels = clusters(20_000, 4_000)

    def pml(include, knn, k):
        calculator = AccuracyCalculator(include, k=k, knn_func=knn)
        return partial(calculator.get_accuracy, torch.tensor(emb), torch.tensor(labels))

    def ours(*include):
        return partial(cfn.retrieval_metrics, emb, labels, include=include, progress=False)

    print_machine("faiss-cpu", "torch", "pytorch-metric-learning")
    print_header("20,000 × 128", "ours, s", "fastest peer", "peer's, s", "times faster")
    uncapped = {"PML with faiss": pml(("mean_average_precision",), FaissKNN(), None)}
    compare("map", ours("map"), uncapped, rounds=1)
    keep_freed_memory()  # Only now: the run above would not fit in memory with it.
    compare("top_k", partial(cfn.top_k, emb, emb), {"faiss": partial(flat_index, emb)})
    theirs = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    searches = {"faiss": FaissKNN(), "torch": CustomKNN(CosineSimilarity(), batch_size=256)}
    peers = {f"PML with {k}": pml(theirs, knn, "max_bin_count") for k, knn in searches.items()}
    compare(", ".join(SHALLOW), ours(*SHALLOW), peers)


if __name__ == "__main__":
    main()
