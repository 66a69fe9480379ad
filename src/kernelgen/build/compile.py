"""Compiles rendered sources with ninja. Installs and first uses both come through here."""

import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.build.unit import Unit
from kernelgen.genscript.errors import BuildError
from kernelgen.genscript.render import render_template

Progress = Callable[[str], None]
_STATUS = "[%f/%t] "


@dataclass(frozen=True)
class _Job:
    source: str
    output: str
    command: str
    label: str


def compile_units(
    units: Sequence[Unit], progress: Progress | None = None
) -> Iterator[tuple[Unit, bytes]]:
    """Each unit with its library. They are compiled in a folder that no other process knows."""
    with tempfile.TemporaryDirectory(prefix="kernelgen-") as name:
        folder = Path(name)
        jobs = [_stage(unit, folder, str(index)) for index, unit in enumerate(units)]
        plan = render_template("build/build.ninja.j2", __name__, jobs=jobs)
        (folder / "build.ninja").write_text(plan, encoding="utf-8")
        _run_ninja(folder, progress)
        for unit, job in zip(units, jobs, strict=True):
            yield unit, (folder / job.output).read_bytes()


def write_whole(path: Path, contents: bytes) -> None:
    """The name appears only once the bytes are on disk, so a power cut leaves all or nothing."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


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
    if not jobs.isdecimal():
        raise BuildError(f"MAX_JOBS={jobs!r} is not a number of compilers to run at once")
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
