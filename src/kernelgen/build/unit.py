"""What a library is compiled from, and the name that this gives it."""

import hashlib
import platform
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelgen.genscript.backends import Backend, Target
from kernelgen.genscript.output import included_headers


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def with_headers(source: Path) -> dict[str, str]:
    """A source and every header that it reaches, by path inside the backend's folder."""
    texts = {source.name: source.read_text(encoding="utf-8")}
    pending = included_headers(texts[source.name])
    while pending:
        name = f"include/{pending.pop()}"
        if name not in texts:
            texts[name] = (source.parent.parent / name).read_text(encoding="utf-8")
            pending += included_headers(texts[name])
    return texts


@dataclass(frozen=True)
class Unit:
    """A rendered source, to be compiled for one target."""

    backend: Backend
    source: Path
    target: Target

    @cached_property
    def inputs(self) -> dict[str, str]:
        return with_headers(self.source)

    @property
    def operator(self) -> str:
        return self.source.parent.name

    @property
    def name(self) -> str:
        """It leaves the compiler out, so that a library is found on a machine that has none."""
        key = digest(self.inputs, self.backend.flags, self.target.flags, platform.machine())
        return f"{self.source.stem}.{self.target.name}.{key}"

    @property
    def prebuilt(self) -> Path:
        return self.source.with_name(f"{self.name}.so")
