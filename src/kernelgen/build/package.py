"""The build step: render a package, compile its common variants, then load and verify each."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelgen.build.ascend import compile_ahead
from kernelgen.build.compile import Progress, compile_units, write_whole
from kernelgen.build.plan import make_plan
from kernelgen.build.request import Request
from kernelgen.build.stamps import generator_digest, write_stamp
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.build.unit import Unit
from kernelgen.build.verify import open_library
from kernelgen.genscript.backends import BACKENDS, Backend
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.manifest import Manifest
from kernelgen.genscript.output import stale_files, write_files
from kernelgen.genscript.variant import Variant

_OUTDATED = "is out of date. Render it again with its --spec, or delete it"


def find_stale(request: Request, folder: Path) -> list[str]:
    plan = make_plan(request, folder)
    outdated = [f"{name} {_OUTDATED}" for name in plan.outdated]
    return stale_files(plan.files, folder) + plan.leftovers + outdated


def render(request: Request, folder: Path, progress: Progress) -> None:
    seen, plan = Manifest.read(folder), make_plan(request, folder)
    with _taking_turns(folder):
        if Manifest.read(folder) != seen:
            plan = make_plan(request, folder)
        written = write_files(plan.files, folder)
        for name in plan.leftovers:
            (folder / name).unlink(missing_ok=True)
    progress(f"rendered {len(plan.files)} files in {folder} ({len(written)} changed)")
    for name in plan.outdated:
        progress(f"{name} {_OUTDATED}")
    for operator in request.named_operators():
        for backend in request.named_backends():
            if backend not in operator.backends:
                progress(f"{operator.name} has no kernels for the {backend.name} backend")
    if target := request.launch_target():
        launchers = sum(name.endswith("_launcher.cpp") for name in plan.files)
        progress(f"{launchers} of them are launchers for {target.chip} in {target.mode.name} mode")


def build(request: Request, folder: Path, progress: Progress, warn: Progress | None = None) -> None:
    """`warn`, or else `progress`, hears of what a user would expect to be built, and is not."""
    warn = warn or progress
    generator_digest()  # now, so that no stamp vouches for an edit made while compilers run
    render(request, folder, progress)
    wanted = list(_wanted(request, progress, warn))
    compiled = [(backend, variant) for backend, variant in wanted if variant.is_compiled(backend)]
    targets = {backend: request.targets(backend, warn) for backend in dict(compiled)}
    units = {
        Unit(backend, _source(folder, backend, variant), target): variant
        for backend, variant in compiled
        for asked in targets[backend]
        for target in variant.implementation(backend).targets_within(asked)
    }
    missing = [unit for unit in units if not unit.prebuilt.exists()]
    for unit, code in compile_units(missing, progress):
        write_whole(unit.prebuilt, code)
    for unit, variant in units.items():
        sizes = {entry.name: entry.struct_size for entry in variant.entries}
        open_library(unit.prebuilt, variant.symbol_prefix(unit.backend), variant.spec_hash, sizes)
        for library in unit.source.parent.glob(f"{variant.name}.{unit.target.name}.*.so"):
            if library != unit.prebuilt:
                library.unlink()
    for backend, variant in wanted:
        write_stamp(variant, backend, folder)
    progress(f"loaded and verified {len(units)} libraries")
    if not units and len(compiled) == len(wanted):
        warn(_nothing_compiled(request, bool(wanted)))
    if launch_target := request.launch_target():
        for backend, variant in wanted:
            if backend.has_launchers:
                compile_ahead(variant, _source(folder, backend, variant), launch_target, progress)


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """So that renderings which run side by side, as under `make -j`, are all in the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def _nothing_compiled(request: Request, has_toolchain: bool) -> str:
    message = "no kernels were compiled, and only sources and bindings were written"
    if has_toolchain or request.required_backends():
        return message
    return f"{message}. No toolchain could be used: `kernelgen doctor` says what each one needs"


def _source(folder: Path, backend: Backend, variant: Variant) -> Path:
    return folder / variant.folder(backend) / variant.source_name(backend)


def _wanted(
    request: Request, progress: Progress, warn: Progress
) -> Iterator[tuple[Backend, Variant]]:
    """The variants to build, on each backend whose toolchain allows it."""
    required = request.required_backends()
    operators = request.variants()
    for backend in required or BACKENDS.values():
        toolchain = TOOLCHAINS[backend.name]
        if not toolchain.is_present():
            if required:
                raise toolchain.missing()
            progress(f"skipping {backend.name}, which has no toolchain here: {toolchain.remedy}")
            continue
        for operator, variants in operators.items():
            needs, subject = operator.requirements_on(backend), f"{backend.name}.{operator.name}"
            try:
                toolchain.check_version(needs, subject)
                toolchain.check_compiler(needs, subject)
            except UnsupportedToolchain as error:
                warn(f"skipping: {error}")
                continue
            for variant in variants if backend in operator.backends else ():
                if request.names_variants or operator.is_prebuilt(variant):
                    yield backend, variant
