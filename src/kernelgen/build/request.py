"""What a user asked to render or build, from the names that they typed."""

import os
import re
import runpy
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript import spec
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.backends import BACKENDS, Backend, Target
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.errors import KernelgenError, SpecError, UnsupportedToolchain
from kernelgen.genscript.operators import find_operator, operator_names
from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.rules.model import Optimizer, with_distinct_names
from kernelgen.genscript.selectors import parse_selector
from kernelgen.genscript.variant import Operator, Selection, Variant


@dataclass(frozen=True)
class Request:
    """What to render or build. An empty field means everything."""

    backends: Sequence[str] = ()
    operators: Sequence[str] = ()
    spec_files: Sequence[Path] = ()
    optimizers: Sequence[str] = ()
    weights_dtypes: Sequence[str] = ()
    selectors: Sequence[str] = ()
    archs: Sequence[str] = ()
    launch_mode: str | None = None

    @property
    def names_variants(self) -> bool:
        return bool(self.spec_files or self.optimizers or self.weights_dtypes or self.selectors)

    def named_targets(self, backend: Backend) -> list[Target]:
        archs = (folded(arch) for arch in self.archs if _backend_of(arch) is backend)
        return list(dict.fromkeys(map(backend.target_for, archs)))

    def chosen_backends(self) -> list[Backend]:
        return self.named_backends() or list(BACKENDS.values())

    def named_backends(self) -> list[Backend]:
        """An arch implies its backend."""
        named = [BACKENDS[name] for name in dict.fromkeys(self.backends)]
        owners = {_backend_of(arch): arch for arch in self.archs}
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
        chips = [arch for arch in self.archs if _backend_of(arch).has_launchers]
        targets = [LaunchTarget.parse(chip, self.launch_mode) for chip in chips]
        if any(target != targets[0] for target in targets):
            raise KernelgenError(
                f"a folder holds the launchers of one Ascend chip, so {' and '.join(chips)} each "
                "need an --out of their own"
            )
        if self.launch_mode and not targets:
            raise KernelgenError("--launch-mode needs an Ascend chip, such as --arch Ascend910B4")
        return next(iter(targets), None)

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

    def chosen_optimizers(self) -> tuple[Optimizer, ...]:
        paths = {path.resolve(): path for path in self.spec_files}.values()
        own = with_distinct_names(each for path in paths for each in _read_specs(path))
        known = {folded(each.name): each for each in (*BUILT_IN, *own)}
        for name in self.optimizers:
            if folded(name) not in known:
                names = ", ".join(each.name for each in known.values())
                raise SpecError(f"there is no optimizer {name!r}; there are {names}")
        return tuple([known[folded(name)] for name in self.optimizers] or own or BUILT_IN)

    def variants(self) -> dict[Operator, list[Variant]]:
        if self.selectors:
            return self._selected_variants()
        dtypes = tuple(map(DType.parse, self.weights_dtypes)) or FLOATS
        selection = Selection(self.chosen_optimizers(), dtypes)
        operators = list(map(find_operator, self.operators or operator_names()))
        if not self.operators and (self.spec_files or self.optimizers):
            operators = [each for each in operators if each.takes_optimizers]
        return {each: list(dict.fromkeys(each.variants(selection))) for each in operators}

    def _selected_variants(self) -> dict[Operator, list[Variant]]:
        if self.operators or self.optimizers or self.weights_dtypes:
            raise KernelgenError(
                "--variant says everything, so it takes no --operator, --optimizer or "
                "--weights-dtype"
            )
        optimizers = (*BUILT_IN, *self.chosen_optimizers())
        variants: dict[Operator, list[Variant]] = {}
        for variant in dict.fromkeys(parse_selector(each, optimizers) for each in self.selectors):
            variants.setdefault(find_operator(variant.operator), []).append(variant)
        return variants


def _backend_of(arch: str) -> Backend:
    for backend in BACKENDS.values():
        if re.fullmatch(backend.arch_pattern, folded(arch)):
            return backend
    examples = ", ".join(backend.arch_example for backend in BACKENDS.values())
    raise KernelgenError(f"there is no arch {arch!r}; they have names like {examples}")


def folded(name: str) -> str:
    """What the spellings of a name have in common."""
    return re.sub(r"[\s_-]", "", name).lower()


def _read_specs(path: Path) -> tuple[Optimizer, ...]:
    """Run a user's file, and return the specs that it defines."""
    try:
        found = spec.specs_in(runpy.run_path(str(path), run_name=path.stem))
    except SyntaxError as error:
        place = f"{error.filename}:{error.lineno}" if error.filename else path
        raise SpecError(f"{place}: {error.msg}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        problem = error if isinstance(error, SpecError) else f"{type(error).__name__}: {error}"
        raise SpecError(f"{path}{''.join(lines[-1:])}: {problem}") from None
    if not found:
        raise SpecError(f"{path} defines no class decorated with @spec.optimizer")
    return found
