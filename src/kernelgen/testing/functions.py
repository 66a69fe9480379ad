"""Draws the calls of a row operator or a hand-written one, from what it declares."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle
from typing import Any

import torch

from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.hand_written import HandWritten
from kernelgen.genscript.rules.row_spec import Key, Role, RowSpec
from kernelgen.genscript.signatures import Call, Option, SizeOf
from kernelgen.genscript.variant import Selection
from kernelgen.runtime.loader import torch_dtype
from kernelgen.testing.calls import Calls
from kernelgen.testing.comparing import Arguments
from kernelgen.testing.subjects import Options, Subject, draw, telling_number

# Between them they reach each way in which a backend deals out rows, with and without a tail.
ROW_SHAPES = ((5, 33), (67, 1), (2, 3, 256), (3, 1031), (2, 40_003))
# Each gives an operator's named sizes in turn, last first. No two in a case are equal.
SIZES = ((5, 3, 2, 4), (1,), (64, 4, 2, 3), (1031, 3, 2, 4), (3, 259, 2, 4), (2, 3, 67, 4))


def row_subject(function: Callable[..., Any], spec: RowSpec, options: Options) -> Subject:
    """Types and forms are independent, so only the first form is tried in every type."""
    first_type, *other_types = options.dtypes
    keys = list(spec.forms)
    tried = [(key, first_type) for key in keys] + [(keys[0], dtype) for dtype in other_types]
    drawn = (_row_call(spec, *each, shape) for each in tried for shape in ROW_SHAPES)
    return Calls(Subject(spec.name), function, options, spec.inputs).add(drawn)


def _row_call(spec: RowSpec, key: Key, dtype: DType, shape: tuple[int, ...]) -> Arguments:
    chosen = dict(zip([*spec.switches, *spec.optional], key, strict=True))
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(spec.function).parameters.items():
        if name in spec.switches or chosen.get(name):
            arguments[name] = chosen[name] if name in spec.switches else None
        elif (role := spec.inputs[name].role) is Role.PER_ROW:
            arguments[name] = draw(shape[:-1], torch.float32)
        elif role.is_tensor:
            arguments[name] = draw(shape if role is Role.ROWS else shape[-1:], torch_dtype(dtype))
        else:
            default = None if parameter.default is parameter.empty else parameter.default
            arguments[name] = telling_number(default, int if role is Role.INT else float)
    return arguments


def hand_written_subject(
    function: Callable[..., Any], declared: HandWritten, options: Options
) -> Subject:
    subject = Subject(declared.name, backends=declared.backends)
    backward = declared.example.entries[1:]
    differentiable = [each.name.removeprefix("d_") for x in backward for each in x.outputs]
    for tensor in declared.forward.inputs:
        if tensor.dtypes[0].is_float and tensor.name not in differentiable:
            subject.not_checked.append(f"a gradient for {tensor.name}, as it declares none")
    if declared.faults:
        subject.not_checked.append("its faults, as only good data is passed")
    subject.variants = list(declared.variants(Selection(()), sizes=[5]))
    written = [each.name for each in declared.forward.written]
    calls = Calls(subject, function, options, differentiable, written)
    return calls.add(_hand_written_calls(declared, options, subject))


def _hand_written_calls(
    declared: HandWritten, options: Options, subject: Subject
) -> Iterator[Arguments]:
    """Every variant gets every set of sizes, and an empty tensor."""
    selection = Selection((), tuple(options.dtypes))
    for variant in declared.variants(selection, sizes=(5, 64)):
        if not variant.is_tuned:
            continue
        call = declared.signatures[0].call_of(variant)
        names = list(call.entry.sizes)
        sets = [dict(zip(names[::-1], cycle(each))) for each in SIZES]
        for turn, sizes in enumerate([*sets, sets[0] | dict.fromkeys(names[:1], 0)]):
            arguments = _hand_written_call(call, variant.choices, sizes, turn)
            scope = {**sizes, **arguments}
            scope |= {name: eval(text, {}, scope) for name, text in call.entry.derived.items()}
            if all(eval(limit.condition, {}, scope) for limit in call.entry.limits):
                yield arguments
            else:
                subject.not_checked.append(f"the sizes {sizes}, which its limits refuse")


def _hand_written_call(
    call: Call, choices: Mapping[str, Any], sizes: dict[str, int], turn: int
) -> Arguments:
    """Odd turns take the other side of each choice that is left to a call."""
    arguments: dict[str, Any] = {}
    for each in call.entry.scalars:
        kind = float if each.dtype.is_float else int
        is_flag = each.dtype is DType.BOOL
        arguments[each.name] = (
            bool(turn % 2) if is_flag else telling_number(1 if kind is float else None, kind)
        )
    tensors = {tensor.name: tensor for tensor in call.inputs}
    for name, choice in call.signature.choices.items():
        if isinstance(choice, Option):
            arguments[choice.name] = choices[name]
        elif isinstance(choice, SizeOf):
            size = tensors[choice.tensor].shape[choice.axis]
            sizes |= {size: choices[name]} if isinstance(size, str) else {}
    scope = {**sizes, **arguments}
    scope |= {name: eval(text, {}, scope) for name, text in call.entry.derived.items()}
    for tensor in call.inputs:
        shape = [eval(str(size), {}, scope) for size in tensor.shape]
        dtype = torch_dtype(tensor.dtypes[turn % len(tensor.dtypes)])
        new = draw([*shape, 2], dtype, below=min(sizes.values(), default=2))[..., 0]
        is_absent = tensor.optional and turn % 3 == 2
        arguments[tensor.name] = (
            None if is_absent else new if tensor.strided and turn % 2 == 0 else new.contiguous()
        )
    return {name: arguments[name] for name in call.signature.parameters}


def plain_subject(function: Callable[..., Any], options: Options) -> Subject:
    name = getattr(function, "__name__", type(function).__name__)
    if not options.cases:
        raise TypeError(
            f"{name} is no spec, so check cannot draw its arguments. Pass cases=[(x, ...), ...]"
        )
    if inspect.isbuiltin(function) or _takes_any(function):
        raise TypeError(f"check needs a Python function that names each parameter, unlike {name}")
    return Calls(Subject(name), function, options).add(())


def _takes_any(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
