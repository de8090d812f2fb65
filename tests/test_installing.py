"""The quickstart, run as a newcomer would: outside the checkout, on an installed package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("users_flags")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))
    pip = sys.executable, "-m", "pip"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (target,) = tmp_path.glob("calibrax_fn-*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            run("git", *step, cwd=project)
        target = f"git+{project.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, target)
    shutil.rmtree(project)
    assert (site / "calibrax_fn" / "py.typed").exists()

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import calibrax_fn as c; print(c)", **outside)
    output = run(sys.executable, shutil.copy(ROOT / "examples/quickstart.py", tmp_path), **outside)
    before, after = map(float, re.findall(r"map@r (\S+)", output))
    assert before < 0.6 < 0.9 < after
    assert "equals the unbroken one: True" in output
    assert (tmp_path / "embedding.png").stat().st_size > 10_000
