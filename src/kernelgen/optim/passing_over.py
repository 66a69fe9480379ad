"""Makes torch's optimizers pass over fused tables, so that they can be given `model.parameters()`.

The tables' gradients are hidden while such an optimizer steps. Having passed over them, it does not
clear them either, so `dense.step(); dense.zero_grad(); fused.step()` trains both.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from kernelgen.embedding.recorder import Recorder
from kernelgen.tables.parameter import HostParameter, TableParameter
from kernelgen.tables.placeholder import VirtualParameter
from kernelgen.torch_compat.optimizers import BareOptimizer
from kernelgen.torch_compat.tracing import never_compiled


@cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    BareOptimizer.idle_global_hooks = 1


def _recorders(optimizer: Optimizer) -> set[Recorder]:
    groups = () if isinstance(optimizer, BareOptimizer) else optimizer.param_groups
    kinds = TableParameter, HostParameter, VirtualParameter
    tables = [each for group in groups for each in group["params"] if type(each) in kinds]
    return {keeper for table in tables if isinstance(keeper := table.keeper(), Recorder)}


def _hide(recorders: Iterable[Recorder], is_hidden: bool) -> None:
    for recorder in recorders:
        recorder.is_hidden = is_hidden


@never_compiled  # torch's optimizers break the graph around their step in any case
def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not (recorders := _recorders(optimizer)):
        return None
    if "zero_grad" not in vars(optimizer):
        zero_grad = partial(_zero_grad, weakref.ref(optimizer))
        vars(zero_grad)["__signature__"] = inspect.signature(optimizer.zero_grad)  # for accelerate
        vars(optimizer)["zero_grad"] = zero_grad
    _hide(recorders, True)
    if keywords.get("closure") is not None:
        keywords = keywords | {"closure": partial(_call_closure, keywords["closure"], recorders)}
    elif len(arguments) > 1 and callable(arguments[1]):
        arguments = optimizer, partial(_call_closure, arguments[1], recorders), *arguments[2:]
    return arguments, keywords


@never_compiled
def _call_closure(closure: Callable[[], Any], recorders: set[Recorder]) -> Any:
    """It may clear, make and clip the gradients."""
    _hide(recorders, False)
    loss = closure()
    _hide(recorders, True)
    return loss


@never_compiled
def _after_step(optimizer: Optimizer, arguments: object, keywords: object) -> None:
    for recorder in _recorders(optimizer):
        recorder.is_hidden = False
        recorder.passed_over_by = (*{*recorder.passed_over_by, id(optimizer)},)


@never_compiled
def _zero_grad(reference: Callable[[], Any], *arguments: Any, **keywords: Any) -> None:
    optimizer = reference()
    recorders = _recorders(optimizer)
    try:
        for each in recorders:  # a step that raised has left them all hidden
            each.is_hidden = id(optimizer) in each.passed_over_by
        type(optimizer).zero_grad(optimizer, *arguments, **keywords)
    finally:
        _hide(recorders, False)
