"""Running an example as a user does."""

import subprocess
import sys
from pathlib import Path


def run(script, *arguments):
    command = [sys.executable, Path(__file__).parent.parent / "examples" / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
