"""Reading from trained sub-centres which examples do not belong to their class."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calibrax_fn._contract.types import Embeddings, Labels, Scalar
from calibrax_fn._geometry.vectors import normalize
from calibrax_fn._losses._kernels.class_matrices import on_table
from calibrax_fn._losses.params.containers import Proxies
from calibrax_fn._losses.params.marks import Frozen, unfreeze


@on_table
def dominant_centers(params: Proxies | Frozen, emb: Embeddings, labels: Labels) -> Proxies:
    """For each class, the centre that is nearest to most of its examples; the first of equals.

    The result can start a run of `arcface_loss` on the cleaned data.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[None]), jnp.array([[0.0, 1], [1, 3], [1, 0]])
    >>> cfn.dominant_centers(proxies, emb, jnp.zeros(3, int)).weight.tolist()
    [[[0.0, 1.0]]]
    """
    weight = jnp.asarray(unfreeze(params).weight)
    nearest = _cosines(weight, emb, labels).argmax(1)
    votes = jnp.zeros(weight.shape[:2], int).at[labels, nearest].add((labels >= 0).astype(int))
    return Proxies(jnp.take_along_axis(weight, votes.argmax(1)[:, None, None], 1))


@on_table
def find_mislabelled(
    params: Proxies | Frozen,
    emb: Embeddings,
    labels: Labels,
    *,
    max_angle: Scalar = math.radians(75),
) -> Bool[Array, "batch"]:
    """The examples more than `max_angle` radians from their class's dominant centre.

    Pass the whole training set, after training with `subcenter_arcface_loss`. A row of NaN counts
    as mislabelled too. Deng et al., "Sub-center ArcFace", ECCV 2020.

    >>> proxies, emb = cfn.Proxies(jnp.eye(2)[None]), jnp.array([[0.0, 1], [1, 3], [1, 0]])
    >>> cfn.find_mislabelled(proxies, emb, jnp.zeros(3, int)).tolist()
    [False, False, True]
    """
    cos = _cosines(dominant_centers(params, emb, labels).weight, emb, labels)[:, 0]
    return ~(cos >= jnp.cos(max_angle).astype(cos.dtype)) | (labels < 0)


def _cosines(weight: Array, emb: Embeddings, labels: Labels) -> Float[Array, "batch centres"]:
    """From each row to the centres of its own class."""
    points = normalize(emb)
    centres = jnp.unstack(normalize(weight).astype(points.dtype), axis=1)
    return jnp.stack([(points * centre[labels]).sum(1) for centre in centres], 1)
