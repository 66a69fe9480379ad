"""Makes a row operator's spec into a function of tensors with any leading shape."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgen.genscript.faults import FaultCodes
from kernelgen.genscript.operators.rowwise import INPUT_TYPES, RowOperator
from kernelgen.genscript.rules.expressions import Value
from kernelgen.genscript.rules.model import Switch
from kernelgen.genscript.rules.row_spec import Role, RowSpec
from kernelgen.runtime.checks import check_any
from kernelgen.runtime.conform import check_tensor, no_address
from kernelgen.runtime.devices import backend_for
from kernelgen.runtime.dispatch import monitor_for
from kernelgen.runtime.functions import Function
from kernelgen.runtime.loader import load, torch_dtype
from kernelgen.runtime.row_calls import EagerCall, entry_point
from kernelgen.runtime.shapes import Arguments, Shapes, choose_variant
from kernelgen.torch_compat.tracing import is_tracing

_TYPES = tuple(map(torch_dtype, INPUT_TYPES))
_registered: dict[str, "_FormFunction"] = {}


def row_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every form's operators are registered now, so that a compiler or a loader finds them."""
    spec = RowSpec(function)
    forms = {key: _register(RowOperator.of(spec, key)) for key in spec.forms}
    switches, optional, first = spec.switches, spec.optional, next(iter(spec.inputs))

    def form_of(arguments: Arguments) -> _FormFunction:
        key = [_chosen(name, arguments[name], values) for name, values in switches.items()]
        key += [arguments[name] is None for name in optional]
        return forms[tuple(key)]

    def run(arguments: Arguments) -> Any:
        if isinstance(arguments[first], Value):  # another spec calls it, and takes in its graph
            bound = inspect.BoundArguments(inspect.signature(function), dict(arguments))
            return function(*bound.args, **bound.kwargs)
        return form_of(arguments).call(arguments)

    call = entry_point(spec, run, lambda arguments: form_of(arguments).bind_eager(arguments))
    vars(call).update(__row_spec__=spec, __row_operators__=[f.operator for f in forms.values()])
    return call


def check() -> None:
    """Wait for the devices, and raise if one of this thread's calls broke a `spec.require`."""
    for form in list(_registered.values()):
        if codes := form.operator.fault_codes:
            monitor_for(codes).check()


def _chosen(name: str, value: Any, values: tuple[Any, ...]) -> Any:
    is_member = isinstance(value, type(values[0]))
    return value if is_member else Switch(name, values[0]).set_to(value).value


def _register(operator: RowOperator) -> "_FormFunction":
    """A spec that is defined again with other mathematics, as in a notebook, gets a new name."""
    stem, copies = operator.name, 1
    while operator.name in _registered and _registered[operator.name].operator != operator:
        copies += 1
        operator = replace(operator, name=f"{stem}_{copies}")
    if operator.name not in _registered:
        _registered[operator.name] = _FormFunction(operator)
    return _registered[operator.name]


