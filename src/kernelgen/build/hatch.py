"""The hatch build hook, which puts a project's compiled kernels into its wheel."""

import shutil
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from kernelgen.build.package import build
from kernelgen.build.project import requests_of
from kernelgen.build.request import Request
from kernelgen.build.spec_modules import put_on_path
from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.output import is_generated


class KernelBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    PLUGIN_NAME = "kernelgen"

    scratch: Path | None = None

    def requests(self) -> dict[Path, Request]:
        """What to build, by the folder of the package that it goes into."""
        root = Path(self.root)
        put_on_path(*(root / each for each in self.build_config.sources), root)
        return requests_of(self.config, root)

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            return
        try:
            for package, request in self.requests().items():
                folder = package / "generated"
                _refuse_foreign(folder)
                if version == "editable":
                    build(request, folder, self.app.display_info, self.warn)
                else:
                    self._build_into_wheel(request, folder, build_data)
        except KernelgenError as error:
            self._remove_scratch()
            self.app.abort(f"kernelgen: {error}")

    def _build_into_wheel(self, request: Request, folder: Path, build_data: dict[str, Any]) -> None:
        """A fresh folder that takes its place, so that nothing of an earlier build is shipped."""
        self.scratch = self.scratch or Path(tempfile.mkdtemp(prefix="kernelgen-"))
        place: str = self.build_config.get_distribution_path(str(folder.relative_to(self.root)))
        build(request, fresh := self.scratch / place, self.app.display_info, self.warn)
        # File by file: hatchling does not pass over a reserved folder inside a named package.
        self.build_config.build_reserved_paths.update(f"{place}/{n}" for n in _files_in(folder))
        build_data["force_include"] |= {str(fresh / n): f"{place}/{n}" for n in _files_in(fresh)}
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["pure_python"] = False
        if not build_data.get("infer_tag"):  # another hook's extension needs a narrower tag
            build_data.setdefault("tag", f"py3-none-{platform}")

    def warn(self, message: str) -> None:
        """pip and uv hide what a successful build prints, so this goes to their terminal too."""
        self.app.display_warning(message)
        if not sys.stderr.isatty():
            with suppress(OSError), open("/dev/tty", "w") as terminal:
                print(f"\nkernelgen: {message}", file=terminal)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._remove_scratch()

    def _remove_scratch(self) -> None:
        if self.scratch:
            shutil.rmtree(self.scratch)
            self.scratch = None


def _files_in(folder: Path) -> list[str]:
    files = (each for each in folder.rglob("*") if each.parent.name != "__pycache__")
    return sorted(each.relative_to(folder).as_posix() for each in files if each.is_file())


def _refuse_foreign(folder: Path) -> None:
    """A README or a hidden file may keep the empty folder in a repository."""
    shown = [name for name in _files_in(folder) if not name.startswith((".", "README"))]
    if shown and not is_generated(folder / "__init__.py"):
        raise KernelgenError(
            f"the kernels go into {folder}, which holds the project's own {shown[0]}. Rename that "
            "folder"
        )


@hookimpl
def hatch_register_build_hook() -> type[KernelBuildHook]:
    return KernelBuildHook
