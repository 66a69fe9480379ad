"""The build hook: an install renders, compiles, loads and verifies the kernels."""

import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
sys.path.insert(0, str(SOURCES))

from kernelgen.build import hatch  # noqa: E402
from kernelgen.build.request import Request  # noqa: E402


class BuiltInKernels(hatch.KernelBuildHook):
    def requests(self) -> dict[Path, Request]:
        return {SOURCES / "kernelgen": Request()}
