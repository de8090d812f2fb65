import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.usefixtures("users_flags")
def test_omniglot_comes_near_the_reference(data_dir):
    script = Path(__file__).parent.parent / "examples/benchmarks/omniglot.py"
    command = [sys.executable, script, data_dir / "omniglot"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # The same recipe in PyTorch, with pytorch-metric-learning, reaches 0.810.
    assert json.loads(output.splitlines()[-1])["recall@1"] >= 0.810 - 0.015
