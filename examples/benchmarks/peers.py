"""The same losses from other libraries, for the benchmarks and the parity tests.

Each builder takes our parameters and a batch, and returns a call that computes the value and the
gradients by the embeddings and by whatever the loss learns. It returns the first two.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from calibrax.metrics import learning as calibrax
from flax import nnx
from pytorch_metric_learning import distances, losses, miners, reducers
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
CENTRES = {losses.SubCenterArcFaceLoss: "sub_centers", losses.SoftTripleLoss: "centers_per_class"}


class Peer(NamedTuple):
    library: str
    build: Callable
    # The options that make ours the same; None if the formulas differ.
    equals: Mapping | None = MappingProxyType({})
    largest_batch: float = float("inf")  # Past this it needs many seconds or gigabytes.


def in_torch(make):
    def build(params, emb, labels):
        loss, learned = make(params)
        x, y = tensor(emb).requires_grad_(), tensor(labels).long()

        def call():
            value = loss(x, y)
            grad = torch.autograd.grad(value, [x, *learned])[0]
            return value.item(), grad

        return call

    return build


def tensor(array):
    return torch.tensor(np.asarray(array), device=DEVICE)


def pml(make_loss, make_miner=None, **fields):
    def make(params):
        shape = params.weight.shape if hasattr(params, "weight") else None
        sizes = (shape[0], shape[2]) if shape else ()
        centres = {CENTRES[make_loss]: shape[1]} if make_loss in CENTRES else {}
        loss, miner = make_loss(*sizes, **centres).to(DEVICE), make_miner and make_miner()
        for ours, theirs in zip(jax.tree.leaves(params), loss.state_dict().values()):
            theirs.copy_(tensor(ours).reshape(theirs.shape))
        mined = (lambda x, y: loss(x, y, miner(x, y))) if miner else loss
        return mined, list(loss.parameters())

    return Peer("PML", in_torch(make), **fields)


def by_hand(function, **fields):
    def make(params):
        learned = [tensor(leaf).requires_grad_() for leaf in jax.tree.leaves(params)]
        return (lambda x, y: function(x, y, *learned)), learned

    return Peer("PyTorch", in_torch(make), **fields)


def in_jax(library, make, **fields):
    def build(params, emb, labels):
        loss, learned = make(params)
        function = jax.jit(jax.value_and_grad(loss, (0, 2)))
        emb, labels = jnp.asarray(emb), jnp.asarray(labels)

        def call():
            value, grads = jax.block_until_ready(function(emb, labels, learned))
            return value, grads[0]

        return call

    return Peer(library, build, **fields)


def from_calibrax(kind, **fields):
    def make(params):
        if params is None:
            return (lambda x, y, _: kind()(x, y)), None
        table = jnp.asarray(params.weight[:, 0])
        module = kind(*table.shape, rngs=nnx.Rngs(0))
        module = jax.tree.map(lambda w: table if w.shape == table.shape else table.T, module)
        return (lambda x, y, module: module(x, y)), module

    return in_jax("calibrax", make, **fields)


# The losses that no library has at this size, as users write them in PyTorch.


def pairs(x, y):
    unit, same = F.normalize(x), y[:, None] == y[None]
    return unit @ unit.T, same & ~torch.eye(len(y), dtype=torch.bool, device=DEVICE), ~same


def precisions(some, positives, negatives, temperature):
    plus = torch.sigmoid((positives - some[:, None]) / temperature).sum(1)
    return (plus / (plus + torch.sigmoid((negatives - some[:, None]) / temperature).sum(1))).sum()


def smooth_ap(x, y):
    lists = [(s[pos], s[neg]) for s, pos, neg in zip(*pairs(x, y)) if pos.any()]
    return 1 - torch.stack([precisions(p, p, n, 0.01) / len(p) for p, n in lists]).mean()


def gsap(x, y):
    s, pos, neg = pairs(x, y)
    p, n = s[pos], s[neg]
    n = n.topk(len(n) - 9 * len(n) // 10, sorted=False).values
    chunks = (checkpoint(precisions, c, p, n, 0.001, use_reentrant=False) for c in p.split(64))
    return 1 - sum(chunks) / len(p)


def siglip(x, y, log_scale, bias):
    s, pos, neg = pairs(x, y)
    logits = log_scale.exp() * s + bias
    return (F.softplus(torch.where(pos, -logits, logits)) * (pos | neg)).sum() / len(y)


def softmax(x, y, weight, bias):
    return F.cross_entropy(F.linear(x, weight, bias), y)


def mined_triplets(kind):
    squared = distances.LpDistance(power=2)
    return pml(
        lambda: losses.TripletMarginLoss(0.2, distance=squared),
        lambda: miners.TripletMarginMiner(0.2, kind, distance=squared),
        equals={"mining": kind},
    )


def raw_triplets(**options):
    raw = distances.LpDistance(normalize_embeddings=False)
    return losses.TripletMarginLoss(0.2, distance=raw, reducer=reducers.MeanReducer(), **options)


def vicreg(_):
    loss = losses.VICRegLoss()
    return (lambda x, y: loss(x[0], ref_emb=x[1])), []


def optax_ntxent(_):
    return (lambda x, y, _: optax.losses.ntxent(x, y, 0.5)), None


PEERS = {
    "contrastive": [
        pml(losses.ContrastiveLoss, equals=None),
        from_calibrax(calibrax.ContrastiveLoss),
    ],
    "triplet_margin": [
        pml(raw_triplets),
        from_calibrax(calibrax.TripletMarginLoss, largest_batch=300),
    ],
    "triplet": [mined_triplets("semihard")],
    "triplet hard": [mined_triplets("hard")],
    "triplet all": [mined_triplets("all")],
    "supcon": [
        pml(losses.SupConLoss),
        from_calibrax(lambda: calibrax.NTXentLoss(0.1), equals=None),
    ],
    "ntxent negatives_only": [
        pml(lambda: losses.NTXentLoss(0.5), equals={"negatives_only": True}),
        in_jax("optax", optax_ntxent, equals={"negatives_only": True}),
    ],
    "siglip": [by_hand(siglip)],
    "smooth_ap": [by_hand(smooth_ap), pml(losses.SmoothAPLoss, equals=None, largest_batch=300)],
    "gsap": [by_hand(gsap)],
    "arcface": [pml(losses.ArcFaceLoss), from_calibrax(calibrax.ArcFaceLoss)],
    "subcenter_arcface": [pml(losses.SubCenterArcFaceLoss)],
    "cosface": [pml(losses.CosFaceLoss), from_calibrax(calibrax.CosFaceLoss)],
    "proxy_nca": [
        pml(losses.ProxyNCALoss, equals={"include_positive": True, "distance": "l2_squared"}),
        from_calibrax(calibrax.ProxyNCALoss, equals={"include_positive": True}, largest_batch=300),
    ],
    "proxy_anchor": [
        pml(losses.ProxyAnchorLoss),
        from_calibrax(calibrax.ProxyAnchorLoss, equals=None),
    ],
    "softmax": [by_hand(softmax)],
    "normalized_softmax": [pml(losses.NormalizedSoftmaxLoss)],
    "sphereface": [pml(losses.SphereFaceLoss)],
    "soft_triple": [pml(losses.SoftTripleLoss)],
    "triplet_margin soft": [pml(lambda: raw_triplets(smooth_loss=True), equals={"soft": True})],
    "multi_similarity": [pml(losses.MultiSimilarityLoss)],
    "circle": [pml(losses.CircleLoss)],
    "nca": [pml(losses.NCALoss)],
    "n_pairs": [pml(losses.NPairsLoss)],
    "lifted_structure": [pml(losses.LiftedStructureLoss)],
    "generalized_lifted_structure": [pml(losses.GeneralizedLiftedStructureLoss)],
    "margin": [pml(lambda: losses.MarginLoss(learn_beta=True))],
    "angular": [pml(losses.AngularLoss)],
    "tuplet_margin": [pml(losses.TupletMarginLoss)],
    "ranked_list": [pml(lambda: losses.RankedListLoss(0.4, 10.0))],
    "histogram": [pml(losses.HistogramLoss)],
    "fast_ap": [pml(losses.FastAPLoss)],
    "pnp": [pml(losses.PNPLoss, largest_batch=300)],
    "threshold_consistent_margin": [pml(losses.ThresholdConsistentMarginLoss)],
    "dynamic_soft_margin": [pml(losses.DynamicSoftMarginLoss)],
    "vicreg": [Peer("PML", in_torch(vicreg))],
}
