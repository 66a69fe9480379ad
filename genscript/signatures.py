"""A signature presents an entry as one function over every variant and backend.

An entry is what a library exports: it takes buffers for its results and a record for its faults. A
signature says how the arguments choose the variant, which of them a caller passes, and which come
back. It yields a function in each binding (`templates/python/function.j2`), and the schema and fake
function of one torch operator (`runtime/functions.py`), and that operator in C++
(`templates/torch/operators.cpp.j2`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kernelgen.genscript.arguments import (
    Access,
    Argument,
    Entry,
    Limit,
    Scalar,
    Tensor,
    Text,
    schema_parameters,
)
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes


@dataclass(frozen=True)
class TypeOf:
    """A variant's choice that is the type of a tensor. A converted tensor falls to the first."""

    tensor: str
    dtypes: tuple[DType, ...]


@dataclass(frozen=True)
class SizeOf:
    """A variant's choice that is one size of a tensor, from 1 to `most`."""

    tensor: str
    axis: int
    most: int
    called: str


@dataclass(frozen=True)
class Option:
    """A variant's choice that is a parameter of its own. It must be one of `values`."""

    name: str
    values: tuple[int, ...] = (False, True)

    @property
    def scalar(self) -> Scalar:
        return Scalar(self.name, DType.BOOL if isinstance(self.values[0], bool) else DType.INT64)


@dataclass(frozen=True)
class Named:
    """A variant's choice that a parameter of its own spells out, for `parse` to read."""

    name: str
    parse: Callable[[str], object]
    example: str

    @property
    def scalar(self) -> Scalar:
        return Text(self.name)


Choice = TypeOf | SizeOf | Option | Named


@dataclass(frozen=True)
class Result:
    """A tensor of the entry that the function allocates and returns.

    With `flag`, it is None unless the parameter of that name is true. One of several types takes
    the type of the input `like`, or its first if that input is absent.
    """

    name: str
    flag: str = ""
    like: str = ""


@dataclass(frozen=True, eq=False)
class Signature:
    """Exported programs store `name` and `parameters`, so neither may change once it is released.

    An optional tensor that is neither a parameter nor a result is absent. An input that the kernel
    only reads is copied if the kernel cannot take its strides.
    """

    name: str
    # Takes `choices` by name. The variant's `signatures` says which of its entries to call.
    variant: Callable[..., Any]
    choices: Mapping[str, Choice]
    parameters: tuple[str, ...]
    results: tuple[Result, ...]
    # These tensors are optional in the entry, but not here.
    required: tuple[str, ...] = ()
    # These tensors may come in another floating-point type, and are cast.
    converted: tuple[str, ...] = ()
    # Python expressions for scalars that may be None, for integers that are not parameters, and
    # for sizes that only a result has.
    defaults: Mapping[str, str] = field(default_factory=dict)
    # Without codes nothing is raised. That suits a backward, whose inputs forward has checked.
    faults: type[FaultCodes] | None = None
    # The entry's name, if the variants do not list this signature. Then no binding has it.
    entry: str = ""
    # Parameters that the kernel does not receive, and limits besides the entry's.
    own: tuple[Scalar, ...] = ()
    limits: tuple[Limit, ...] = ()

    def variant_for(self, chosen: Sequence[Any]) -> Any:
        """`chosen` has a type, a size or a parameter's value for each of the choices."""
        pairs = zip(self.choices.items(), chosen, strict=True)
        return self.variant(
            **{name: each.parse(x) if isinstance(each, Named) else x for (name, each), x in pairs}
        )

    def call_of(self, variant: Any) -> "Call":
        name = self.entry or variant.signatures[self]
        return Call(self, next(entry for entry in variant.entries if entry.name == name))

    @cached_property
    def example(self) -> "Call":
        """The call of one variant, for what all have in common: names, ranks and the schema."""
        return self.call_of(self.variant_for(self.example_choices))

    @property
    def example_choices(self) -> tuple[object, ...]:
        return tuple(map(_example_of, self.choices.values()))


