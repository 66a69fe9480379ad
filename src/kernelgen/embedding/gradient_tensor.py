"""The `.grad` of a fused table: a tensor whose operators act on a `TableGradient`.

Clearing, scaling, norms and clipping never visit an untouched row. Any other operator is given the
dense gradient, so its result is right, at the cost of the table's size.
"""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from kernelgen.embedding.table_gradient import TableGradient, norms, overflows, scale, unscale
from kernelgen.torch_compat.amp import UNSCALE
from kernelgen.torch_compat.subclasses import WrapperTensor, is_pure, tree_map_only
from kernelgen.torch_compat.tracing import never_compiled

_ZERO_PRESERVING = ("clamp_", "clamp_min_", "clamp_max_", "nan_to_num_", "neg_", "sign_")


class GradientTensor(WrapperTensor):
    value: TableGradient

    @classmethod
    def of(cls, value: TableGradient) -> "GradientTensor":
        store = value.kernels.store
        table = store.tables[value.index]
        tensor = cls.of_shape((getattr(table, "rows", 0), table.dim), torch.float32, store.device)
        tensor.value = value
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch's would swap a storage that nothing reads."""
        if not (isinstance(values, GradientTensor) and values.value is self.value):
            self.copy_(values)

    def to_dense(self, *_: Any, **__: Any) -> Tensor:
        return self.value.copy().dense("to_dense()")

    def numpy(self, *, force: bool = False) -> Any:
        return self.value.dense("numpy()").numpy(force=force)

    def data_ptr(self) -> int:
        return self.value.dense("data_ptr()").data_ptr()

    def share_memory_(self) -> Self:
        """It has no storage to share, and torch would read one."""
        return self

    def tolist(self) -> list[Any]:
        return self.to_dense().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        name = self.value.kernels.store.tables[self.value.index].name
        return f"<the gradient of the fused table {name!r}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.to_dense()

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Any,
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords, name = keywords or {}, operator.overloadpacket.__name__
        if operator.overloadpacket is UNSCALE:
            return _unscale(operator, *arguments)
        if name.startswith("_foreach_"):
            result = _of_each(operator, name.removeprefix("_foreach_"), *arguments, **keywords)
        elif isinstance(arguments[0], cls) and "out" not in keywords:
            result = _of_one(operator, name, *arguments, **keywords)
        else:
            result = NotImplemented
        if result is not NotImplemented:
            return result

        def dense(tensor: GradientTensor) -> Tensor:
            """Reading must not change how the step sums it."""
            return (tensor.value.copy() if is_pure(operator) else tensor.value).dense(operator)

        dense_arguments, dense_keywords = tree_map_only(cls, dense, (arguments, keywords))
        result = operator(*dense_arguments, **dense_keywords)
        return arguments[0] if name.endswith("_") and result is dense_arguments[0] else result


def _of_one(operator: Any, name: str, tensor: GradientTensor, *rest: Any, **options: Any) -> Any:
    if name in ("detach", "alias"):
        return GradientTensor.of(tensor.value)
    if name in ("linalg_vector_norm", "norm"):
        order, dims = (*rest, *(2, None)[len(rest) :])[:2]
        is_whole = not dims and not any(rest[2:]) and options.get("dtype") in (None, torch.float32)
        return (
            norms([tensor.value], order)[0] if is_whole and order and order > 0 else NotImplemented
        )
    if name == "clone":
        return GradientTensor.of(tensor.value.copy())
    if name in ("mul", "div"):
        twin = GradientTensor.of(tensor.value.copy())
        is_scalar = isinstance(rest[0], Real) or rest[0].ndim == 0
        return twin if is_scalar and _change([twin], f"{name}_", rest, options) else NotImplemented
    return tensor if _change([tensor], name, rest, options) else NotImplemented


def _of_each(operator: Any, name: str, tensors: list[Tensor], *rest: Any, **options: Any) -> Any:
    """For a `_foreach` operator, whose list may hold ordinary gradients too."""
    if not isinstance(tensors, list | tuple):
        return NotImplemented
    own = [each for each in tensors if isinstance(each, GradientTensor)]
    others = [each for each in tensors if not isinstance(each, GradientTensor)]
    if (
        name == "norm"
        and (order := rest[0] if rest else 2) > 0
        and not any((*rest[1:], *options.values()))
    ):
        ours = iter(norms([each.value for each in own], order))
        theirs = iter(operator(others, order) if others else ())
        return [next(ours if isinstance(each, GradientTensor) else theirs) for each in tensors]
    if not (own and _change(own, name, rest, options)):
        return NotImplemented
    return operator(others, *rest, **options) if others else None


def _change(
    tensors: list[GradientTensor], name: str, rest: Sequence[Any], options: Mapping[str, Any]
) -> bool:
    """Apply an operator in place, if it leaves zeros as they are. Says whether it did."""
    gradients, device = [each.value for each in tensors], tensors[0].device
    if name == "zero_":
        for gradient in gradients:
            gradient.clear()
        return True
    if name in ("mul_", "div_") and hasattr(rest[0], "full_tensor") and rest[0].numel() == 1:
        rest = [rest[0].full_tensor()]  # under FSDP, clipping's factor is a DTensor
    if name in ("mul_", "div_") and not options and _is_number(rest[0]):
        if isinstance(rest[0], Tensor):
            factor = rest[0].detach().to(device, torch.float32).reshape(())
        else:
            factor = torch.full((), rest[0], dtype=torch.float32, device=device)
        scale(gradients, factor if name == "mul_" else factor.reciprocal())
        return True
    if name in _ZERO_PRESERVING and all(each is None or isinstance(each, Real) for each in rest):
        method: Callable[..., Tensor] = getattr(Tensor, name)
        if method(torch.zeros((), device="cpu"), *rest, **options) == 0:
            for gradient in gradients:
                method(gradient.values(), *rest, **options)
            return True
    return False


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (type(value) is Tensor and value.numel() == 1)


def _unscale(operator: Any, tensors: list[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    gradients = [each.value for each in tensors if isinstance(each, GradientTensor)]
    if others := [each for each in tensors if not isinstance(each, GradientTensor)]:
        operator(others, found, inverse_scale)
    found.clamp_(min=overflows((), gradients, found.device))
    unscale(gradients, inverse_scale.reshape(()))
