"""Row operators: the argument lists and signatures of a traced `@spec.rowwise` function."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

from kernelgen.genscript.arguments import Access, Argument, Entry, Limit, Scalar, Tensor
from kernelgen.genscript.dtypes import BF16, BOOL, FLOATS, FP32, INDICES, INT8, INT64, UINT8, DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes
from kernelgen.genscript.hashing import hash_spec
from kernelgen.genscript.row_operators import BUILT_IN, gated_rms_norm
from kernelgen.genscript.rules.expressions import Rank
from kernelgen.genscript.rules.model import identifier
from kernelgen.genscript.rules.row_spec import Form, Input, Kernel, Key, Output, Role, RowSpec
from kernelgen.genscript.rules.stages import in_order
from kernelgen.genscript.signatures import Result, Signature, TypeOf
from kernelgen.genscript.variant import Operator, Selection, Variant

INPUT_TYPES = (*FLOATS, *INDICES, INT8, UINT8, BOOL)
MAX_WIDTH = 2**30
MAX_COUNTED_WIDTH = 2**24  # `spec.column` is an fp32 number

# What a GPU thread's pieces may take: for the rows that it holds, and with its sums over rows.
_ROW_REGISTERS, _ALL_REGISTERS, _OPERATIONS = 32, 72, 160

_SHAPES = {Role.ROWS: ("rows", "width"), Role.COLUMNS: ("width",), Role.PER_ROW: ("rows",)}


class RequirementCodes(FaultCodes):
    """The base of a form's faults. The position is a row, and the value holds an fp32's bits."""

    @property
    def wording(self) -> str:
        literal = self.message.replace("{", "{{").replace("}", "}}")
        return literal + ", got {real:.8g} in row {position}"


@dataclass(frozen=True)
class RowOperator:
    """One form of a spec, as a torch operator of this name."""

    name: str
    origin: str
    form: Form
    file: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, spec: RowSpec, key: Key) -> "RowOperator":
        """The name follows all that a compiled graph assumes, since torch caches those on disk."""
        form, function = spec.forms[key], spec.function
        origin = ".".join(map(identifier, f"{function.__module__}.{spec.name}".split(".")))
        interface = form.inputs, form.outputs, form.differentiable, len(form.saved)
        name = f"{identifier(spec.name)}_{hash_spec(origin, key, interface)[:8]}"
        return cls(name, origin, form, function.__globals__.get("__file__"))

    @cached_property
    def tensors(self) -> list[Input]:
        return [each for each in self.form.inputs if each.role.is_tensor]

    @cached_property
    def fault_codes(self) -> type[FaultCodes] | None:
        """One for each `spec.require`, from 1."""
        members = {
            f"REQUIREMENT_{code}": (code, each.error, each.message)
            for code, each in enumerate(self.form.forward.requirements, 1)
        }
        new_enum: Any = RequirementCodes
        return new_enum("FaultCode", members) if members else None

    def variant(self, **dtypes: DType) -> "RowKernels":
        return RowKernels(self, tuple(dtypes[each.argument] for each in self.tensors))

    @cached_property
    def forward(self) -> Signature:
        results = [each.argument for each in self.form.outputs] + ["saved"] * bool(self.form.saved)
        return Signature(
            f"rowwise_{self.name}",
            self.variant,
            {each.argument: TypeOf(each.argument, INPUT_TYPES) for each in self.tensors},
            parameters=tuple(each.argument for each in self.form.inputs),
            results=tuple(map(Result, results)),
            faults=self.fault_codes,
        )

    @cached_property
    def backward(self) -> Signature:
        form, forward = self.form, self.forward
        results = [Result(each.gradient, f"{each.gradient}_wanted") for each in form.differentiable]
        parameters = (
            *forward.parameters,
            *(f"d_{each.argument}" for each in form.outputs if each.has_gradient),
            *(each.used_flag for each in form.outputs if each.has_gradient),
            *["saved"] * bool(form.saved),
            *(result.flag for result in results),
        )
        name = f"{forward.name}_backward"
        return replace(
            forward, name=name, parameters=parameters, results=tuple(results), faults=None
        )


@dataclass(frozen=True)
class RowKernels(Variant):
    operator = "rowwise"
    template = "kernels"
    # A narrower row is done before a second round could start, so its forward needs no workspace.
    least_split_width = 2**16

    of: RowOperator
    dtypes: tuple[DType, ...]  # of its tensors

    @property
    def name(self) -> str:
        return "_".join([self.of.name, *map(str, self.dtypes)])

    @property
    def origin(self) -> str:
        return self.of.origin

    @property
    def spec_file(self) -> Path | None:
        return Path(self.of.file).absolute() if self.of.file else None

    @property
    def is_built_in(self) -> bool:
        return self.origin.startswith("kernelgen.genscript.")

    @property
    def form(self) -> Form:
        return self.of.form

    @property
    def fault_codes(self) -> type[FaultCodes] | None:
        return self.of.fault_codes

    @property
    def kernels(self) -> list[tuple[Entry, Kernel]]:
        kernels = filter(None, (self.form.forward, self.form.backward))
        return list(zip(self.entries, kernels, strict=True))

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {getattr(self.of, entry.name): entry.name for entry in self.entries}

    @property
    def lanes(self) -> int:
        """The adjacent columns that a GPU thread takes at once: 16 bytes of a 16-bit type."""
        return 8 if self.dtypes[0].size <= 2 else 4

    def pieces(self, entry: Entry, kernel: Kernel) -> int:
        """How many times `lanes` columns a GPU thread holds.

        More keep more loads in flight and share the cost of a reduction, but each takes registers,
        and a copy of the code.
        """
        held = sum(each.dtypes[0].size for each in entry.tensors if each.name in kernel.rows_read)
        of_rows, of_sums = self.lanes * held // 4, self.lanes * len(kernel.stores_to("columns"))
        most = min(
            _ROW_REGISTERS // max(of_rows, 1),
            _ALL_REGISTERS // max(of_rows + of_sums, 1),
            _OPERATIONS // max(_count_operations(kernel), 1),
        )
        return next((n for n in ((3, 2) if of_sums else (4, 2)) if n <= most), 1)

    def resident_blocks(self, kernel: Kernel) -> int:
        """Of the largest size, on one processor. Two leave a thread half the registers."""
        is_long = 4 * _count_operations(kernel) > _OPERATIONS
        return 1 if is_long or kernel.stores_to("columns") else 2

    @cached_property
    def twins(self) -> dict[Input, Input]:
        """Inputs whose gradient is that of an earlier one, as with the two sides of a sum."""
        stores = self.form.backward.stores if self.form.backward else []
        firsts: dict[object, Input] = {}
        pairs = [
            (each, firsts.setdefault((store.value, store.role, self.type_of(each)), each))
            for each, store in zip(self.form.differentiable, stores, strict=True)
        ]
        return {each: first for each, first in pairs if each is not first}

    def type_of(self, each: Output | Input) -> DType:
        """Of a result, or of an input's gradient."""
        like = each.dtype if isinstance(each, Output) else each
        if isinstance(like, DType):
            return like
        dtype = self.dtypes[self.of.tensors.index(like)]
        return dtype if dtype in FLOATS else FP32

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        form, dtypes = self.form, dict(zip(self.of.tensors, self.dtypes, strict=True))
        inputs: list[Argument] = [
            _read(each.argument, dtypes[each], each.role)
            if each.role.is_tensor
            else Scalar(each.argument, FP32 if each.role is Role.FLOAT else INT64)
            for each in form.inputs
        ]
        results = [
            Tensor(each.argument, self.type_of(each), _SHAPES[each.role], Access.OUTPUT)
            for each in form.outputs
        ]
        saved = [Tensor("saved", FP32, (len(form.saved), "rows"))] * bool(form.saved)
        results += [replace(each, access=Access.OUTPUT) for each in saved]
        results += [FAULT_ARGUMENT] * bool(self.fault_codes)
        most = MAX_COUNTED_WIDTH if form.counts_columns else MAX_WIDTH
        message = f"a row must have 1 to {most:,} elements, got {{width:,}}"
        limits = (Limit(f"0 < width <= {most}", message),)
        doc, arguments = "The results of each row.", (*inputs, *results)
        forward = Entry("forward", doc, arguments, _needs_workspace(form.forward), limits=limits)
        if form.backward is None:
            return (forward,)
        incoming = [
            _read(f"d_{each.argument}", self.type_of(each), each.role)
            for each in form.outputs
            if each.has_gradient
        ]
        flags = [Scalar(each.used_flag, INT64) for each in form.outputs if each.has_gradient]
        gradients = [
            Tensor(each.gradient, self.type_of(each), _SHAPES[each.role], Access.MUTATE, True)
            for each in form.differentiable
        ]
        backward = Entry(
            "backward",
            "The gradients of the inputs. One that is absent is not written.",
            (*inputs, *incoming, *flags, *saved, *gradients),
            workspace=_needs_workspace(form.backward),
            limits=limits,
        )
        return forward, backward


