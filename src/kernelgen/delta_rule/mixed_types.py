"""Lets the vectors of one call differ in type, although a kernel takes only one."""

from torch import Tensor

from kernelgen.genscript.dtypes import FLOATS
from kernelgen.runtime.conform import check_tensor
from kernelgen.runtime.loader import torch_dtype

_FLOATS = tuple(map(torch_dtype, FLOATS))


def differ(first: Tensor, second: Tensor, third: Tensor) -> bool:
    """What is no tensor is left to the kernel's checks."""
    try:
        return not (first.dtype is second.dtype is third.dtype)
    except AttributeError:
        return False


def in_fp32(**vectors: Tensor) -> dict[str, Tensor]:
    """fp32 is the only type that holds any two of the three exactly."""
    for name, tensor in vectors.items():
        check_tensor(tensor, name)
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must be {' or '.join(map(str, _FLOATS))}, got {tensor.dtype}")
    return {name: tensor.float() for name, tensor in vectors.items()}
