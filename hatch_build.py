"""The build hook: an install renders, compiles, loads and verifies the kernels."""

import shutil
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    scratch: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, str(Path(self.root, "src")))
        from kernelgen.build import GENERATED
        from kernelgen.build.package import build
        from kernelgen.build.request import Request

        folder = GENERATED
        if version != "editable":
            folder = self.scratch = Path(tempfile.mkdtemp(prefix="kernelgen-"))
            build_data["force_include"][str(folder)] = "kernelgen/generated"
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build(Request(), folder, self.app.display_info, self.warn)

    def warn(self, message: str) -> None:
        """pip and uv hide what a successful build prints, so this goes to their terminal too."""
        self.app.display_warning(message)
        if not sys.stderr.isatty():
            with suppress(OSError), open("/dev/tty", "w") as terminal:
                print(f"\nkernelgen: {message}", file=terminal)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch:
            shutil.rmtree(self.scratch)
