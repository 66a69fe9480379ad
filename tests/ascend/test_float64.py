"""torch_npu takes float64 in only a few operations, and an optimizer's settings are float64."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelgen import EmbeddingBags, Table, optim

WRITES = {"copy_", "fill_", "zero_", "zeros"}
ALLOCATIONS = {"empty", "empty_like", "new_empty"}


class Float64Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        dtypes = {getattr(each, "dtype", None) for each in tree_leaves((arguments, result))}
        if torch.float64 in dtypes and not operation.is_view:
            self.names.add(operation.overloadpacket.__name__)
        return result


def test_settings_reach_the_device_through_what_torch_npu_has():
    bags = EmbeddingBags([Table(4, 8), Table(4, 8)])
    with Float64Operations() as seen:
        optimizer = optim.SGD(bags, lr=0.1, per_table={1: {"lr": torch.tensor(0.25)}})
        optimizer.param_groups[0]["lr"] = 1 / 3
        for group in optimizer.updater.groups:
            group.copy_tensors()
    column = [each.name for each in optimizer.rule.settings].index("lr")
    assert optimizer.updater.state.numbers[:, column].tolist() == [1 / 3, 0.25]
    assert seen.names <= WRITES | ALLOCATIONS