@dataclass(frozen=True)
class Call:
    """A signature, with the types and shapes that one variant's entry gives it."""

    signature: Signature
    entry: Entry

    def __post_init__(self) -> None:
        name, passed = self.signature.name, self.signature.parameters
        if unknown := set(passed) - self._declared.keys():
            raise SpecError(f"{name}: {self.entry.name} has no argument {min(unknown)!r}")
        needed = [tensor for tensor in self.absent if not tensor.optional]
        known = {*passed, *self.signature.defaults}
        if missing := needed + [each for each in self.entry.scalars if each.name not in known]:
            raise SpecError(f"{name}: {missing[0].name!r} must be a parameter or a result")

    @cached_property
    def _declared(self) -> dict[str, Argument]:
        signature = self.signature
        required = [each for each in self.entry.inputs if each.name in signature.required]
        declared = [
            *self.entry.arguments,
            *(replace(each, optional=False) for each in required),
            *(
                each.scalar
                for each in signature.choices.values()
                if isinstance(each, Option | Named)
            ),
            *signature.own,
            *(Scalar(each.flag, DType.BOOL) for each in signature.results if each.flag),
        ]
        return {each.name: each for each in declared}

    @cached_property
    def parameters(self) -> list[Argument]:
        return [self._declared[name] for name in self.signature.parameters]

    @cached_property
    def inputs(self) -> list[Tensor]:
        """The first names the device."""
        return [each for each in self.parameters if isinstance(each, Tensor)]

    @cached_property
    def results(self) -> dict[Result, Tensor]:
        tensors = {tensor.name: tensor for tensor in self.entry.tensors}
        return {result: tensors[result.name] for result in self.signature.results}

    @property
    def written(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor.access is Access.MUTATE]

    @property
    def has_fault(self) -> bool:
        return FAULT_ARGUMENT in self.entry.arguments

    @property
    def absent(self) -> list[Tensor]:
        present = {each.name for each in (*self.inputs, *self.results.values(), FAULT_ARGUMENT)}
        return [tensor for tensor in self.entry.tensors if tensor.name not in present]

    @cached_property
    def measured(self) -> list[Tensor]:
        """Required inputs that define sizes. Their shapes are read once, as `<name>_shape`."""
        defining = {tensor.name for tensor, _ in self.entry.sizes.values()}
        return [each for each in self.inputs if each.name in defining and not each.optional]

    @cached_property
    def sizes(self) -> dict[str, str]:
        """A Python expression for each named size, which may use the earlier ones."""
        inputs, defaults = {each.name: each for each in self.inputs}, self.signature.defaults
        sizes = {}
        for name, (tensor, axis) in self.entry.sizes.items():
            if tensor.name not in inputs:
                sizes[name] = defaults.get(name, "0")
            elif inputs[tensor.name].optional:
                sizes[name] = f"0 if {tensor.name} is None else {tensor.name}.shape[{axis}]"
            else:
                sizes[name] = f"{tensor.name}_shape[{axis}]"
        scalars = {each.name for each in self.entry.scalars} - set(self.signature.parameters)
        computed = {name: each for name, each in defaults.items() if name in scalars}
        return sizes | dict(self.entry.derived) | computed

    @property
    def limits(self) -> tuple[Limit, ...]:
        return self.signature.limits + self.entry.limits

    @property
    def scalar_defaults(self) -> dict[str, str]:
        defaults = self.signature.defaults
        return {name: defaults[name] for name in self.signature.parameters if name in defaults}

    @property
    def schema(self) -> str:
        """An operator cannot return None, so several results are a list of those that exist."""
        parameters = schema_parameters(self.parameters, optional=self.scalar_defaults)
        return f"({parameters}) -> {('()', 'Tensor', 'Tensor[]')[min(len(self.results), 2)]}"


def _example_of(choice: Choice) -> object:
    if isinstance(choice, TypeOf):
        return choice.dtypes[0]
    if isinstance(choice, Named):
        return choice.example
    return choice.most if isinstance(choice, SizeOf) else choice.values[0]
