"""An operator that a user declares by its argument lists, and whose kernels are their templates."""

import ast
import builtins
import itertools
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from kernelgen.genscript.arguments import Entry, Tensor
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes
from kernelgen.genscript.operators import operator_names
from kernelgen.genscript.signatures import Choice, Option, Result, Signature, SizeOf, TypeOf
from kernelgen.genscript.variant import Implementation, Operator, Selection, Variant
from kernelgen.genscript.versions import Requirement

# Takes the choices by name. Gives the forward entry, alone or with the backward one.
EntriesOf = Callable[..., Entry | Sequence[Entry]]

# An argument's name is a variable in the binding, beside these.
_RESERVED = {
    *("allocate", "check", "check_any", "conform", "device", "faults", "launch", "library"),
    *("record", "size", "torch", "workspace", *keyword.kwlist),
}


@dataclass(frozen=True)
class HandWrittenVariant(Variant):
    """Each operator has a subclass, whose fields are its choices."""

    declaration: ClassVar["HandWritten"]

    # If not, it does without the implementations that serve only some targets.
    is_tuned: bool = field(default=True, kw_only=True)

    @property
    def choices(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declaration.choices}

    @property
    def name(self) -> str:
        parts = (
            str(value) if isinstance(value, DType) else f"{name}{int(value)}".replace("-", "_")
            for name, value in self.choices.items()
        )
        return "_".join([self.operator, *parts]) + ("" if self.is_tuned else "_plain")

    def fits(self, implementation: Implementation) -> bool:
        return (self.is_tuned or implementation.targets is None) and super().fits(implementation)

    def fallback(self) -> Self:
        return replace(self, is_tuned=False)

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        entries = self.declaration.function(**self.choices)
        listed = tuple(entries) if isinstance(entries, list | tuple) else (entries,)
        if len(listed) not in (1, 2) or not all(isinstance(each, Entry) for each in listed):
            raise SpecError("it must return an Entry, or a forward and a backward one")
        return listed

    @property
    def signatures(self) -> Mapping[Signature, str]:
        names = (entry.name for entry in self.entries)
        return dict(zip(self.declaration.signatures, names, strict=True))

    @property
    def origin(self) -> str:
        return f"{self.declaration.function.__module__}.{self.operator}"

    @property
    def own_operator(self) -> Operator:
        return self.declaration.operator

    @property
    def fault_codes(self) -> type[FaultCodes] | None:
        return self.declaration.faults


