"""Works out one call of a signature from its spec alone, with no binding and no compiler.

A binding's rendered function does the same several times sooner. This form serves where there is
none: before a variant is built, under a trace, and in front of a fallback.
"""

from collections.abc import Mapping
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript import arguments as declared
from kernelgen.genscript.signatures import Call, Named, Option, Signature, SizeOf, TypeOf
from kernelgen.runtime.conform import check_tensor, conform
from kernelgen.runtime.loader import torch_dtype

Arguments = Mapping[str, Any]


def check_ranks(signature: Signature, arguments: Arguments) -> None:
    for tensor in signature.example.inputs:
        if arguments[tensor.name] is not None or not tensor.optional:
            check_tensor(arguments[tensor.name], tensor.name, len(tensor.shape))


def choose_variant(signature: Signature, arguments: Arguments) -> Any:
    check_ranks(signature, arguments)
    return signature.variant_for(chosen_by(signature, arguments))


def chosen_by(signature: Signature, arguments: Arguments) -> tuple[object, ...]:
    """What `Signature.variant_for` takes."""
    chosen: dict[str, object] = {}
    for name, choice in signature.choices.items():
        match choice:
            case TypeOf(tensor, dtypes):
                dtype, known = arguments[tensor].dtype, {torch_dtype(each): each for each in dtypes}
                if dtype not in known and not (
                    tensor in signature.converted and dtype.is_floating_point
                ):
                    raise TypeError(f"{tensor} must be {' or '.join(map(str, known))}, got {dtype}")
                chosen[name] = known.get(dtype, dtypes[0])
            case SizeOf(tensor, axis, most, called):
                chosen[name] = size = arguments[tensor].shape[axis]
                if not 1 <= size <= most:
                    raise ValueError(f"the {called} of {tensor} must be 1 to {most}, got {size}")
            case Option(option, values):
                if (value := arguments[option]) not in values:
                    raise ValueError(f"{option} must be one of {values}, got {value!r}")
                chosen[name] = values[values.index(value)]
            case Named(option):
                chosen[name] = arguments[option]
    return tuple(chosen.values())


class Shapes:
    """Holds the arguments of a call and the sizes that they define, which may be symbolic."""

    def __init__(self, call: Call, arguments: Arguments) -> None:
        self.call, self.device = call, arguments[call.inputs[0].name].device
        self.values: dict[str, Any] = {each.name: None for each in call.absent} | dict(arguments)
        self.values |= {f"{each.name}_shape": arguments[each.name].shape for each in call.measured}
        for name, expression in call.sizes.items():
            self.values[name] = self._evaluate(expression)

    def checked_inputs(self) -> dict[str, Any]:
        """The entry's inputs and scalars, checked and converted as for its kernel."""
        call = self.call
        for limit in call.limits:
            if not self._evaluate(limit.condition):
                raise ValueError(self._evaluate(f'f"{limit.message}"'))
        values = {
            x.name: self.values[x.name] for x in call.entry.arguments if x.name in self.values
        }
        for name, expression in call.scalar_defaults.items():
            values[name] = self._evaluate(expression) if values[name] is None else values[name]
        for tensor in call.inputs:
            if values[tensor.name] is not None:
                values[tensor.name] = conform(
                    values[tensor.name],
                    tensor.name,
                    map(torch_dtype, tensor.dtypes),
                    self.device,
                    self._shape(tensor),
                    strided=tensor.strided,
                    written=tensor in call.written,
                    cast=tensor.name in call.signature.converted,
                )
        return values

    def new_results(self) -> dict[str, Tensor | None]:
        results: dict[str, Tensor | None] = {}
        for result, tensor in self.call.results.items():
            results[result.name] = None
            if not result.flag or self.values[result.flag]:
                like = self.values.get(result.like)
                dtype = torch_dtype(tensor.dtypes[0]) if like is None else like.dtype
                shape = self._shape(tensor)
                results[result.name] = torch.empty(shape, dtype=dtype, device=self.device)
        return results

    def _shape(self, tensor: declared.Tensor) -> tuple[int, ...]:
        return tuple(self._evaluate(x) if isinstance(x, str) else x for x in tensor.shape)

    def _evaluate(self, expression: str) -> Any:
        """The expression is a spec's own text, which a binding holds as source."""
        return eval(_compiled(expression), {}, self.values)


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<spec>", "eval")
