"""What a user asked to render or build, from the names that they typed."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelgen.build.spec_modules import OwnSpecs, read_specs
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.backends import BACKENDS, Backend, Target
from kernelgen.genscript.dtypes import FLOATS, FP8, DType
from kernelgen.genscript.errors import KernelgenError, SpecError, UnsupportedToolchain
from kernelgen.genscript.operators import find_operator, operator_names, operator_of
from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.selectors import parse_selector
from kernelgen.genscript.variant import Operator, Selection, Variant


@dataclass(frozen=True)
class Request:
    """What to render or build. An empty field means everything."""

    backends: Sequence[str] = ()
    operators: Sequence[str] = ()
    spec_files: Sequence[Path | str] = ()  # a string is a module's name
    optimizers: Sequence[str] = ()
    weights_dtypes: Sequence[str] = ()
    selectors: Sequence[str] = ()
    archs: Sequence[str] = ()
    launch_mode: str | None = None
    without: Sequence[str] = ()  # optional tensors that Ascend's launchers leave out
    exactly: Sequence[Variant] = ()  # in place of all that the names above would choose

    @property
    def names_variants(self) -> bool:
        names = self.spec_files, self.optimizers, self.weights_dtypes, self.selectors
        return any(names) or bool(self.exactly)

    def named_targets(self, backend: Backend) -> list[Target]:
        archs = (folded(arch) for arch in self.archs if backend_of(arch) is backend)
        return list(dict.fromkeys(map(backend.target_for, archs)))

    def chosen_backends(self) -> list[Backend]:
        return self.named_backends() or list(BACKENDS.values())

    def named_backends(self) -> list[Backend]:
        """An arch implies its backend."""
        named = [BACKENDS[name] for name in dict.fromkeys(self.backends)]
        owners = {backend_of(arch): arch for arch in self.archs}
        for owner, arch in owners.items():
            if named and owner not in named:
                raise KernelgenError(f"--arch {arch} needs --backend {owner.name}")
        return named or list(owners)

    def required_backends(self) -> list[Backend]:
        """Those that a build must not skip: the named ones, or else KERNELGEN_BACKENDS."""
        if named := self.named_backends():
            return named
        names = re.findall(r"[^\s,;]+", os.environ.get("KERNELGEN_BACKENDS", "").lower())
        if unknown := [name for name in names if name not in BACKENDS]:
            raise KernelgenError(
                f"KERNELGEN_BACKENDS names {unknown[0]!r}; the backends are {', '.join(BACKENDS)}"
            )
        return [BACKENDS[name] for name in names]

    def launch_target(self) -> LaunchTarget | None:
        chips = [arch for arch in self.archs if backend_of(arch).has_launchers]
        without = " ".join(self._left_out())
        targets = [LaunchTarget.parse(chip, self.launch_mode, without) for chip in chips]
        if any(target != targets[0] for target in targets):
            raise KernelgenError(
                f"a folder holds the launchers of one Ascend chip, so {' and '.join(chips)} each "
                "need an --out of their own"
            )
        if (self.launch_mode or without) and not targets:
            option = "--launch-mode" if self.launch_mode else "--without"
            raise KernelgenError(f"{option} needs an Ascend chip, such as --arch Ascend910B4")
        return next(iter(targets), None)

    def _left_out(self) -> list[str]:
        variants = [x for each in self.variants().values() for x in each] if self.without else []
        tensors = (x for each in variants for entry in each.entries for x in entry.tensors)
        known = {folded(each.name): each.name for each in tensors if each.optional}
        for name in self.without:
            if folded(name) not in known:
                names = ", ".join(sorted(known.values())) or "none"
                raise SpecError(f"there is no optional tensor {name!r}; these kernels have {names}")
        return [known[folded(name)] for name in self.without]

    def targets(self, backend: Backend, warn: Callable[[str], None]) -> list[Target]:
        """It is an error if a named one cannot be compiled for, or a required backend has none."""
        toolchain = TOOLCHAINS[backend.name]
        if named := self.named_targets(backend):
            return [toolchain.best_target([target]) for target in named]
        try:
            return toolchain.install_targets(warn)
        except UnsupportedToolchain as error:
            if backend in self.required_backends():
                raise
            warn(f"skipping {backend.name}: {error}")
            return []

    @cached_property
    def own_specs(self) -> OwnSpecs:
        return read_specs(self.spec_files)

    def named_operators(self) -> list[Operator]:
        own = (each for _, each in self.own_specs.operators if each.name not in operator_names())
        known = {folded(each.name): each for each in (*map(find_operator, operator_names()), *own)}
        for name in self.operators:
            if folded(name) not in known:
                names = ", ".join(each.name for each in known.values())
                raise SpecError(f"there is no operator {name!r}; there are {names}")
        return [known[folded(name)] for name in self.operators]

    def chosen_optimizers(self) -> tuple[Optimizer, ...]:
        own = self.own_specs.optimizers
        known = {folded(each.name): each for each in (*BUILT_IN, *own)}
        for name in self.optimizers:
            if folded(name) not in known:
                names = ", ".join(each.name for each in known.values())
                raise SpecError(f"there is no optimizer {name!r}; there are {names}")
        return tuple([known[folded(name)] for name in self.optimizers] or own or BUILT_IN)

    def variants(self) -> dict[Operator, list[Variant]]:
        if self.exactly or self.selectors:
            return _by_operator(self.exactly or self._selected_variants())
        dtypes = tuple(map(DType.parse, self.weights_dtypes)) or FLOATS
        wider = tuple(each for each in dtypes if each is not FP8)
        selection = Selection(self.chosen_optimizers(), wider, FP8 in dtypes)
        listed = (each.variants(selection) for each in self._chosen_operators())
        return _by_operator(variant for variants in listed for variant in variants)

    def _chosen_operators(self) -> list[Operator]:
        """A user's specs take the place of the built-in ones of their operator."""
        own = [operator for _, operator in self.own_specs.operators]
        if self.operators:
            return [
                operator
                for named in self.named_operators()
                for operator in [each for each in own if each.name == named.name] or [named]
            ]
        built_in = list(map(find_operator, operator_names()))
        for_optimizers = [each for each in built_in if each.takes_optimizers]
        if self.optimizers:
            return for_optimizers
        if self.own_specs.optimizers:
            return for_optimizers + own
        return own or built_in

    def _selected_variants(self) -> list[Variant]:
        if self.operators or self.optimizers or self.weights_dtypes:
            raise KernelgenError(
                "--variant says everything, so it takes no --operator, --optimizer or "
                "--weights-dtype"
            )
        optimizers = (*BUILT_IN, *self.chosen_optimizers())
        own = [operator for _, operator in self.own_specs.operators]
        return [parse_selector(each, optimizers, own) for each in self.selectors]


def _by_operator(variants: Iterable[Variant]) -> dict[Operator, list[Variant]]:
    """Refuses two whose files would overwrite each other, or share an operator's folder."""
    operators: dict[str, Operator] = {}
    found: dict[str, dict[str, Variant]] = {}
    for variant in variants:
        if (name := variant.operator) not in operators:
            operators[name], found[name] = operator_of(variant), {}
        first = next(iter(found[name].values()), variant)
        if variant.own_operator is first.own_operator:
            first = found[name].setdefault(variant.name, variant)
        if first != variant:
            raise SpecError(
                f"{first.origin} and {variant.origin} would both be rendered as "
                f"{name}.{variant.name}; rename one"
            )
    return {operators[name]: list(each.values()) for name, each in found.items()}


def backend_of(arch: str) -> Backend:
    for backend in BACKENDS.values():
        if re.fullmatch(backend.arch_pattern, folded(arch)):
            return backend
    examples = ", ".join(backend.arch_example for backend in BACKENDS.values())
    raise KernelgenError(f"there is no arch {arch!r}; they have names like {examples}")


def folded(name: str) -> str:
    """What the spellings of a name have in common."""
    return re.sub(r"[\s_-]", "", name).lower()
