import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import calibrax_fn as cfn


@pytest.mark.slow
def test_the_example_learns_and_gives_a_flax_model_back(capsys):
    pytest.importorskip("flax")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        names = runpy.run_path(str(Path(__file__).parent.parent / "examples/flax_model.py"))
        encoder, inputs = names["encoder"], names["x_test"]
        own = encoder(inputs, jax.random.key(1), inference=True)
        np.testing.assert_allclose(own, cfn.embed(names["trained"], inputs), atol=1e-4)
    before, after = map(float, re.findall(r"map@r (\S+)", capsys.readouterr().out))
    assert before < 0.6 < 0.9 < after
    assert np.abs(encoder.norm.mean[...]).max() > 0.1
