"""One operator of each kind that a package can have."""

from kernelgen import optim
from tiny_ops import rules
from tiny_ops.norms import unit_norm
from tiny_ops.shift import shift

Signum = optim.from_spec(rules.Signum)

__all__ = ["Signum", "shift", "unit_norm"]
