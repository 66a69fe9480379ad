"""What a user asked to render or build, from the names that they typed."""

import re
import runpy
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript import spec
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.backends import (
    ASCEND,
    BACKENDS,
    CPU,
    CUDA,
    HIP,
    Backend,
    Target,
    cuda_target,
    hip_target,
)
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.errors import KernelgenError, SpecError
from kernelgen.genscript.operators import find_operator, operator_names
from kernelgen.genscript.optimizers import BUILT_IN
from kernelgen.genscript.rules.model import Optimizer, with_distinct_names
from kernelgen.genscript.variant import Operator, Selection, Variant


@dataclass(frozen=True)
class Request:
    """What to render or build. An empty field means everything."""

    backends: Sequence[str] = ()
    operators: Sequence[str] = ()
    spec_files: Sequence[Path] = ()
    optimizers: Sequence[str] = ()
    weights_dtypes: Sequence[str] = ()
    arch: str | None = None
    launch_mode: str | None = None

    @property
    def names_variants(self) -> bool:
        return bool(self.spec_files or self.optimizers or self.weights_dtypes)

    @property
    def _parsed_arch(self) -> tuple[Backend | None, Target | LaunchTarget | None]:
        return (None, None) if self.arch is None else _parse_arch(self.arch, self.launch_mode)

    def chosen_backends(self) -> list[Backend]:
        return self.named_backends() or list(BACKENDS.values())

    def named_backends(self) -> list[Backend]:
        """An arch implies its backend."""
        named = [BACKENDS[name] for name in dict.fromkeys(self.backends)]
        owner, _ = self._parsed_arch
        if owner is None:
            return named
        if named and owner not in named:
            raise KernelgenError(f"--arch {self.arch} needs --backend {owner.name}")
        return named or [owner]

    def launch_target(self) -> LaunchTarget | None:
        _, target = self._parsed_arch
        if isinstance(target, LaunchTarget):
            return target
        if self.launch_mode:
            raise KernelgenError("--launch-mode needs an Ascend chip, such as --arch Ascend910B4")
        return None

    def targets(self, backend: Backend) -> list[Target]:
        owner, target = self._parsed_arch
        if owner is backend and isinstance(target, Target):
            return [target]
        return TOOLCHAINS[backend.name].install_targets()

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
        dtypes = tuple(map(DType.parse, self.weights_dtypes)) or FLOATS
        selection = Selection(self.chosen_optimizers(), dtypes)
        about_optimizers = self.spec_files or self.optimizers
        names = self.operators or (["embedding"] if about_optimizers else operator_names())
        operators = map(find_operator, names)
        return {each: list(dict.fromkeys(each.variants(selection))) for each in operators}


def _parse_arch(text: str, launch_mode: str | None) -> tuple[Backend, Target | LaunchTarget]:
    name = folded(text)
    if name in CPU.targets:
        return CPU, CPU.targets[name]
    if re.fullmatch(r"sm(\d{2,3}|90a)", name):  # sm_90 is always built as sm_90a
        return CUDA, cuda_target(int(name.strip("sma")))
    if re.fullmatch(r"gfx[\da-f]{3,4}", name):
        return HIP, hip_target(name)
    if re.match(r"ascend|9\d\d", name):
        return ASCEND, LaunchTarget.parse(text, launch_mode)
    raise KernelgenError(
        f"there is no arch {text!r}; they have names like Ascend910B4, gfx942, sm_90 and avx2"
    )


def folded(name: str) -> str:
    """What the spellings of a name have in common."""
    return re.sub(r"[\s_-]", "", name).lower()


def _read_specs(path: Path) -> tuple[Optimizer, ...]:
    """Run a user's file, and return the specs that it defines."""
    try:
        found = spec.specs_in(runpy.run_path(str(path), run_name=path.stem))
    except SpecError:
        raise
    except SyntaxError as error:
        place = f"{error.filename}:{error.lineno}" if error.filename else path
        raise SpecError(f"{place}: {error.msg}") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise SpecError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
    if not found:
        raise SpecError(f"{path} defines no class decorated with @spec.optimizer")
    return found
