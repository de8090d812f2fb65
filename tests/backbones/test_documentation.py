"""The code that needs a model from the Hub, which the default suite must do without."""

import doctest
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import calibrax_fn as cfn
from calibrax_fn import backbones
from tests.test_docs import as_a_user  # noqa: F401

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/backbones.md"


def test_docstrings():
    names = {"backbones": backbones, "cfn": cfn, "jax": jax, "np": np, "optax": optax}
    runner = doctest.DocTestRunner()
    for name in backbones.__all__:
        for test in doctest.DocTestFinder().find(getattr(backbones, name), globs=names):
            runner.run(test)
    assert runner.tries > len(backbones.__all__)
    assert runner.failures == 0


def test_page(data_dir):
    classes = sorted((data_dir / "grocery/train").iterdir())[::17]
    for folder in classes:
        Path("photos", folder.name).mkdir(parents=True)
        for photo in sorted(folder.iterdir())[:5]:
            shutil.copy(photo, Path("photos", folder.name))
    shutil.copy(photo, "new.jpg")
    names = {"__name__": "__main__"}
    for code in re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(compile(code, str(PAGE), "exec"), names)
    nets = names["resnet"], cfn.get_model(names["saved"])["backbone"]
    assert not np.array_equal(*(net.weights["layers"][-1]["path"][0]["kernel"] for net in nets))
