"""Where `.ci/install.d/ascend.sh` puts Triton-Ascend and the runtime's headers."""

import os
from pathlib import Path

import pytest

_FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelgen-ci")
TRITON = _FOLDER / "triton-ascend-3.6.0.post4"
HEADERS = _FOLDER / "acl-headers-2.15.0.post1"
LOWERED = _FOLDER / "triton-ascend-lowered"

os.environ["KERNELGEN_TRITON_ASCEND"] = str(TRITON)  # for the interpreter, in child processes too


def require(*folders):
    for folder in folders:
        if not folder.is_dir():
            pytest.skip(f"no {folder.name}: run .ci/install.d/ascend.sh")
