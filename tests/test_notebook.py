import json
import re
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parent.parent / "examples/notebook.ipynb"


def test_it_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_bytes())["cells"])


@pytest.mark.slow
@pytest.mark.usefixtures("users_flags")
def test_it_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND")
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, 4), cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    scores = re.search(r"MAP@R is (\S+) untrained, and from (\S+) to (\S+)", printed)
    untrained, worst, best = map(float, scores.groups())
    assert untrained < 0.6 < worst < best
    assert best > 0.8
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for part in ("soft_triplet_loss", "parameter 'labels'", "i32[64]", "batch=80"):
        assert part in printed
