"""The C++ launchers of a variant: from its pipeline, or else from its traced host functions."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kernelgen.genscript.arguments import Entry, Tensor
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.ascend.stand_ins import Array, Source
from kernelgen.genscript.ascend.steps import (
    CUBE_CORES,
    REFUSED,
    Buffer,
    Build,
    Choice,
    Exit,
    Launch,
    Steps,
    joined,
    launches_in,
)
from kernelgen.genscript.ascend.symbols import NoLauncher, Number, either, explore, negated
from kernelgen.genscript.pipeline import Pipeline, launched_type
from kernelgen.genscript.variant import Variant


@dataclass(frozen=True)
class Launcher:
    """Starts an entry's kernels. That of a pipeline has no name, and takes null for any tensor that
    is optional. Triton compiles other kernels for the tensors that are present, so it needs those.
    """

    name: str
    entry: Entry
    tensors: list[Tensor]
    steps: Steps = ()
    form: int = 0  # a bit for each optional tensor that was left out on request
    obstacle: str = ""  # why it has no steps

    @property
    def sizes(self) -> list[str]:
        """The others are 0."""
        used = {size for tensor in self.tensors for size in tensor.shape}
        return [name for name in self.entry.sizes if name in used]

    @property
    def uses_cube_cores(self) -> bool:
        return CUBE_CORES in repr(self.steps)

    @cached_property
    def handles(self) -> dict[Build, str]:
        """A build is named after its kernel, and the constants that tell it from the others."""
        builds = dict.fromkeys(x for launch in launches_in(self.steps) for x in launch.builds)
        handles: dict[Build, str] = {}
        for build in builds:
            others = [each for each in builds if each.kernel == build.kernel]
            own = [x for x in build.constants if any(x not in each.constants for each in others)]
            words = (f"{name.lower()}{int(x) if isinstance(x, int) else ''}" for name, x in own)
            name = "_".join([build.kernel, *words])
            handles[build] = f"{name}_{len(handles)}" if name in handles.values() else name
        return handles

    def handle(self, build: Build | Choice) -> str:
        """In C++."""
        if isinstance(build, Build):
            return f"kernels.{self.handles[build]}"
        return either(build.condition, self.handle(build.first), self.handle(build.second))

    def object_stem(self, build: Build) -> str:
        """It names the form, since a launcher for another would shift the arguments."""
        parts = self.name, self.handles[build], f"form{self.form}" * bool(self.form)
        return ".".join(filter(None, parts))


def launchers_of(variant: Variant, text: str, target: LaunchTarget) -> list[Launcher]:
    """`text` is its Triton source."""
    if (pipeline := variant.pipeline) is not None:
        return [_of_pipeline(pipeline)]
    return [_traced(each, text, variant.name) for each in _forms(variant, target.without)]


def _of_pipeline(pipeline: Pipeline) -> Launcher:
    constants = tuple(zip(("ROWS", "COLUMNS"), pipeline.general_tile, strict=True))
    types = [(each.name, each.triton_type) for each in pipeline.parameters]
    types += [(name, "constexpr") for name, _ in constants]
    values = tuple(each.cpp for each in pipeline.parameters)
    sizes = {name: Number(f"args.{name}") for name in pipeline.entry.sizes}
    words = eval(pipeline.workspace_words, sizes | {"cores": Number("cores")})
    launches = (
        Launch(Build(each.name, tuple(types), constants), each.programs, values)
        for each in pipeline.kernels
    )
    steps: Steps = Buffer("workspace", Number.of(words * 8).text, is_zeroed=True), *launches
    return Launcher("", pipeline.entry, pipeline.entry.tensors, steps)


def _forms(variant: Variant, without: Collection[str]) -> Iterator[Launcher]:
    """One for each entry, or for each of its signatures if they leave out different tensors."""
    calls = [signature.call_of(variant) for signature in variant.signatures]
    for entry in variant.entries:
        own = [call for call in calls if call.entry.name == entry.name]
        by_absent = {tuple(call.absent): call.signature for call in reversed(own)}
        for absent, signature in reversed(by_absent.items()) if own else [((), None)]:
            required = signature.required if signature else ()
            tensors = [each for each in entry.tensors if each not in absent]
            optional = [each for each in tensors if each.optional and each.name not in required]
            dropped = [each for each in optional if each.name in without]
            yield Launcher(
                signature.name if signature and len(by_absent) > 1 else entry.name,
                entry,
                [replace(each, optional=False) for each in tensors if each not in dropped],
                form=sum(1 << optional.index(each) for each in dropped),
            )


def _traced(launcher: Launcher, text: str, name: str) -> Launcher:
    try:
        call = _Call(launcher, Source(text, name))
        refusals, steps = tuple(call.refusals()), explore(call.steps, joined, call.facts)
        if steps == REFUSED:
            raise NoLauncher("it raises an error, or copies a tensor, in every call")
        return replace(launcher, steps=refusals + steps)
    except NoLauncher as error:
        return replace(launcher, obstacle=str(error))
    except Exception as error:  # a user's function may raise anything
        return replace(launcher, obstacle=f"it cannot run on symbols ({error!r})")


@dataclass
class _Call:
    """An entry's call, with each argument a field of the launcher's `args`."""

    launcher: Launcher
    source: Source
    facts: list[str] = field(default_factory=list)  # conditions that its limits imply

    def steps(self) -> Steps:
        entry, names = self.launcher.entry, self._names()
        passed = (*(each.name for each in entry.arguments), *entry.sizes)
        return self.source.steps_of(entry.name, {name: names[name] for name in passed})

    def refusals(self) -> Iterator[Exit]:
        """In the entry's order, since one limit may keep the next from dividing by zero."""
        launcher = self.launcher
        negative = " || ".join(f"args.{name} < 0" for name in launcher.sizes)
        yield from [Exit(negative, is_refusal=True)] * bool(negative)
        conditions = [f"{each.name}.stride(1) == 1" for each in launcher.tensors if each.pitched]
        for condition in conditions + [limit.condition for limit in launcher.entry.limits]:
            holds = self._spelled(condition)
            yield from [Exit(negated(holds), is_refusal=True)] * (holds != "true")
            if match := re.fullmatch(r"(args\.\w+) >= [1-9]\d*", holds):
                self.facts.append(f"{match[1]} != 0")

    def _spelled(self, condition: str) -> str:
        return explore(
            lambda: str(bool(eval(condition, self._names()))).lower(), either, self.facts
        )

    def _names(self) -> dict[str, Any]:
        launcher, entry = self.launcher, self.launcher.entry
        names: dict[str, Any] = {"__builtins__": self.source.builtins}
        names |= dict.fromkeys(entry.sizes, 0) | dict.fromkeys(x.name for x in entry.tensors)
        names |= {name: Number(f"args.{name}") for name in launcher.sizes}
        names |= {x.name: Number(f"args.{x.name}", x.python_type) for x in entry.scalars}
        for name, expression in entry.derived.items():
            names[name] = eval(expression, names)
        for tensor in launcher.tensors:
            address, axes = f"args.{tensor.name}", range(len(tensor.shape) * tensor.strided)
            shape = tuple(eval(str(size), names) for size in tensor.shape)
            strides = tuple(Number(f"{address}_stride{axis}") for axis in axes)
            names[tensor.name] = Array(self.source, address, launched_type(tensor), shape, strides)
        return names
