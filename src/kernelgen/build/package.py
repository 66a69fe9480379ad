"""The build step: render a package, compile its common variants, then load and verify each."""

from collections.abc import Iterator
from pathlib import Path

from kernelgen.build.ascend import compile_ahead
from kernelgen.build.compile import Progress, compile_units, write_whole
from kernelgen.build.request import Request
from kernelgen.build.stamps import generator_digest, write_stamp
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.build.unit import Unit
from kernelgen.build.verify import open_library
from kernelgen.genscript.backends import BACKENDS, Backend
from kernelgen.genscript.errors import UnsupportedToolchain
from kernelgen.genscript.operators import find_operator
from kernelgen.genscript.output import (
    Files,
    leftover_files,
    rendered_from,
    stale_files,
    write_files,
)
from kernelgen.genscript.render import render_package
from kernelgen.genscript.variant import Variant


def _rendered(request: Request, folder: Path) -> tuple[Files, list[str]]:
    """The files, and those in `folder` that they supersede. Naming variants supersedes none."""
    backends, variants = request.chosen_backends(), request.variants()
    homes = [f"{backend.name}/{operator.name}" for backend in backends for operator in variants]
    if not request.names_variants:
        files = render_package(backends, variants, request.launch_target())
        return files, leftover_files(files, folder, homes)
    kept = {
        home: [path.stem for path in rendered_from("python/binding.py.j2", folder / home)]
        for home in homes
    }
    return render_package(backends, variants, request.launch_target(), kept), []


def find_stale(request: Request, folder: Path) -> list[str]:
    files, leftovers = _rendered(request, folder)
    return stale_files(files, folder) + leftovers


def render(request: Request, folder: Path, progress: Progress) -> None:
    files, leftovers = _rendered(request, folder)
    written = write_files(files, folder)
    for name in leftovers:
        (folder / name).unlink()
    progress(f"rendered {len(files)} files in {folder} ({len(written)} changed)")
    for operator in map(find_operator, request.operators):
        for backend in request.named_backends():
            if backend not in operator.backends:
                progress(f"{operator.name} has no kernels for the {backend.name} backend")
    if target := request.launch_target():
        launchers = sum(name.endswith("_launcher.cpp") for name in files)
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
