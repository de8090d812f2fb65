"""The same losses from other libraries, for the benchmarks and the parity tests.

Each builder takes our parameters and a batch, and returns a call that computes the value and the
gradients by the embeddings and by whatever the loss learns. It returns the first two. Half
precision is computed in float32, as ours is.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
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
    # How many elements it works through, for a batch, its positive pairs, dimensions and classes.
    size: Callable = lambda batch, pairs, dim, classes: batch * max(batch, classes)


def triplets(batch, pairs, dim, classes):
    return 4 * batch * pairs


def cubic(batch, pairs, dim, classes):
    return batch**3


def differences(batch, pairs, dim, classes):
    return batch * max(batch, classes) * dim / 5


def in_torch(make):
    def build(params, emb, labels):
        loss, learned = make(params)
        x, y = tensor(emb).requires_grad_(), tensor(labels)
        y = y if y.dtype == torch.bool else y.long()

        def call():
            value = loss(x.float(), y)
            grad = torch.autograd.grad(value, [x, *learned])[0]
            return value.item(), grad

        return call

    return build


def tensor(array):
    return torch.from_dlpack(jnp.asarray(array)).clone()


def pml(make_loss, make_miner=None, **fields):
    def make(params):
        table = getattr(params, "proxies", params)
        shape = table.weight.shape if hasattr(table, "weight") else None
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
        function = jax.jit(
            jax.value_and_grad(lambda x, *rest: loss(x.astype("float32"), *rest), (0, 2))
        )
        emb, labels = jnp.asarray(emb), jnp.asarray(labels)

        def call():
            value, grads = jax.block_until_ready(function(emb, labels, learned))
            return value, grads[0]

        call.program = function.lower(emb, labels, learned)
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


def on_batch(formula):
    def loss(x, y, *learned):
        unit, same = F.normalize(x), y[:, None] == y[None]
        apart = ~torch.eye(len(y), dtype=torch.bool, device=DEVICE)
        return formula(unit @ unit.T, same & apart, ~same, *learned)

    return loss


def on_scores(formula):
    return by_hand(lambda s, pos, *learned: formula(s, pos, ~pos, *learned))


def ntxent(s, pos, neg):
    return F.cross_entropy(s / 0.5, pos / pos.sum(1, keepdim=True))


def precisions(some, positives, negatives, temperature):
    plus = torch.sigmoid((positives - some[:, None]) / temperature).sum(1)
    return (plus / (plus + torch.sigmoid((negatives - some[:, None]) / temperature).sum(1))).sum()


def smooth_ap(*matrices):
    lists = [(s[pos], s[neg]) for s, pos, neg in zip(*matrices) if pos.any()]
    return 1 - torch.stack([precisions(p, p, n, 0.01) / len(p) for p, n in lists]).mean()


def gsap(s, pos, neg):
    p, n = s[pos], s[neg]
    n = n.topk(len(n) - 9 * len(n) // 10, sorted=False).values
    chunks = (checkpoint(precisions, c, p, n, 0.001, use_reentrant=False) for c in p.split(64))
    return 1 - sum(chunks) / len(p)


def siglip(s, pos, neg, log_scale, bias):
    logits = log_scale.exp() * s + bias
    return (F.softplus(torch.where(pos, -logits, logits)) * (pos | neg)).sum() / len(s)


def softmax(x, y, weight, bias):
    return F.cross_entropy(F.linear(x, weight, bias), y)


def mined_triplets(kind):
    squared = distances.LpDistance(power=2)
    return pml(
        lambda: losses.TripletMarginLoss(0.2, distance=squared),
        lambda: miners.TripletMarginMiner(0.2, kind, distance=squared),
        equals={"mining": kind},
        size=triplets,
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
    "decoupled_contrastive": [pml(losses.DecoupledContrastiveLoss)],
    "center": [pml(losses.CenterLoss)],
    "contrastive": [
        pml(losses.ContrastiveLoss, equals=None),
        from_calibrax(calibrax.ContrastiveLoss, size=differences),
    ],
    "triplet_margin": [
        pml(raw_triplets, size=triplets),
        from_calibrax(calibrax.TripletMarginLoss, size=cubic),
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
    "siglip": [by_hand(on_batch(siglip))],
    "smooth_ap": [
        by_hand(on_batch(smooth_ap), size=lambda batch, pairs, *_: batch * (pairs + batch) / 4),
        pml(losses.SmoothAPLoss, equals=None, size=cubic),
    ],
    "gsap": [
        by_hand(
            on_batch(gsap), size=lambda batch, pairs, *_: pairs * max(batch**2 / 1000, pairs / 16)
        )
    ],
    "arcface": [pml(losses.ArcFaceLoss), from_calibrax(calibrax.ArcFaceLoss)],
    "subcenter_arcface": [pml(losses.SubCenterArcFaceLoss)],
    "cosface": [pml(losses.CosFaceLoss), from_calibrax(calibrax.CosFaceLoss)],
    "proxy_nca": [
        pml(losses.ProxyNCALoss, equals={"include_positive": True, "distance": "l2_squared"}),
        from_calibrax(calibrax.ProxyNCALoss, equals={"include_positive": True}, size=differences),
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
    "pnp": [pml(losses.PNPLoss, size=cubic)],
    "threshold_consistent_margin": [pml(losses.ThresholdConsistentMarginLoss)],
    "dynamic_soft_margin": [pml(losses.DynamicSoftMarginLoss)],
    "vicreg": [Peer("PML", in_torch(vicreg))],
}
TWINS = {f.__name__: [on_scores(f)] for f in (ntxent, siglip, smooth_ap, gsap)}
MINED = {
    "multi_similarity multi_similarity": [
        pml(losses.MultiSimilarityLoss, miners.MultiSimilarityMiner)
    ],
    "triplet batch_hard": [pml(losses.TripletMarginLoss, miners.BatchHardMiner)],
    "margin distance_weighted": [pml(losses.MarginLoss, miners.DistanceWeightedMiner)],
}


def pml_miner(kind):
    return [Peer("PML", lambda _, x, y: partial(kind(), tensor(x), tensor(y).long()))]


def calibrax_miner(kind):
    return [Peer("calibrax", lambda _, x, y: partial(kind().mine, x, y), size=lambda b, *_: b**3)]


MINERS = {
    "hard_negatives": calibrax_miner(calibrax.HardNegativeMiner),
    "semihard": calibrax_miner(calibrax.SemiHardMiner),
    "batch_hard": pml_miner(miners.BatchHardMiner),
    "easy_positive": pml_miner(miners.BatchEasyHardMiner),
    "multi_similarity": pml_miner(miners.MultiSimilarityMiner),
    "pair_margin": pml_miner(miners.PairMarginMiner),
    "distance_weighted": pml_miner(miners.DistanceWeightedMiner),
    "random_triplets": [],
}
