"""Compiles rendered sources with ninja. Installs and first uses both come through here."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import ninja

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.backends import Backend, Target
from kernelgen.genscript.errors import BuildError
from kernelgen.genscript.render import included_headers, render_template

Progress = Callable[[str], None]
_STATUS = "[%f/%t] "


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Unit:
    """A rendered source, to be compiled for one target."""

    backend: Backend
    source: Path
    target: Target

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The source and every header that it reaches, by path inside the backend's folder."""
        texts = {self.source.name: self.source.read_text(encoding="utf-8")}
        pending = included_headers(texts[self.source.name])
        while pending:
            name = f"include/{pending.pop()}"
            if name not in texts:
                texts[name] = (self.source.parent.parent / name).read_text(encoding="utf-8")
                pending += included_headers(texts[name])
        return texts

    def library_name(self, compiler: str = "") -> str:
        key = digest(self.inputs, self.backend.flags, self.target.flags, compiler)
        return f"{self.source.stem}.{self.target.name}.{key}.so"

    @property
    def prebuilt(self) -> Path:
        """Its name leaves the compiler out, so that it is found on a machine that has none."""
        return self.source.with_name(self.library_name())


@dataclass(frozen=True)
class _Job:
    source: str
    output: str
    command: str
    label: str


def compile_units(
    destinations: Mapping[Unit, Path], scratch: Path, progress: Progress | None = None
) -> None:
    """Compile in a new folder under `scratch`, then rename each library to its destination."""
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".build-", dir=scratch) as name:
        folder = Path(name)
        jobs = [_stage(unit, folder, str(index)) for index, unit in enumerate(destinations)]
        plan = render_template("build/build.ninja.j2", __name__, jobs=jobs)
        (folder / "build.ninja").write_text(plan, encoding="utf-8")
        _run_ninja(folder, progress)
        for job, destination in zip(jobs, destinations.values(), strict=True):
            os.replace(folder / job.output, destination)


def _stage(unit: Unit, folder: Path, job: str) -> _Job:
    """Copy in exactly the text that was hashed. Commands then hold none of the user's paths."""
    for name, text in unit.inputs.items():
        path = folder / job / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    source, output = f"{job}/{unit.source.name}", f"{job}/library.so"
    command = TOOLCHAINS[unit.backend.name].command(unit.target, source, f"{job}/include", output)
    label = f"{unit.backend.name}/{unit.source.parent.name}/{unit.source.name} ({unit.target.name})"
    return _Job(source, output, shlex.join(command), label)


def _run_ninja(folder: Path, progress: Progress | None) -> None:
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    jobs = os.environ.get("MAX_JOBS", "").strip() or str(len(os.sched_getaffinity(0)))
    log = []
    with subprocess.Popen(
        [program, "-j", jobs],
        cwd=folder,
        env={**os.environ, "NINJA_STATUS": _STATUS},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            if not line.startswith("["):
                log.append(line)
            elif progress:
                progress(line.rstrip())
    if process.returncode:
        raise BuildError(f"compiling failed:\n{''.join(log)}")
