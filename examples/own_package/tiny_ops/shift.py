"""A token reads its neighbour, which no row operator can. So the kernels are in templates/."""

import torch

from kernelgen import operators
from kernelgen.operators import FLOATS, FP32, Access, DType, Entry, Scalar, Tensor, TypeOf


@operators.define(dtype=TypeOf("x", FLOATS))
def shift_tokens(dtype: DType) -> tuple[Entry, Entry]:
    """Mixes each token with the one before it."""
    shape = ("batch", "tokens", "width")
    x, share = Tensor("x", dtype, shape), Scalar("share", FP32)
    y, d_x = (Tensor(name, dtype, shape, Access.OUTPUT) for name in ("y", "d_x"))
    return (
        Entry("forward", "Mix in `share` of the token before.", (x, share, y)),
        Entry("backward", "The gradient of x.", (x, share, Tensor("d_y", dtype, shape), d_x)),
    )


def shift(x: torch.Tensor, share: float = 0.5) -> torch.Tensor:
    """For `[batch, tokens, width]`. The first token has zeros before it."""
    mixed: torch.Tensor = shift_tokens(x, share)
    return mixed
