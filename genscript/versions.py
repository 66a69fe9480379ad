"""The toolchain versions that a backend or an operator supports."""

import re
from dataclasses import dataclass

from kernelgen.genscript.errors import SpecError


def parse_version(text: str) -> tuple[int, ...] | None:
    """The numbers of "6.4" or "7.1.25424-4179531dcd", less trailing zeros; None if unreadable."""
    match = re.fullmatch(r"[vV]?(\d+(?:\.\d+)*)(?:[-+_a-zA-Z][\w.+-]*)?", text.strip())
    if match is None:
        return None
    return tuple(map(int, re.sub(r"(\.0+)+$", "", match[1]).split(".")))


@dataclass(frozen=True)
class Requirement:
    """Versions of `toolchain` from `at_least` up to, and excluding, `below`."""

    toolchain: str
    reason: str
    at_least: str | None = None
    below: str | None = None

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.at_least, self.below) if bound is not None]
        if not bounds or not all(map(parse_version, bounds)):
            raise SpecError(f'{self!r} needs at_least or below, as versions such as "6.4"')

    def admits(self, version: tuple[int, ...]) -> bool:
        lowest, limit = (parse_version(bound or "") for bound in (self.at_least, self.below))
        return (lowest is None or version >= lowest) and (limit is None or version < limit)

    def __str__(self) -> str:
        bounds = [f"{self.at_least} or later"] * bool(self.at_least)
        bounds += [f"below {self.below}"] * bool(self.below)
        return f"{self.toolchain} {' and '.join(bounds)}"
