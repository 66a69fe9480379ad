"""Runs this checkout's code in another Python process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_python(*arguments, **environment):
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "src"), **environment}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def run_python(*arguments, **environment):
    """What it printed. It must succeed."""
    with start_python(*arguments, **environment) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    return output
