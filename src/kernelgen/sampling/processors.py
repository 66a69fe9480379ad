"""Makes a logit processor's spec into torch operators, and its arguments into theirs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, TypeAlias

import torch
from torch import Tensor

from kernelgen.genscript.faults import FaultCodes
from kernelgen.genscript.operators.sampling.processing import Processing, built_in_processing
from kernelgen.genscript.rules.expressions import Value
from kernelgen.genscript.rules.logit_spec import Holds, Parameter
from kernelgen.runtime.checks import integer
from kernelgen.runtime.conform import check_tensor
from kernelgen.runtime.functions import Function
from kernelgen.sampling import fallback
from kernelgen.sampling.settings import real

# A row for each row of logits, padded with -1, or one list for all.
TokenList: TypeAlias = Tensor | Sequence[int] | None
# Such a list with a number for each entry, or a dict for all rows.
SparseInput: TypeAlias = tuple[Tensor, Tensor] | Mapping[int, float] | None


class _Functions:
    def __init__(self, processing: Processing) -> None:
        parameters = processing.processor.parameters
        self.own = [each for each in parameters if each.is_own]
        self.built_in = [each for each in parameters if not each.is_own]
        self.fault_codes = processing.fault_codes
        in_torch = partial(fallback.processed_draw, processing)
        self.draw = Function(processing.draw, fallback=in_torch)
        self.quiet_draw = Function(processing.quiet_draw, fallback=in_torch)


_registered: dict[str, _Functions] = {}


def _register(processing: Processing) -> _Functions:
    if processing.name not in _registered:
        _registered[processing.name] = _Functions(processing)
    return _registered[processing.name]


def processors_fault_codes() -> list[type[FaultCodes]]:
    return [each.fault_codes for each in list(_registered.values())]


class LogitProcessor:
    """A spec, with the arguments that it has been given so far. Calling it gives it more."""

    def __init__(
        self, spec: Callable[..., Any] | None, functions: _Functions, arguments: dict[str, Any]
    ) -> None:
        self.spec, self.functions, self.arguments = spec, functions, arguments

    def __call__(self, /, *values: Any, **arguments: Any) -> Any:
        assert self.spec is not None
        if values and isinstance(values[0], Value):  # another spec calls it, and takes in its graph
            return self.spec(*values, **arguments)
        names = [each.name for each in self.functions.own]
        if values:
            raise TypeError(f"{self.spec.__name__} takes {names} by name; sample passes the logits")
        for name in arguments:
            if name not in names:
                raise TypeError(f"{self.spec.__name__} has no parameter {name!r}; it has {names}")
        return LogitProcessor(self.spec, self.functions, {**self.arguments, **arguments})

    def add_arguments(self, call: dict[str, Any], built_in: Mapping[str, Any]) -> None:
        for each in self.functions.built_in:
            _add(call, each, built_in[each.name])
        for each in self.functions.own:
            if each.name not in self.arguments:
                raise TypeError(f"the processor needs its {each.name}: call it with {each.name}=")
            _add(call, each, self.arguments[each.name])


BUILT_IN = LogitProcessor(None, _register(built_in_processing()), {})


def logit_processor(function: Callable[..., Any]) -> LogitProcessor:
    """Turn a function of one logit into a `processor` for `sample`, on every backend.

    Its operators are registered now, so that a compiler or a loader finds them.
    """
    processing = Processing.of(function)
    declared = list(inspect.signature(function).parameters.values())[1:]
    defaults = {each.name: each.default for each in declared if each.default is not each.empty}
    processor = LogitProcessor(function, _register(processing), defaults)
    update_wrapper(processor, function, updated=())
    vars(processor)["__sampling_operator__"] = processing.operator  # for `kernelgen build --spec`
    return processor


def _add(call: dict[str, Any], parameter: Parameter, given: Any) -> None:
    name, argument, holds = parameter.name, parameter.argument, parameter.holds
    logits = call["values"]
    if holds is Holds.SETTING:
        if given is None:
            raise TypeError(f"{name} must be a number or a tensor, got None")
        call[argument], call[f"shared_{argument}"] = real(name, given, logits, 0.0)
    elif holds is Holds.COUNTS:
        call[argument] = _rows_of(name, given, logits, torch.int64)
    elif holds is Holds.SPARSE:
        call[argument], call[f"{argument}_values"] = _sparse(name, given, logits)
    elif holds is Holds.INTEGER:
        call[argument] = given if isinstance(given, int) else integer(name, given)
    else:
        if given is not None or holds is not Holds.BITMASK:
            check_tensor(given, name, rank=1 if holds is Holds.COLUMNS else 2)
        call[argument] = given


def _rows_of(name: str, given: Any, logits: Tensor, dtype: torch.dtype) -> Tensor | None:
    """One list serves every row."""
    if given is None:
        return None
    if not isinstance(given, Tensor):
        if not isinstance(given, list | tuple | range):
            raise TypeError(f"{name} must be a tensor or a list, got {type(given).__name__}")
        if not dtype.is_floating_point:
            given = [integer(f"each token in the list {name}", each) for each in given]
        given = torch.tensor(given, dtype=dtype, device=logits.device)
    rows: Tensor = given.expand(logits.shape[0], -1) if given.dim() == 1 else given
    return rows


def _sparse(name: str, given: Any, logits: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if given is None:
        return None, None
    if isinstance(given, Mapping):
        given = list(given.keys()), list(given.values())
    elif not (isinstance(given, tuple | list) and len(given) == 2) or any(x is None for x in given):
        raise TypeError(f"{name} must be a dict or (tokens, values), got {type(given).__name__}")
    values = _rows_of(f"{name}_values", given[1], logits, torch.float32)
    assert values is not None
    return _rows_of(name, given[0], logits, torch.int64), values.float()
