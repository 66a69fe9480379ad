"""Keeps from the kernels those subclasses of `Tensor` whose address is null."""

from torch import Tensor
from torch.nn import Parameter

from kernelgen.torch_compat.tracing import is_tracing


def refuse_wrapper(value: object, name: str) -> None:
    if type(value) in (Tensor, Parameter) or not isinstance(value, Tensor) or is_tracing():
        return
    if not value.is_meta and value.numel() and not value.data_ptr():
        raise TypeError(
            f"{name} is a {type(value).__name__} with no memory of its own, so a kernel cannot "
            "reach its values. Pass a plain tensor, as from to_local(), full_tensor() or values()"
        )
