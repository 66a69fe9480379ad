"""What a check found on each backend, and what it could not show."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_CHECKED = "not checked"


@dataclass
class Outcome:
    """Of one backend."""

    status: Status = Status.NOT_CHECKED
    details: list[str] = field(default_factory=list)
    calls: int = 0
    gradients: int = 0  # how many were compared, over all the calls


@dataclass(frozen=True)
class Report:
    name: str
    backends: Mapping[str, Outcome]
    not_checked: Sequence[str]

    def __str__(self) -> str:
        lines = [f"{self.name}, against its reference:"]
        for backend, outcome in self.backends.items():
            head = f"  {backend:<8}{outcome.status:<13}"
            details = textwrap.indent("\n".join(outcome.details), " " * len(head))
            lines.append(head + details.lstrip())
        if self.not_checked:
            lines += ["Not checked:", *(f"  - {each}" for each in self.not_checked)]
        return "\n".join(lines)


class CheckFailed(AssertionError):
    """Its text is its `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class Mistake(Exception):
    """Something that a kernel got wrong in one call."""
