"""What a launcher does: its steps, and how those of two paths become one list."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgen.genscript.ascend.symbols import either, negated

CUBE_CORES = "args.cube_cores"
# For each program of a kernel that uses both kinds of core, which pass their tiles through it.
SCRATCH_BYTES = 2**20


@dataclass(frozen=True)
class Build:
    """One object file: a kernel with these Triton types, constants and compiler options."""

    kernel: str
    types: tuple[tuple[str, str], ...]  # of every parameter, by name
    constants: tuple[tuple[str, object], ...]
    options: tuple[tuple[str, object], ...] = ()
    has_scratch: bool = False


@dataclass(frozen=True)
class Choice:
    condition: str
    first: "Build | Choice"
    second: "Build | Choice"


@dataclass(frozen=True)
class Launch:
    build: Build | Choice
    programs: str
    values: tuple[str, ...]  # in C++, for each of `parameters`

    @property
    def builds(self) -> list[Build]:
        return list(_leaves(self.build))

    @property
    def parameters(self) -> list[tuple[str, str]]:
        """Names and Triton types, which all its builds share."""
        return [each for each in self.builds[0].types if each[1] != "constexpr"]


@dataclass(frozen=True)
class Buffer:
    """A part of the workspace."""

    name: str
    size: str  # in bytes
    is_zeroed: bool
    host_address: str = ""  # of what is copied into it


@dataclass(frozen=True)
class Exit:
    condition: str
    is_refusal: bool


@dataclass(frozen=True)
class Branch:
    """Nothing follows it."""

    condition: str
    first: "Steps"
    second: "Steps"


Step = Launch | Buffer | Exit | Branch
Steps = tuple[Step, ...]
REFUSED: Steps = (Exit("true", is_refusal=True),)


def joined(condition: str, first: Steps, second: Steps) -> Steps:
    """Steps that are alike are taken once, so the list grows with the branches, not the paths."""
    if first == second:
        return first
    for own, other, holds in ((first, second, condition), (second, first, negated(condition))):
        if own in ((), REFUSED):
            return Exit(holds, is_refusal=bool(own)), *other
    if (step := _joined_step(condition, first[0], second[0])) is None:
        return (Branch(condition, first, second),)
    return step, *joined(condition, first[1:], second[1:])


def _joined_step(condition: str, first: Step, second: Step) -> Step | None:
    match first, second:
        case Buffer(), Buffer() if replace(first, size=second.size) == second:
            return replace(first, size=either(condition, first.size, second.size))
        case Exit(), Exit() if first.is_refusal == second.is_refusal:
            return replace(first, condition=either(condition, first.condition, second.condition))
        case Launch(), Launch() if _form(first) == _form(second):
            is_same = first.build == second.build
            values = zip(first.values, second.values, strict=True)
            return Launch(
                first.build if is_same else Choice(condition, first.build, second.build),
                either(condition, first.programs, second.programs),
                tuple(either(condition, *pair) for pair in values),
            )
        case Branch(), Branch():
            return Branch(
                either(condition, first.condition, second.condition),
                joined(condition, first.first, second.first),
                joined(condition, first.second, second.second),
            )
    return None


def _form(launch: Launch) -> object:
    return launch.builds[0].kernel, launch.builds[0].has_scratch, launch.parameters


def _leaves(build: Build | Choice) -> Iterator[Build]:
    if isinstance(build, Build):
        yield build
    else:
        yield from (*_leaves(build.first), *_leaves(build.second))


def launches_in(steps: Sequence[Step]) -> Iterator[Launch]:
    for step in steps:
        if isinstance(step, Launch):
            yield step
        elif isinstance(step, Branch):
            yield from launches_in(step.first + step.second)
