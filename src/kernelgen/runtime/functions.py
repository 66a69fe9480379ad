"""Makes a signature into a torch function: eager, traced and, given a backward, differentiable."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from kernelgen.genscript.signatures import Signature
from kernelgen.runtime.dispatch import Dispatcher
from kernelgen.runtime.operators import define_differentiable_operator, define_operator
from kernelgen.runtime.shapes import check_ranks
from kernelgen.torch_compat.autograd import any_requires_grad
from kernelgen.torch_compat.tracing import is_tracing

# Takes `wanted`, the names of the inputs that need a gradient, then by name the call's arguments
# and each result's gradient as `d_<result>`, which may be None. Gives gradients by input name.
Backward = Callable[..., Mapping[str, Tensor | None]]


class Function(Dispatcher):
    """Call it with every parameter of the signature, by name.

    Without `backward` its results have no gradient, and if it writes to an input it refuses a call
    that would need one. With `backward` it saves only its inputs.
    """

    def __init__(
        self,
        signature: Signature,
        backward: Backward | None = None,
        fallback: Callable[..., None] | None = None,
    ) -> None:
        super().__init__(signature, fallback)
        self._backward, self._names = backward, signature.parameters
        self._flags = tuple(result.flag for result in signature.results)
        self._tensors = tuple(tensor.name for tensor in signature.example.inputs)
        self._minds_gradients = bool(backward or signature.example.written)
        schema, name = signature.example.schema, signature.name
        self._operator = define_operator(name, schema, self._run_operator, self._fake_operator)
        if backward:
            # Autograd registration adds overhead to each call, so inference has its own operator.
            self._trained = define_differentiable_operator(
                f"{name}_trained",
                schema,
                self._run_operator,
                self._fake_operator,
                self.save_inputs,
                self._operator_gradients,
            )

    def __call__(self, **arguments: Any) -> Any:
        if is_tracing():
            return self._trace(arguments)
        is_recorded = self._minds_gradients and torch.is_grad_enabled()
        if not (is_recorded and any_requires_grad(*arguments.values())):
            return self.run(arguments)
        self._require_backward()
        apply: Any = _Differentiated.apply
        return apply(self, *[arguments[name] for name in self._names])

    def _require_backward(self) -> None:
        if self._backward is None:
            raise RuntimeError("an update in place has no gradient: call it under torch.no_grad()")

    def _trace(self, arguments: dict[str, Any]) -> Any:
        values, operator = [arguments[name] for name in self._names], self._operator
        if not all(isinstance(arguments[name], Tensor | None) for name in self._tensors):
            check_ranks(self.signature, arguments)  # The dispatcher's own error is obscure.
        if self._minds_gradients and wants_gradient(*values):
            self._require_backward()
            operator = self._trained
        results = operator(*values)
        return results if len(self._flags) == 1 else self._with_absent(results, arguments)

    def _with_absent(self, present: Sequence[Any], arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """An operator lists only the results that were asked for. The others become None."""
        remaining = list(present)
        return tuple([remaining.pop(0) if not x or arguments[x] else None for x in self._flags])

    def _run_operator(self, *values: object) -> object:
        results = self.run(dict(zip(self._names, values, strict=True)))
        return results if len(self._flags) == 1 else [x for x in results if x is not None]

    def _fake_operator(self, *values: object) -> object:
        results = self.fake(dict(zip(self._names, values, strict=True)))
        return results[0] if len(self._flags) == 1 else results

    def save_inputs(self, ctx: Any, inputs: Sequence[object], output: object = None) -> None:
        ctx.settings = dict(zip(self._names, inputs, strict=True))
        ctx.save_for_backward(*[ctx.settings.pop(name) for name in self._tensors])

    def gradients(
        self, ctx: Any, needs: Sequence[bool], incoming: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """For each parameter. `needs` says which want one, and `incoming` has each result's."""
        assert self._backward is not None
        tensors = dict(zip(self._tensors, ctx.saved_tensors, strict=True))
        if not is_tracing():
            _keep_for_this_stream([each for each in tensors.values() if each is not None])
        wanted = {name for name, is_needed in zip(self._names, needs, strict=True) if is_needed}
        names = [f"d_{result.name}" for result in self.signature.results]
        d_results = dict(zip(names, incoming, strict=True))
        found = self._backward(wanted, **tensors, **ctx.settings, **d_results)
        return [found[name] if name in wanted else None for name in self._names]

    def _operator_gradients(self, ctx: Any, incoming: Any) -> Any:
        incoming = [incoming] if len(self._flags) == 1 else incoming

        @once_differentiable
        def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
            return tuple(self.gradients(ctx, ctx.needs_input_grad, incoming))

        return backward(ctx, *self._with_absent(incoming, ctx.settings))


class _Differentiated(torch.autograd.Function):
    """An eager call of a `Function`, which comes before its arguments."""

    @staticmethod
    def forward(ctx: Any, function: Function, *values: object) -> Any:
        results = function.run(dict(zip(function.signature.parameters, values, strict=True)))
        ctx.function = function
        function.save_inputs(ctx, values)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.function.gradients(ctx, ctx.needs_input_grad[1:], incoming)


def wants_gradient(*values: object) -> bool:
    if is_compiling():  # Dynamo cannot follow the quicker way.
        tracked = [each.requires_grad for each in values if isinstance(each, Tensor)]
        return torch.is_grad_enabled() and any(tracked)
    return torch.is_grad_enabled() and any_requires_grad(*values)


def _keep_for_this_stream(saved: Sequence[Tensor]) -> None:
    """Autograd frees saved tensors once backward is queued, and another stream may own them."""
    if saved[0].is_cuda:
        stream = torch.cuda.current_stream(saved[0].device)
        for tensor in saved:
            tensor.record_stream(stream)