@dataclass(eq=False)
class HandWritten:
    """Derives what a built-in operator spells out: its variants, `Operator` and signatures."""

    function: EntriesOf
    choices: Mapping[str, Choice]
    backends: tuple[Backend, ...]
    faults: type[FaultCodes] | None = None
    implementations: tuple[Implementation, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    suffix: str = ""  # tells apart the torch operators of one that is defined again

    def __post_init__(self) -> None:
        self.name = self.function.__name__
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", self.name) or self.name in operator_names():
            raise SpecError(
                "its name must be ASCII, start with a letter, and be none of "
                + ", ".join(operator_names())
            )
        for name, choice in self.choices.items():
            if not isinstance(choice, TypeOf | SizeOf | Option):
                raise SpecError(f"the choice {name!r} must be a TypeOf, a SizeOf or an Option")
            if name in ("operator", "template", "declaration") or name in dir(HandWrittenVariant):
                raise SpecError(f"every variant has a {name!r} already; rename the choice")
        self.example = self.variant(**{name: _values(c)[0] for name, c in self.choices.items()})
        self.forward, *backward = self.example.entries
        for entry in self.example.entries:
            _check_names(entry)
        self._check_forward(self.forward)
        if backward:
            self._check_backward(self.forward, backward[0])

    @cached_property
    def variant(self) -> Callable[..., HandWrittenVariant]:
        members = {
            "__annotations__": {name: type(_values(c)[0]) for name, c in self.choices.items()},
            "__module__": self.function.__module__,
            "operator": self.name,
            "template": self.name,
            "implementations": self.implementations,
            "declaration": self,
        }
        name = self.name.title().replace("_", "")
        return dataclass(frozen=True)(type(name, (HandWrittenVariant,), members))

    @cached_property
    def operator(self) -> Operator:
        doc = (self.function.__doc__ or "").strip().partition("\n")[0]
        return Operator(
            self.name, doc, self.variants, lambda _: True, self.backends, self.requirements
        )

    @cached_property
    def signatures(self) -> tuple[Signature, ...]:
        """The name follows all that a compiled graph assumes, since torch caches those on disk."""
        stem = f"{self.name}_{self.example.spec_hash[:8]}{self.suffix}"
        forward, *backward = (self._signature(stem, entry) for entry in self.example.entries)
        return forward, *(replace(each, name=f"{stem}_backward", faults=None) for each in backward)

    def _signature(self, name: str, entry: Entry) -> Signature:
        passed = [each.name for each in entry.parameters if each != FAULT_ARGUMENT]
        options = [each.name for each in self.choices.values() if isinstance(each, Option)]
        results = tuple(Result(each.name) for each in entry.outputs)
        parameters = tuple(dict.fromkeys(passed + options))
        return Signature(name, self.variant, self.choices, parameters, results, faults=self.faults)

    def variants(
        self, selection: Selection, sizes: Sequence[int] = ()
    ) -> Iterator[HandWrittenVariant]:
        """Sizes are too many to list, so an operator that is chosen by one has only `sizes`."""
        left_out = set(FLOATS) - set(selection.weights_dtypes)
        values = [
            dict.fromkeys(min(size, choice.most) for size in sizes)
            if isinstance(choice, SizeOf)
            else [value for value in _values(choice) if value not in left_out]
            for choice in self.choices.values()
        ]
        for chosen in itertools.product(*values):
            yield (variant := self.variant(**dict(zip(self.choices, chosen, strict=True))))
            if any(variant.implementation(each).targets for each in self.backends):
                yield variant.fallback()

    def _check_forward(self, forward: Entry) -> None:
        for entry in self.example.entries:
            if not entry.outputs:
                raise SpecError(f"{entry.name} needs a tensor with Access.OUTPUT")
            required = _names(each for each in entry.inputs if not each.optional)
            for name, choice in self.choices.items():
                if isinstance(choice, TypeOf | SizeOf) and choice.tensor not in required:
                    raise SpecError(
                        f"{entry.name} must take the tensor {choice.tensor!r}, which chooses {name}"
                    )
        if bool(self.faults) != (FAULT_ARGUMENT in forward.arguments):
            raise SpecError(f"`faults` and a FAULT_ARGUMENT of {forward.name} go together")

    def _check_backward(self, forward: Entry, backward: Entry) -> None:
        if forward.written or backward.written:
            raise SpecError("an operator that writes to an input cannot have a backward")
        offered = [each.name for each in forward.arguments]
        offered += [f"d_{name}" for name in _names(forward.outputs)]
        gradients = [f"d_{name}" for name in _names(forward.inputs)]
        for verb, used, known in (
            ("take", [each.name for each in backward.parameters], offered),
            ("give", _names(backward.outputs), gradients),
        ):
            if unknown := [name for name in used if name not in known]:
                raise SpecError(
                    f"{backward.name} cannot {verb} {unknown[0]!r}, only {', '.join(known)}"
                )


def _check_names(entry: Entry) -> None:
    known = [*(each.name for each in entry.arguments), *entry.sizes, *entry.derived]
    for name in (entry.name, *known):
        if name in _RESERVED or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
            raise SpecError(f"{entry.name} cannot use the name {name!r}; choose another")
    sizes = [str(size) for tensor in entry.tensors for size in tensor.shape]
    for text in (*sizes, *entry.derived.values(), *(each.condition for each in entry.limits)):
        try:
            nodes = ast.walk(ast.parse(text, mode="eval"))
        except SyntaxError:
            raise SpecError(f"{entry.name} has {text!r}, which is no Python expression") from None
        used = {each.id for each in nodes if isinstance(each, ast.Name)}
        if unknown := used.difference(known, vars(builtins)):
            raise SpecError(
                f"{entry.name} uses {min(unknown)!r}, which is no argument, and no size of an input"
            )


def _names(tensors: Iterable[Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _values(choice: Choice) -> Sequence[Any]:
    if isinstance(choice, TypeOf):
        return choice.dtypes
    if isinstance(choice, SizeOf):
        return (choice.most,)
    assert isinstance(choice, Option)
    return choice.values