def _count_operations(kernel: Kernel) -> int:
    """Those on each element."""
    values = in_order(store.value for store in kernel.stores)
    return sum(value.rank is Rank.ELEMENT for value in values)


def _needs_workspace(kernel: Kernel) -> bool:
    """For the totals of a row that is split, or for sums over the rows."""
    return bool(kernel.reductions or kernel.stores_to("columns"))


def _read(name: str, dtype: DType, role: Role) -> Tensor:
    return Tensor(name, dtype, _SHAPES[role], strided=role is Role.ROWS, pitched=role is Role.ROWS)


@cache
def _built_in() -> list[tuple[RowSpec, RowOperator]]:
    specs = map(RowSpec, BUILT_IN)
    return [(spec, RowOperator.of(spec, key)) for spec in specs for key in spec.forms]


def variants(selection: Selection) -> Iterator[Variant]:
    """The built-in specs with every input, all of one type. Their only per-row input is a label."""
    for spec, operator in _built_in():
        has_every_input = len(operator.form.inputs) == len(spec.inputs)
        for dtype in selection.weights_dtypes if has_every_input else ():
            types = (INT64 if each.role is Role.PER_ROW else dtype for each in operator.tensors)
            yield RowKernels(operator, tuple(types))


def for_spec(definition: object) -> Operator | None:
    if forms := getattr(definition, "__row_operators__", None):
        named = partial(variant_named, forms=forms)
        return replace(OPERATOR, variants=partial(_usual_variants, forms), variant_named=named)
    return None


