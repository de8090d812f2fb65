import doctest
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from calibrax_fn import data

NAMES = {"data": data, "jax": jax, "jnp": jnp, "np": np, "Image": Image, "Path": Path}


@pytest.mark.parametrize("name", [name for name in data.__all__ if name.islower()])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = doctest.DocTestFinder().find(getattr(data, name), globs=NAMES)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def test_every_public_name_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    assert [name for name in data.__all__ if f"`{name}" not in page] == []
