"""Makes a signature into a torch function: eager, traced and, given a backward, differentiable."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgen.genscript.signatures import Signature
from kernelgen.runtime.dispatch import Dispatcher, Values, getter
from kernelgen.runtime.operators import (
    SIGNATURES,
    define_differentiable_operator,
    define_operator,
    last_failure,
)
from kernelgen.runtime.shapes import Arguments
from kernelgen.runtime.streams import keep_for_this_stream
from kernelgen.torch_compat.tracing import in_forward_mode, is_tracing

# Takes `wanted`, the names of the inputs that need a gradient, then by name the call's arguments
# and each result's gradient as `d_<result>`, which may be None. Gives gradients by input name.
Backward = Callable[..., Mapping[str, Tensor | None]]


class Function(Dispatcher):
    """One function over every variant and backend. It registers the operator `kernelgen::<name>`.

    Without `backward` its results have no gradient, and if it writes to an input it refuses a call
    that would need one. With `backward` it saves its inputs, and the results named in `saved`,
    which `backward` gets by name. The results named in `constant` have no gradient.
    """

    def __init__(
        self,
        signature: Signature,
        backward: Backward | None = None,
        fallback: Callable[..., None] | None = None,
        saved: Sequence[str] = (),
        constant: Sequence[str] = (),
    ) -> None:
        super().__init__(signature, fallback)
        example, self._backward = signature.example, backward
        self._tensors = tuple(tensor.name for tensor in example.inputs)
        self._saved, self._constant = saved, constant
        self._tensors_in = getter(self._tensors)
        self._minds_gradients = bool(backward or example.written)
        self._flags = tuple(result.flag for result in signature.results)
        self._gives_list = len(self._flags) > 1
        forms = (example.schema, self._run_operator, self._fake_operator)
        self._operator = define_operator(signature.name, *forms)
        SIGNATURES[signature.name] = SIGNATURES[f"{signature.name}_trained"] = signature
        if backward:
            # Autograd registration adds overhead to each call, so inference has its own operator.
            self._trained_operator = define_differentiable_operator(
                f"{signature.name}_trained", *forms, self.save_inputs, self._operator_gradients
            )

    def call(self, **arguments: Any) -> Any:
        if is_tracing():
            return self._trace(arguments)
        # Autograd refuses a tangent that it is shown. A direct call would drop it.
        if self._minds_gradients and (
            wants_gradient(self._tensors_in(arguments)) or (self._backward and in_forward_mode())
        ):
            self._require_backward()
            apply: Any = _Recorded.apply
            return apply(self, *self.in_order(arguments))
        return self.run(self.in_order(arguments))

    def save_inputs(self, ctx: Any, inputs: Values, output: Any) -> None:
        ctx.settings = self.by_name(inputs)
        tensors = [ctx.settings.pop(name) for name in self._tensors]
        if self._saved or self._constant:
            present = (
                [each for each in output if each is not None] if self._gives_list else [output]
            )
            names = (result.name for result in self.signature.results)
            results = dict(zip(names, self._with_absent(present, ctx.settings), strict=True))
            tensors += [results[name] for name in self._saved]
            ctx.mark_non_differentiable(*[results[name] for name in self._constant])
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def gradients(
        self, ctx: Any, needs: Sequence[bool], incoming: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """For each parameter. `needs` says which want one, and `incoming` has each result's."""
        assert self._backward is not None
        tensors = dict(zip((*self._tensors, *self._saved), ctx.saved_tensors, strict=True))
        if not is_tracing():
            kept = [each for each in tensors.values() if each is not None]
            if kept[0].is_cuda:
                keep_for_this_stream(kept, kept[0].device)
        wanted = {name for name, is_needed in self.by_name(needs).items() if is_needed}
        results = zip(self.signature.results, incoming, strict=True)
        d_results = {f"d_{result.name}": gradient for result, gradient in results}
        found = self._backward(wanted, **tensors, **ctx.settings, **d_results)
        return [found[name] if name in wanted else None for name in self.signature.parameters]

    def _require_backward(self) -> None:
        if self._backward is None:
            raise RuntimeError("an update in place has no gradient: call it under torch.no_grad()")

    def _trace(self, arguments: Arguments) -> Any:
        operator = self._operator
        if self._minds_gradients and wants_gradient(arguments.values()):
            self._require_backward()
            operator = self._trained_operator
        results: Any = operator(**arguments)
        return self._with_absent(results, arguments) if self._gives_list else results

    def _with_absent(self, present: Sequence[Any], arguments: Arguments) -> tuple[Any, ...]:
        """An operator lists only the results that were asked for. The others become None."""
        rest = list(present)
        results = [rest.pop(0) if not flag or arguments[flag] else None for flag in self._flags]
        return tuple(results)

    def _run_operator(self, *values: object) -> object:
        try:
            results = self.run(values)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            last_failure.keep(error)
            raise
        return [each for each in results if each is not None] if self._gives_list else results

    def _fake_operator(self, *values: object) -> object:
        results = self.fake(self.by_name(values))
        return results if self._gives_list else results[0]

    def _operator_gradients(self, ctx: Any, incoming: Any) -> Any:
        @once_differentiable
        def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
            return tuple(self.gradients(ctx, ctx.needs_input_grad, incoming))

        listed = incoming if self._gives_list else [incoming]
        return backward(ctx, *self._with_absent(listed, ctx.settings))


class _Recorded(torch.autograd.Function):
    """An eager call that needs a gradient. The `Function` comes before its arguments."""

    @staticmethod
    def forward(ctx: Any, function: Function, *values: object) -> Any:
        results = function.run(values)
        ctx.function = function
        function.save_inputs(ctx, values, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        # A second derivative must raise even if `incoming` is constant, since the inputs are not.
        inputs = torch.empty(0, requires_grad=True) if torch.is_grad_enabled() else None
        return _recorded_gradients(ctx, inputs, *incoming)


@once_differentiable
def _recorded_gradients(ctx: Any, _: Tensor | None, *incoming: Tensor | None) -> tuple[Any, ...]:
    return None, *ctx.function.gradients(ctx, ctx.needs_input_grad[1:], incoming)


def wants_gradient(tensors: Iterable[object]) -> bool:
    """Whether autograd would record a call of these. What is no tensor is left to the checks."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False