def _usual_variants(forms: Sequence[RowOperator], selection: Selection) -> Iterator[Variant]:
    """Every form. Columns may stay fp32, as under autocast, and a row may have a label."""
    for form, dtype in product(forms, selection.weights_dtypes):
        for columns, per_row in product((dtype, FP32), (FP32, INT64)):
            types = {Role.ROWS: dtype, Role.COLUMNS: columns, Role.PER_ROW: per_row}
            yield RowKernels(form, tuple(types[each.role] for each in form.tensors))


def variant_named(name: str, forms: Sequence[RowOperator] = ()) -> Variant:
    """Any of these forms, or else of a built-in spec's, for any types."""
    for operator in forms or [each for _, each in _built_in()]:
        if (rest := name.lower().removeprefix(f"{operator.name.lower()}_")) != name.lower():
            types = tuple(map(DType.parse, rest.split("_")))
            if len(types) == len(operator.tensors) and set(types) <= set(INPUT_TYPES):
                return RowKernels(operator, types)
    raise SpecError(f"{name!r} is no form of a known row operator, with a type for each tensor")


@cache
def _switched_norm() -> Variant:
    """The norm that `switch_transformers` calls for a model in bf16."""
    usual = RowOperator.of(RowSpec(gated_rms_norm), (True, False))  # norm first, with a weight
    return RowKernels(usual, (BF16,) * 3)


OPERATOR = Operator(
    "rowwise",
    "Norms, activations, losses and quantizers over rows, with derived gradients.",
    variants,
    is_prebuilt=lambda variant: variant == _switched_norm(),
    variant_named=variant_named,
    for_spec=for_spec,
)
