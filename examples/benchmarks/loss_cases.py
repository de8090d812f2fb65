"""The losses, their twins and the miners, at one usual size and along each axis away from it."""

import inspect
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from measuring import Case
from peers import MINED, MINERS, PEERS, TWINS
from timing import map_large_buffers

import calibrax_fn as cfn

KEY = jax.random.key(0)
# A peer that would work through more elements than this needs minutes, or tens of gigabytes.
LARGEST_FOR_PEERS = 2.1e8
PAIR_LOSSES = "contrastive", "triplet", "supcon", "smooth_ap", "gsap"
CLASS_LOSSES = "arcface", "proxy_anchor"


class Shape(NamedTuple):
    batch: int = 1024
    dim: int = 128
    per_class: int | str = 4
    classes: int = 10_000
    dtype: str = "float32"


def data(shape):
    random = np.random.default_rng(0)
    if shape.per_class == "ragged":  # From about 55 rows down to one.
        groups = (random.random(shape.batch) ** 2 * shape.batch / 3).astype(int)
    else:
        groups = random.permutation(shape.batch) // shape.per_class
    labels = random.permutation(shape.classes)[groups % shape.classes]
    return jnp.asarray(random.normal(size=shape[:2]), shape.dtype), jnp.asarray(labels)


def params_for(name, shape):
    kind = str(inspect.signature(getattr(cfn, f"{name}_loss")).parameters["params"])
    sizes, centres = (shape.classes, shape.dim), {"subcenter_arcface": 3, "soft_triple": 10}
    makers = {
        "Centers": lambda: cfn.init_centers(*sizes),
        "Proxies": lambda: cfn.init_proxies(*sizes, key=KEY, sub_centers=centres.get(name, 1)),
        "LinearHead": lambda: cfn.init_linear_head(*sizes, key=KEY),
        "LogitScale": cfn.init_logit_scale,
        "Boundary": cfn.init_boundary,
        "RunningHistogram": cfn.init_running_histogram,
    }
    return next((make() for held, make in makers.items() if held in kind), None)


def products_alone(params, emb):
    """The floor: the product for the scores, and those that any exact dense gradient needs."""
    emb = emb.astype(jnp.float32)
    inner, product = (partial(f, precision="highest") for f in (jnp.inner, jnp.matmul))
    if not hasattr(params, "weight"):
        return partial(jax.jit(lambda x: product(inner(x, x), x)), emb)

    @jax.jit
    def three(x, turned, table):
        scores = inner(x, table)
        return product(scores, table), product(turned, scores)

    return partial(three, emb, emb.T, params.weight.reshape(-1, emb.shape[1]))


def built(peers, params, emb, labels):
    """The calls of the peers that can take this batch."""
    sizes = np.bincount(labels if labels.ndim == 1 else labels.argmax(1))
    classes = len(params.weight) if hasattr(params, "weight") else 0
    job = len(labels), int(sizes @ (sizes - 1)), emb.shape[-1], classes
    able = [peer for peer in peers if peer.size(*job) <= LARGEST_FOR_PEERS]
    return {peer.library: peer.build(params, emb, labels) for peer in able}


def differentiated(loss, *arguments):
    return partial(jax.value_and_grad(loss, (0, 1)), *arguments)


def loss_case(row, shape, note=""):
    (name, *variant), (emb, labels) = row.split(), data(shape)
    loss = partial(getattr(cfn, f"{name}_loss"), **(PEERS[row][0].equals if variant else {}))
    params = params_for(name, shape)
    if name == "vicreg":
        views = emb, emb[::-1]
        peers = built(PEERS[row], None, jnp.stack(views), labels)
        return Case(row + note, differentiated(loss, None, views), peers)
    ours, floor = differentiated(loss, params, emb, labels), products_alone(params, emb)
    return Case(row + note, ours, built(PEERS[row], params, emb, labels), floor)


def every_loss(batch):
    return [loss_case(row, Shape(batch)) for row in PEERS]


def along(axis, values, rows=PAIR_LOSSES + CLASS_LOSSES):
    return [
        loss_case(row, Shape(**{axis: value}), f", {value}") for row in rows for value in values
    ]


def large_batches():
    map_large_buffers()  # PyTorch's gSAP would fragment more than 24 GB of kept memory.
    return along("batch", (4096, 16_384))


def twins():
    emb, labels = data(Shape())
    given = cfn.cosine_similarity(emb, emb[::-1]), labels[:, None] == labels[None, :]
    for name, peers in TWINS.items():
        arguments, twin = (params_for(name, Shape()), *given), f"{name}_from_similarity"
        yield Case(twin, differentiated(getattr(cfn, twin), *arguments), built(peers, *arguments))


def miners(batch):
    emb, labels = data(Shape(batch))
    for name, peers in MINERS.items():
        ours = partial(getattr(cfn, f"mine_{name}"), emb, labels, KEY)
        yield Case(f"mine_{name}", ours, built(peers, None, emb, labels))
    for row, peers in MINED.items():
        name, miner = row.split()
        loss = cfn.mined_loss(getattr(cfn, f"{name}_loss"), getattr(cfn, f"mine_{miner}"))
        arguments = params_for(name, Shape()), emb, labels
        ours = differentiated(loss, *arguments, KEY)
        yield Case(f"{name} after mine_{miner}", ours, built(peers, *arguments))


GROUPS = {
    "Losses at batch 1024": partial(every_loss, 1024),
    "Losses at batch 256": partial(every_loss, 256),
    "By batch size": partial(along, "batch", (32, 131, 1500)),
    "Large batches": large_batches,
    "By dimensions": partial(along, "dim", (64, 768)),
    "By rows per class": partial(along, "per_class", (2, 16, "ragged", 103, 512), PAIR_LOSSES),
    "By number of proxies": partial(along, "classes", (100, 1001, 10**5, 10**6), CLASS_LOSSES),
    "From bfloat16 embeddings": partial(along, "dtype", ("bfloat16",)),
    "Twins on 1024 × 1024 scores": twins,
    "Miners at batch 1024": partial(miners, 1024),
    "Miners at batch 256": partial(miners, 256),
}
