"""Draws through a traced logit processor, and reports log-probabilities."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from kernelgen.genscript.arguments import Access, Argument, Entry, Limit, Scalar, Tensor
from kernelgen.genscript.dtypes import BOOL, FLOATS, FP32, INDICES, INT8, INT32, UINT8, DType
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes
from kernelgen.genscript.hashing import hash_spec
from kernelgen.genscript.logit_processors import built_in
from kernelgen.genscript.operators.sampling.plain import (
    DOC,
    DRAW,
    DRAW_LIMITS,
    DRAWS,
    FILTERS,
    MAX_VOCABULARY,
    MIN_P,
    SHAPE,
    FaultCode,
    row_limits,
    setting,
)
from kernelgen.genscript.rules.logit_spec import Holds, Parameter, Processor, trace
from kernelgen.genscript.rules.model import identifier
from kernelgen.genscript.signatures import Result, Signature, TypeOf
from kernelgen.genscript.variant import Operator, Selection, Variant

MAX_COUNTED_VOCABULARY = 2**24  # `spec.column` is an fp32 number
MAX_LISTED = 2**24  # and so is a count
MAX_ENTRIES = 2**31 - 1  # of all rows' lists
MAX_TOP_COUNT = 1024  # so that the top tokens fit a search's list

_DENSE_TYPES = (*FLOATS, *INDICES, INT8, UINT8, BOOL)
_REPORTS = (
    Tensor("logprobs", FP32, ("draws",), Access.MUTATE, True, doc="of each drawn token"),
    Tensor("top_tokens", INDICES, ("draws", "top_count"), Access.MUTATE, True, doc="or -1"),
    Tensor("top_logprobs", FP32, ("draws", "top_count"), Access.MUTATE, True),
    Tensor("scores", FP32, ("draws", "vocabulary"), Access.MUTATE, True, doc="as drawn from"),
)
_REPORTING = (
    Scalar("top_count", doc="how many of the likeliest tokens to report"),
    Scalar("reports_raw", BOOL, doc="log-probabilities of the logits as they came"),
)
_MIN_P_FIRST = Scalar("min_p_first", BOOL, doc="whether top-p shares out what min-p kept")


def _arguments_of(parameter: Parameter, dtype: DType) -> tuple[Argument, ...]:
    """`dtype` is that of a dense parameter. A list that is absent is empty."""
    name, listed = parameter.argument, ("rows", f"{parameter.argument}_length")
    tokens = Tensor(name, INDICES, listed, optional=True, strided=True, doc="padded with -1")
    match parameter.holds:
        case Holds.ROWS:
            return (Tensor(name, dtype, SHAPE, strided=True, pitched=True),)
        case Holds.COLUMNS:
            return (Tensor(name, dtype, ("vocabulary",)),)
        case Holds.COUNTS:
            return (tokens,)
        case Holds.SPARSE:
            return tokens, Tensor(f"{name}_values", FP32, listed, optional=True, strided=True)
        case Holds.BITMASK:
            shape = ("rows", "(vocabulary + 31) // 32")
            return (Tensor(name, INT32, shape, optional=True, doc="all ones, if it is null"),)
        case Holds.SETTING:
            return setting(name, (FP32,), "rows", "")
        case Holds.INTEGER:
            return (Scalar(name),)


@dataclass(frozen=True)
class Processing:
    """A traced processor, as torch operators of this name."""

    name: str
    origin: str
    processor: Processor
    file: Path = field(compare=False, repr=False)

    @classmethod
    def of(cls, own: Callable[..., Any] | None) -> "Processing":
        """The name follows the mathematics, since torch caches compiled graphs on disk."""
        processor, function = trace(built_in, own), own or built_in
        origin = ".".join(map(identifier, f"{function.__module__}.{function.__name__}".split(".")))
        digest = hash_spec(origin, processor)[:8]
        name = f"{identifier(own.__name__)}_{digest}" if own else "built_in"
        return cls(name, origin, processor, Path(function.__code__.co_filename).absolute())

    @cached_property
    def fault_codes(self) -> type[FaultCodes]:
        """After a plain draw's codes come one for each list, and one for each `spec.require`."""
        found = {code.name: (code.error, code.message) for code in FaultCode}
        for at, each in enumerate(self.processor.lists):
            message = " lists {value} in row {position}, but there are {subject} tokens"
            found[f"BAD_LIST_{at}"] = IndexError, each.name + message
        for at, rule in enumerate(self.processor.requirements):
            text = rule.message.replace("{", "{{").replace("}", "}}")
            found[f"REQUIREMENT_{at}"] = rule.error, text + ", got {real:.8g} in row {position}"
        new_enum: Any = FaultCodes
        members = {name: (code, *found[name]) for code, name in enumerate(found, 1)}
        codes: type[FaultCodes] = new_enum("FaultCode", members)
        return codes

    @property
    def dense(self) -> list[str]:
        return [each.argument for each in self.processor.parameters if each.is_dense]

    def variant(self, values: DType, **dense: DType) -> "ProcessingSampler":
        own = None if self.name == "built_in" else self
        return ProcessingSampler(values, own, tuple(dense[name] for name in self.dense))

    @cached_property
    def operator(self) -> Operator:
        """What the command line builds of a user's processor."""
        return Operator(
            "sampling", DOC, self._usual_variants, lambda _: False, variant_named=self._named
        )

    def _usual_variants(self, selection: Selection) -> Iterator[Variant]:
        for dtype in selection.weights_dtypes:
            for dense in dtype, FP32:
                yield self.variant(dtype, **dict.fromkeys(self.dense, dense))

    def _named(self, name: str) -> Variant:
        stem = f"processing_{self.name}_"
        if name.lower().startswith(stem.lower()):
            values, *dense = map(DType.parse, name[len(stem) :].split("_"))
            if values in FLOATS and len(dense) == len(self.dense) and {*dense} <= {*_DENSE_TYPES}:
                return ProcessingSampler(values, self, tuple(dense))
        raise SpecError(f"{name!r} is not {stem} with a type for the logits and each dense tensor")

    @cached_property
    def draw(self) -> Signature:
        own = [x for each in self.processor.parameters for x in _arguments_of(each, FP32)]
        passed = (*FILTERS, *MIN_P, _MIN_P_FIRST, *DRAWS[2:], *_REPORTING, *own)
        return Signature(
            f"sampling_{self.name}",
            self.variant,
            {"values": TypeOf("values", FLOATS)} | {x: TypeOf(x, _DENSE_TYPES) for x in self.dense},
            parameters=(
                "values",
                *(each.name for each in passed),
                *("gives_valid", "gives_logprobs", "gives_scores"),
            ),
            results=(
                Result("tokens", like="indices"),
                Result("logprobs", "gives_logprobs"),
                Result("top_tokens", "gives_logprobs", like="indices"),
                Result("top_logprobs", "gives_logprobs"),
                Result("scores", "gives_scores"),
                Result("valid", "gives_valid"),
            ),
            converted=("values", *self.dense),
            defaults=DRAW.defaults,
            faults=self.fault_codes,
        )

    @cached_property
    def quiet_draw(self) -> Signature:
        """For a draw with `valid`, which does not raise an earlier one's fault either."""
        return replace(self.draw, name=f"{self.draw.name}_with_valid", faults=None)


