"""An operator is a family of variants. On each backend a variant is one source and one binding."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from kernelgen.genscript.arguments import Entry, Record
from kernelgen.genscript.backends import BACKENDS, Backend
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.signatures import Signature
from kernelgen.genscript.versions import Requirement


@dataclass(frozen=True)
class Variant(ABC):
    """The compile-time choices of one library. Its template sees it as `variant`."""

    operator: ClassVar[str]
    template: ClassVar[str]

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
        return None

    def source_template(self, backend: Backend) -> str:
        """A `.py.j2` template renders Triton kernels; any other is compiled into a library."""
        suffix = ".cu" if backend.dialect else backend.source_suffix
        return f"{backend.template_folder}/{self.operator}/{self.template}{suffix}.j2"

    def is_compiled(self, backend: Backend) -> bool:
        return not self.source_template(backend).endswith(".py.j2")

    def source_name(self, backend: Backend) -> str:
        return self.name + (backend.source_suffix if self.is_compiled(backend) else "_kernels.py")

    @property
    def records(self) -> list[Record]:
        tensors = (tensor for entry in self.entries for tensor in entry.tensors)
        return list(dict.fromkeys(tensor.record for tensor in tensors if tensor.record))

    @cached_property
    def spec_hash(self) -> str:
        """Stamped on both the library and its binding, and compared when the two meet."""
        return hashlib.sha256(repr((self, self.entries)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Selection:
    """What a user narrowed rendering to."""

    optimizers: tuple[Optimizer, ...]
    weights_dtypes: tuple[DType, ...] = FLOATS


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

    def requirements_on(self, backend: Backend) -> tuple[Requirement, ...]:
        if backend.requirement is None:
            return ()
        own = (
            each for each in self.requirements if each.toolchain == backend.requirement.toolchain
        )
        return (backend.requirement, *own)
