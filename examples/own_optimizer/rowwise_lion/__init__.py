"""`RowwiseLion(bags, lr=...)` is a fused optimizer like any of kernelgen's own."""

from kernelgen import optim
from rowwise_lion import rule

RowwiseLion = optim.from_spec(rule.RowwiseLion)
