"""What an editor sees, and what the usual mistakes say at run time."""

import ast
import inspect
import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from jaxtyping import TypeCheckError

import calibrax_fn as cfn
from tests.grid import PROXIES, batch

EMB, LABELS = batch()
SCRIPT = """
from functools import partial

import jax
import jax.numpy as jnp

import calibrax_fn as cfn

emb, labels, key = jnp.eye(4), jnp.arange(4), jax.random.key(0)
proxies, same = cfn.init_proxies(4, 4, key=key), emb > 0


def mine(params: None, emb: cfn.Embeddings, labels: cfn.Labels, key: cfn.Key) -> cfn.LossValue:
    return cfn.supcon_loss(params, emb, labels, temperature=0.05, reduction="sum")


loss: cfn.Loss = mine
version: str = cfn.__version__
cfn.triplet_loss(None, emb, labels, mining="hard", distance="l2", ref_emb=emb, ref_labels=labels)
cfn.arcface_loss(proxies, emb, labels, key, margin=jnp.ones(4), label_smoothing=0.1)
cfn.ntxent_from_similarity(None, emb, same, temperature=1)
cfn.mined_loss(partial(cfn.circle_loss, scale=32), cfn.mine_batch_hard)
cfn.supcon_loss(None, emb, labels, temprature=0.1)  # wrong
cfn.supcon_loss(None, emb, labels, temperature="0.1")  # wrong
cfn.triplet_loss(None, emb, labels, mining="easy")  # wrong
cfn.supcon_loss(emb, labels)  # wrong
cfn.arcface_loss(None, emb, labels)  # wrong
cfn.arcface_loss(proxies, emb, labels, ref_emb=emb)  # wrong
cfn.gsap_loss(None, emb, labels, reduction="sum")  # wrong
cfn.ntxent_from_similarity(None, emb, same, margin=0.1)  # wrong
cfn.mine_batch_hard(emb, labels, distance="l1")  # wrong
"""


@pytest.mark.slow
def test_pyright_flags_the_wrong_calls_and_no_others(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    settings = {"extraPaths": [str(Path(cfn.__file__).parents[1])]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = json.loads(output[output.index("{\n") :])["generalDiagnostics"]
    wrong = {number for number, line in enumerate(SCRIPT.splitlines()) if "# wrong" in line}
    assert {problem["range"]["start"]["line"] for problem in found} == wrong


def test_every_loss_is_the_function_that_its_source_shows():
    for name in cfn.__all__:
        function = getattr(cfn, name)
        if name.endswith(("_loss", "_from_similarity")):
            (definition,) = ast.parse(inspect.getsource(function)).body
            written = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
            assert (definition.name, written) == (name, set(inspect.signature(function).parameters))
            if "params" in written:
                assert all(part in function.__doc__ for part in ("Args:", ">>>", *written)), name


MODEL = eqx.nn.Linear(5, 2, key=jax.random.key(0))
MINED = cfn.mined_loss(cfn.triplet_loss, cfn.mine_batch_hard)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: cfn.supcon_loss(EMB, LABELS), "takes `params` before the data: pass `None`"),
        (lambda: cfn.supcon_loss(emb=EMB, labels=LABELS), "pass `None`"),
        (lambda: cfn.arcface_loss(EMB, LABELS, jax.random.key(0)), "cfn.init_proxies"),
        (lambda: cfn.supcon_from_similarity(EMB, EMB > 0), "takes `params` before"),
        (lambda: MINED(EMB, LABELS), "takes `params` before"),
        (lambda: cfn.siglip_loss(PROXIES, EMB, LABELS), "cfn.init_logit_scale"),
        (lambda: cfn.supcon_loss(None, EMB, np.eye(14, dtype=int)), "multi-hot.*from_similarity"),
        (lambda: cfn.supcon_loss(None, EMB, LABELS.astype(str)), "encode_labels"),
        (lambda: cfn.supcon_loss(None, EMB[0], LABELS[:1]), r"emb\[None\]"),
        (lambda: cfn.top_k(EMB[0], EMB), r"query\[None\]"),
        (lambda: cfn.predict(cfn.build_gallery(EMB, LABELS), EMB[0]), r"query\[None\]"),
        (lambda: cfn.embed(MODEL, EMB), "init_train_state"),
        (lambda: cfn.save_checkpoint("never", (MODEL, [])), "state, history"),
        (lambda: cfn.circle_loss(None, EMB, LABELS, ref_emb=EMB[:, :2]), "sizes that agree"),
    ],
)
def test_a_usual_mistake_gets_a_remedy_and_no_dump(call, remedy):
    with pytest.raises(TypeCheckError, match=remedy) as caught:
        call()
    assert "\n" not in str(caught.value)
    assert caught.value.__context__ is None


def test_an_unknown_keyword():
    with pytest.raises(TypeError, match="unexpected keyword argument 'temprature'"):
        cfn.supcon_loss(None, EMB, LABELS, temprature=0.1)
