"""Makes the ranks succeed or fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from kernelgen.stores.manifest import StoreError

_Result = TypeVar("_Result")


def on_every_rank(action: Callable[[], _Result], group: dist.ProcessGroup | None) -> list[_Result]:
    """Each rank's result. If the action raises on any rank, this raises on all."""
    if group is None or group.size() == 1:
        return [action()]
    outcomes: list[Any] = [None] * group.size()
    try:
        result = action()
    except Exception as error:
        kind = type(error) if isinstance(error, StoreError) else RuntimeError
        dist.all_gather_object(outcomes, (None, kind(f"on rank {group.rank()}, {error}")), group)
        raise
    dist.all_gather_object(outcomes, (result, None), group)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]
