"""XLA's working memory at the largest sizes. Nothing is run."""

import jax
import pytest

import calibrax_fn as cfn
from tests.grid import GRID, over


def megabytes(loss, params, batch):
    shapes = jax.ShapeDtypeStruct((batch, 128), "f4"), jax.ShapeDtypeStruct((batch,), "i4")
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(params, *shapes).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


@over(
    (case for case in GRID if case.formula or case.name == "angular"),
    "contrastive triplet smooth_ap gsap",
)
def test_a_batch_of_16_384(case):
    assert megabytes(case.loss, case.params, 16_384) <= 256


@pytest.mark.parametrize("loss", [cfn.arcface_loss, cfn.proxy_anchor_loss])
def test_a_million_classes(loss):
    assert megabytes(loss, cfn.Proxies(jax.ShapeDtypeStruct((10**6, 1, 128), "f4")), 1024) <= 1000
