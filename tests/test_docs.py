"""The code in docstrings, the README and the docs runs, and prints what it says."""

import doctest
import inspect
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from calibrax_fn import custom

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.fixture(autouse=True)
def as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
    plt.close("all")


def test_docstrings():
    key, optimizer = jax.random.key(0), optax.sgd(0.1)
    cfn.fit(
        cfn.make_train_epoch(cfn.supcon_loss, optimizer, 3),
        cfn.init_train_state(eqx.nn.Linear(3, 2, key=key), None, optimizer, key=key),
        jnp.eye(3),
        jnp.array([0, 0, 1]),
        epochs=3,
        checkpoint_dir="finished-run",
        monitor="epoch",
        mode="min",
    )
    names = {"cfn": cfn, "eqx": eqx, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    runner = doctest.DocTestRunner()
    public = [getattr(module, name) for module in (cfn, custom) for name in module.__all__]
    for function in filter(inspect.isfunction, public):
        for test in doctest.DocTestFinder().find(function, globs=names | {"custom": custom}):
            runner.run(test)
    assert runner.tries > len(cfn.__all__)
    assert runner.failures == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page):
    names = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(code, str(page), "exec"), names)


def test_every_public_name_is_in_the_docs():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [
        name for name in cfn.__all__ + custom.__all__ if not re.search(rf"\b{name}\b", text)
    ] == []
