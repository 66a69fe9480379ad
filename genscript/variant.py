"""An operator is a family of variants. On each backend a variant is one source and one binding."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, Self

from kernelgen.genscript.arguments import Entry, Record
from kernelgen.genscript.backends import BACKENDS, Backend, Target
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.hashing import hash_spec
from kernelgen.genscript.pipeline import Pipeline
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.signatures import Signature
from kernelgen.genscript.versions import Requirement


@dataclass(frozen=True)
class Implementation:
    """A template that some backends use for a variant, in place of their usual one."""

    template_pattern: str  # a path under templates/, which may hold {operator} and {template}
    backends: tuple[Backend, ...]
    is_compiled: bool = True  # into a library; otherwise it is Triton source
    targets: tuple[str, ...] | None = None  # by name; None for all
    applies: Callable[[Any], bool] = lambda variant: True
    row_alignment: int = 1  # in bytes; the caller copies a strided input whose rows lack it

    def serves(self, target: Target) -> bool:
        return self.targets is None or target.name in self.targets

    def targets_within(self, target: Target) -> list[Target]:
        """What to compile it for, when a build is for `target`."""
        return [target] if self.serves(target) else list(filter(self.serves, target.includes))


@dataclass(frozen=True)
class Variant(ABC):
    """The compile-time choices of one library. Its template sees it as `variant`."""

    operator: ClassVar[str]
    template: ClassVar[str]
    implementations: ClassVar[tuple[Implementation, ...]] = ()  # the first that fits is used
    _users_globals: ClassVar[Mapping[str, Any]] = {}  # of its module, if a user wrote its class

    def __init_subclass__(cls) -> None:
        entries = vars(cls).get("entries")
        if isinstance(entries, property) and entries.fget:  # templates read it again and again
            cls.entries = kept = cached_property(entries.fget)  # type: ignore[assignment, method-assign]
            kept.__set_name__(cls, "entries")
        if not is_in_generator(cls):  # a file that is only run will not stay in `sys.modules`
            cls._users_globals = getattr(sys.modules.get(cls.__module__), "__dict__", {})

    @property
    @abstractmethod
    def name(self) -> str:
        """The module's name, which spells out the choices."""

    @property
    @abstractmethod
    def entries(self) -> tuple[Entry, ...]:
        """The functions that the library exports."""

    @property
    def signatures(self) -> Mapping[Signature, str]:
        """The functions that this variant serves, each with the name of the entry that it calls."""
        return {}

    @property
    def origin(self) -> str:
        """The spec to edit, for the banner."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

    @property
    def spec_file(self) -> Path | None:
        """Where its spec is written, if that can be a user's file."""
        file = self._users_globals.get("__file__")
        return Path(file).absolute() if file else None

    @property
    def project_folders(self) -> list[Path]:
        """Where a project may ship its build: beside the spec's file, or in a package above."""
        if self.is_built_in or not (file := self.spec_file):
            return []
        return [folder / "generated" for folder in packages_around(file) or [file.parent]]

    @property
    def template_folder(self) -> Path | None:
        """A user's templates, which are searched before the generator's."""
        if is_in_generator(type(self)):
            return None
        return (self.spec_file.parent if self.spec_file else Path.cwd()) / "templates"

    @property
    def own_operator(self) -> "Operator | None":
        """The operator of a user's variant, which their module defines beside it."""
        operators = (each for each in self._users_globals.values() if isinstance(each, Operator))
        return next((each for each in operators if each.name == self.operator), None)

    @property
    def is_built_in(self) -> bool:
        """Whether its spec can change only along with the generator."""
        return is_in_generator(type(self))

    @property
    def is_selected_by_name(self) -> bool:
        """Whether a command line cannot spell its choices, though it can its operator's others."""
        return False

    @property
    def pipeline(self) -> Pipeline | None:
        """Its Ascend kernels, if they all take the entry's arguments. Then C++ can launch them."""
        return None

    def implementation(self, backend: Backend) -> Implementation:
        for each in self.implementations:
            if backend in each.backends and self.fits(each):
                return each
        is_compiled = backend.source_suffix is not None
        return Implementation(backend.template_pattern, (backend,), is_compiled)

    def fits(self, implementation: Implementation) -> bool:
        return implementation.applies(self)

    def fallback(self) -> Self:
        """The same operation, for a device that this variant's implementation does not serve."""
        return self

    def source_template(self, backend: Backend) -> str:
        pattern = self.implementation(backend).template_pattern
        return pattern.format(operator=self.operator, template=self.template)

    def is_compiled(self, backend: Backend) -> bool:
        return self.implementation(backend).is_compiled

    def folder(self, backend: Backend) -> str:
        """Where its files are, inside a generated package."""
        return f"{backend.name}/{self.operator}"

    def source_name(self, backend: Backend) -> str:
        return f"{self.name}{backend.source_suffix if self.is_compiled(backend) else '_kernels.py'}"

    def symbol_prefix(self, backend: Backend) -> str:
        return symbol_prefix(backend.name, self.operator, self.name)

    @cached_property
    def records(self) -> list[Record]:
        tensors = (tensor for entry in self.entries for tensor in entry.tensors)
        return list(dict.fromkeys(tensor.record for tensor in tensors if tensor.record))

    @cached_property
    def spec_hash(self) -> str:
        """Stamped on both the library and its binding, and compared when the two meet."""
        origin = [self.origin] if self.template_folder else []  # two users may choose one name
        return hash_spec(self.operator, self.name, self, self.entries, *origin)


def symbol_prefix(backend: str, operator: str, variant: str) -> str:
    """What starts each symbol of a library, so that any libraries link into one program."""
    return f"kernelgen_{backend}_{operator}_{variant}"


def is_in_generator(definition: type) -> bool:
    return definition.__module__.startswith("kernelgen.genscript.")


def packages_around(file: Path) -> list[Path]:
    """The folders of the packages that hold a file, from the innermost."""
    return list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))


@dataclass(frozen=True)
class Selection:
    """What a user narrowed rendering to."""

    optimizers: tuple[Optimizer, ...]
    weights_dtypes: tuple[DType, ...] = FLOATS
    has_fp8_tables: bool = False  # which only embedding tables can be, so it is not among those


@dataclass(frozen=True)
class Operator:
    """What a module in `genscript/operators/` registers by calling it `OPERATOR`."""

    name: str
    doc: str
    variants: Callable[[Selection], Iterable[Variant]]
    # Whether an install compiles a variant. The others are compiled on first use.
    is_prebuilt: Callable[[Variant], bool]
    backends: tuple[Backend, ...] = tuple(BACKENDS.values())
    requirements: tuple[Requirement, ...] = ()
    takes_optimizers: bool = False  # whether its variants depend on `Selection.optimizers`
    # For an operator whose selectors are its variants' names alone, listed or not.
    variant_named: Callable[[str], Variant] | None = None
    # Given anything that a user's module defines: None, or if it is a spec that this operator
    # takes, the operator with that spec's variants in place of its own.
    for_spec: Callable[[object], "Operator | None"] = lambda definition: None

    def requirements_on(self, backend: Backend) -> tuple[Requirement, ...]:
        if backend.requirement is None:
            return ()
        own = (
            each for each in self.requirements if each.toolchain == backend.requirement.toolchain
        )
        return (backend.requirement, *own)