@cache
def built_in_processing() -> Processing:
    return Processing.of(None)


@dataclass(frozen=True)
class ProcessingSampler(Variant):
    """Applies a logit processor as it loads the logits, and reports log-probabilities."""

    operator = "sampling"
    template = "processing"

    values: DType
    own: Processing | None = None  # a user's
    dense_types: tuple[DType, ...] = ()

    @property
    def of(self) -> Processing:
        return self.own or built_in_processing()

    @property
    def name(self) -> str:
        return "_".join(["processing", self.of.name, *map(str, (self.values, *self.dense_types))])

    @property
    def origin(self) -> str:
        return self.of.origin

    @property
    def is_built_in(self) -> bool:
        return self.own is None

    @property
    def spec_file(self) -> Path | None:
        return self.own.file if self.own else None

    @property
    def is_selected_by_name(self) -> bool:
        return self.own is not None

    @property
    def processor(self) -> Processor:
        return self.of.processor

    @property
    def fault_codes(self) -> type[FaultCodes]:
        return self.of.fault_codes

    @property
    def own_arguments(self) -> list[Argument]:
        """Those of the processor."""
        types = dict(zip(self.of.dense, self.dense_types, strict=True))
        parameters = self.processor.parameters
        return [x for p in parameters for x in _arguments_of(p, types.get(p.argument, FP32))]

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        logits = Tensor("values", self.values, SHAPE, strided=True, doc="logits")
        arguments = (
            *(logits, *FILTERS, *MIN_P, _MIN_P_FIRST, *DRAWS, *_REPORTS, *_REPORTING),
            *(*self.own_arguments, FAULT_ARGUMENT),
        )
        most = MAX_COUNTED_VOCABULARY if self.processor.counts_columns else MAX_VOCABULARY
        limits = [*row_limits("logits", most), *DRAW_LIMITS]
        limits.append(
            Limit(
                f"0 <= top_count <= {MAX_TOP_COUNT}",
                f"logprobs must be from 0 to {MAX_TOP_COUNT:,}, got {{top_count}}",
            )
        )
        for each in self.processor.lists:
            length, called = f"{each.argument}_length", identifier(each.name)
            message = f"{called} can list up to {MAX_LISTED:,} tokens a row, got {{{length}:,}}"
            limits.append(Limit(f"{length} <= {MAX_LISTED}", message))
        entries = " + ".join(f"{each.argument}_length" for each in self.processor.lists)
        message = f"the lists of tokens can hold up to {MAX_ENTRIES:,} in all, got "
        limits.append(
            Limit(f"rows * ({entries}) <= {MAX_ENTRIES}", f"{message}{{rows * ({entries}):,}}")
        )
        doc = "Process, filter and draw. With `valid`, a draw that fails reports no fault."
        return (Entry("draw", doc, arguments, workspace=True, limits=tuple(limits)),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {self.of.draw: "draw", self.of.quiet_draw: "draw"}
