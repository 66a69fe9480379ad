"""What a rendering changes in a folder, given what earlier ones left there.

A request renders its variants and leaves the others alone. But a backend's variants share headers,
so when one of those changes, the other variants are rendered too.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernelgen.build.rendering import render_backends, render_variants
from kernelgen.build.request import Request
from kernelgen.build.unit import digest
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.manifest import MANIFEST, Listing, Manifest
from kernelgen.genscript.operators import find_operator, operator_names
from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.output import Files, included_headers, is_generated, rendered_from
from kernelgen.genscript.render import header_path, render_indexes, render_launcher, render_root
from kernelgen.genscript.selectors import parse_selector, selector_of
from kernelgen.genscript.variant import Operator, Variant


@dataclass(frozen=True)
class Plan:
    files: Files
    leftovers: list[str]  # to delete
    outdated: list[str]  # sources that need rendering again, from a spec that was not given


def make_plan(request: Request, folder: Path) -> Plan:
    manifest, variants, chip = Manifest.read(folder), request.variants(), request.launch_target()
    files, earlier, outdated = render_root(), manifest.files, []
    whole = [] if request.names_variants else [operator.name for operator in variants]
    wanted = {
        backend: [x for each in variants if backend in each.backends for x in variants[each]]
        for backend in request.chosen_backends()
    }
    for backend, texts in render_backends(wanted).items():
        manifest.add_backend(backend, request.named_targets(backend))
        part = _BackendPlan(backend, folder, manifest.variants[backend.name], chip)
        served = [each for each in variants if backend in each.backends]
        part.files |= texts
        for variant in wanted[backend]:
            part.add(variant)
        part.adopt_unlisted()
        earlier |= manifest.files | part.files_of(whole)
        operators = {*(each.name for each in served), *map(_operator_of, part.listed)}
        outdated += part.keep_the_rest(whole)
        files |= part.files | part.indexes(operators, served)
    files[MANIFEST] = manifest.text()  # last, so that it never lists what is yet to be written
    unlisted = sorted(earlier - manifest.files - files.keys())
    return Plan(files, [name for name in unlisted if is_generated(folder / name)], outdated)


def _operator_of(name: str) -> str:
    return name.partition(".")[0]


class _BackendPlan:
    """Renders one backend's files, and keeps `listed`, its part of the manifest, in step."""

    def __init__(
        self, backend: Backend, folder: Path, listed: dict[str, Listing], chip: LaunchTarget | None
    ) -> None:
        self.backend, self.folder, self.listed, self.chip = backend, folder, listed, chip
        self.files: Files = {}
        self.rendered: set[str] = set()
        self._reached: dict[str, set[str]] = {}
        self._digests: dict[tuple[str, ...], str] = {}

    def add(self, variant: Variant) -> None:
        """Its source, binding and header are among the files already."""
        backend, name = self.backend, f"{variant.operator}.{variant.name}"
        source = f"{variant.folder(backend)}/{variant.source_name(backend)}"
        binding = f"{variant.folder(backend)}/{variant.name}.py"
        header, chip = header_path(variant, backend), self._chip_for(name)
        launcher = render_launcher(variant, backend, chip) if chip else {}
        self.files |= launcher
        includes = tuple(sorted(self._includes_of(source)))
        if includes not in self._digests:
            self._digests[includes] = self._digest_of(includes)
        targets = variant.implementation(backend).targets
        self.rendered.add(name)
        self.listed[name] = Listing(
            source=source,
            files=[source, binding, *filter(None, [header]), *launcher],
            selector=selector_of(variant) if variant.is_built_in else None,
            header=header,
            targets=targets,
            includes=includes,
            includes_digest=self._digests[includes],
            launcher=chip.described if chip and launcher else None,
        )

    def adopt_unlisted(self) -> None:
        """List, as outdated, the variants of a rendering that left no manifest."""
        for home in sorted((self.folder / self.backend.name).glob("*/")):
            for binding in rendered_from("python/binding.py.j2", home):
                if (name := f"{home.name}.{binding.stem}") in self.listed:
                    continue
                stem = f"{self.backend.name}/{home.name}/{binding.stem}"
                source = f"{stem}{self.backend.source_suffix}"
                if not (self.folder / source).exists():
                    source = f"{stem}_kernels.py"
                is_built_in = b"\n# and kernelgen.genscript." in binding.read_bytes()
                selector = name if is_built_in else None
                self.listed[name] = Listing(source, [source, f"{stem}.py"], selector)

    def keep_the_rest(self, whole: Collection[str]) -> list[str]:
        """Renew the others of the `whole` operators, or all if need be. Gives what stays stale."""
        for name, listing in self._others().items():
            if not (self.folder / listing.source).exists():
                del self.listed[name]
        self._renew(name for name in self._others() if _operator_of(name) in whole)
        if any(each.selector and self._is_outdated(each) for each in self._others().values()):
            self._renew(self._others())
        return [each.source for each in self._others().values() if self._is_outdated(each)]

    def indexes(self, operators: Iterable[str], given: Iterable[Operator]) -> Files:
        """That of a user's operator is left as it is, unless the operator is `given`."""
        names: dict[str, list[str]] = {operator: [] for operator in operators}
        for operator, _, variant in (name.partition(".") for name in self.listed):
            names[operator].append(variant)
        known = dict.fromkeys([*map(find_operator, operator_names()), *given])
        return render_indexes(self.backend, {o: names[o.name] for o in known if o.name in names})

    def files_of(self, operators: Iterable[str]) -> set[str]:
        homes = (self.folder / self.backend.name / operator for operator in operators)
        return {path.relative_to(self.folder).as_posix() for at in homes for path in at.glob("*")}

    def _others(self) -> dict[str, Listing]:
        return {name: each for name, each in self.listed.items() if name not in self.rendered}

    def _renew(self, names: Iterable[str]) -> None:
        for name in names:
            if selector := self.listed[name].selector:
                with suppress(SpecError):  # the generator no longer has it
                    variant = parse_selector(selector, BUILT_IN)
                    render_variants([variant], self.backend, self.files)
                    self.add(variant)
                if name not in self.rendered:
                    del self.listed[name]

    def _chip_for(self, name: str) -> LaunchTarget | None:
        """A variant keeps the launcher that it has, unless the request names a chip."""
        if self.chip:
            return self.chip if self.backend.has_launchers else None
        launcher = self.listed[name].launcher if name in self.listed else None
        return LaunchTarget.parse(**launcher) if launcher else None

    def _includes_of(self, name: str) -> set[str]:
        if name not in self._reached:
            folder, found = f"{self.backend.name}/include", self._reached.setdefault(name, set())
            for header in (f"{folder}/{each}" for each in included_headers(self.files[name])):
                found |= {header, *self._includes_of(header)}
        return self._reached[name]

    def _is_outdated(self, listing: Listing) -> bool:
        return listing.includes_digest != self._digest_of(listing.includes)

    def _digest_of(self, headers: Iterable[str]) -> str:
        """Of the text that they will have."""
        return digest(*map(self._text_of, headers))

    def _text_of(self, name: str) -> str:
        if name in self.files:
            return self.files[name]
        path = self.folder / name
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