class _FormFunction:
    def __init__(self, operator: RowOperator) -> None:
        self.operator, form = operator, operator.form
        self._inputs = [(each.name, each.argument, each.role) for each in form.inputs]
        self._has_elements = [each.role is Role.ROWS for each in form.outputs]
        self._gives_one = len(operator.forward.results) == 1
        self._returns_tuple = form.returns_tuple
        saved = ["saved"] * bool(form.saved)
        constant = [each.argument for each in form.outputs if not each.has_gradient]
        backward = self._gradients if form.backward else None
        self._forward = Function(operator.forward, backward, saved=saved, constant=constant + saved)
        self._backward = Function(operator.backward) if form.backward else None

    def call(self, arguments: Arguments) -> Any:
        found = self._forward.call(**self._flattened(arguments))
        found = (found,) if self._gives_one else found
        shape = arguments[self._inputs[0][0]].shape
        results = [
            found[index] if len(shape) == 2 else found[index].view(shape if whole else shape[:-1])
            for index, whole in enumerate(self._has_elements)
        ]
        return tuple(results) if self._returns_tuple else results[0]

    def bind_eager(self, arguments: Arguments) -> EagerCall | None:
        """For every call with these types, on this device. A Triton backend has none."""
        signature, flat = self.operator.forward, self._flattened(arguments)
        variant = choose_variant(signature, flat)
        shapes = Shapes(signature.call_of(variant), flat)
        shapes.checked_inputs()  # A mistake should not have to wait for a compiler.
        if not variant.is_compiled(backend_for(shapes.device)):
            return None
        faults = monitor_for(signature.faults or FaultCodes)
        binding = load(variant, shapes.device)
        call = binding.bind_eager(shapes.device, faults, self._any_gradients)
        return EagerCall(call, [name for name, _, _ in self._inputs])

    def _flattened(self, arguments: Arguments) -> dict[str, Any]:
        """Kernels take matrices. A tensor whose rows are evenly spaced becomes one with no copy."""
        name = self._inputs[0][0]
        first = arguments[name]
        check_tensor(first, name)
        shape = first.shape
        if not shape:
            raise ValueError(f"{name} must have shape [..., width], got []")
        leading, width, is_matrix = shape[:-1], shape[-1], len(shape) == 2
        rows, flat = math.prod(leading), {}
        for name, argument, role in self._inputs:
            value = arguments[name]
            if role is Role.ROWS:
                _check(value, name, first, shape)
                value = value if is_matrix else value.reshape(rows, width)
            elif role is Role.PER_ROW:
                _check(value, name, first, leading)
                value = value if is_matrix else value.reshape(rows)
            elif role is Role.COLUMNS:
                _check(value, name, first, (width,))
            else:
                value = _number(value, name, role)
            flat[argument] = value
        return flat

    def _any_gradients(self, ctx: Any, *incoming: Tensor | None) -> Any:
        """The backward of an eager call, where the binding's own does not apply."""

        @once_differentiable
        def backward(ctx: Any, _: Tensor | None, *incoming: Tensor | None) -> tuple[Any, ...]:
            flat = [
                d if d is None else d.reshape((-1, ctx.shape[-1]) if whole else -1)
                for d, whole in zip(incoming, self._has_elements, strict=True)
            ]
            flat += [None] * bool(self.operator.form.saved)
            found = self._forward.gradients(ctx, ctx.needs_input_grad, flat)
            shapes = {Role.ROWS: ctx.shape, Role.PER_ROW: ctx.shape[:-1]}
            return tuple(
                d.view(shapes[role]) if d is not None and role in shapes else d
                for d, (_, _, role) in zip(found, self._inputs, strict=True)
            )

        # A second derivative must raise even if `incoming` is constant, since the inputs are not.
        return backward(ctx, torch.empty(0, requires_grad=True), *incoming)

    def _gradients(self, wanted: set[str], **given: Any) -> dict[str, Tensor | None]:
        form, signature = self.operator.form, self.operator.backward
        gradients: dict[str, Tensor | None] = dict.fromkeys(wanted)
        names = [each.argument for each in form.differentiable]
        if self._backward is None or wanted.isdisjoint(names):
            return gradients
        for name, result in zip(names, signature.results, strict=True):
            given[result.flag] = name in wanted
        first = given[form.inputs[0].argument]
        for output in form.outputs:
            given[output.used_flag] = int(given[f"d_{output.argument}"] is not None)
            if output.has_gradient and not given[output.used_flag]:
                types = {name: _TYPES.index(given[name].dtype) for name in signature.choices}
                variant = self.operator.variant(**{n: INPUT_TYPES[at] for n, at in types.items()})
                zero = first.new_zeros((), dtype=torch_dtype(variant.type_of(output)))
                shape = first.shape if output.role is Role.ROWS else first.shape[:1]
                given[f"d_{output.argument}"] = zero.expand(shape)
        found = self._backward.call(**{name: given[name] for name in signature.parameters})
        return gradients | dict(zip(names, found if len(names) > 1 else [found], strict=True))


def _check(tensor: Any, name: str, first: Tensor, shape: tuple[int, ...]) -> None:
    """The binding checks too, but it knows neither the leading shape nor the spec's own names."""
    if not (
        isinstance(tensor, Tensor)
        and tensor.shape == shape
        and tensor.dtype in _TYPES
        and tensor.device == first.device
    ):
        check_tensor(tensor, name)
        check_any(tensor, name, _TYPES, first.device, shape, strided=True)
    if not (is_tracing() or tensor.is_meta or tensor.data_ptr()):
        no_address(tensor, name)


def _number(value: Any, name: str, role: Role) -> Any:
    if role is Role.FLOAT:
        if isinstance(value, (float, int, Real, torch.SymFloat, torch.SymInt)):
            return float(value)
    elif isinstance(value, (int, torch.SymInt)):
        return value
    elif isinstance(value, Integral):
        return int(value)
    raise TypeError(f"{name} must be a Python {role.name.lower()}, got {type(value).__name__}")
