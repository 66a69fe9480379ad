"""Starts another Python, for tests that crash, fork, or need libraries loaded first."""

import os
import subprocess
import sys
from pathlib import Path

from kernelgen.build.toolchains import output_of
from tests.hip.emulation import HostToolchain

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": f"{ROOT / 'src'}:{ROOT}", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def sanitizer_environment():
    """ASan must be loaded before Python, and finds C++ exceptions only if their library is too."""
    compiler = HostToolchain().required_compiler()
    paths = [output_of(*compiler, f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")]
    return {"LD_PRELOAD": ":".join(map(str.strip, paths)), "ASAN_OPTIONS": "detect_leaks=0"}
