"""Makes torch's optimizers pass over fused tables, so that they can be given `model.parameters()`.

The tables' gradients are hidden while such an optimizer steps. Having passed over them, it does not
clear them either, so `dense.step(); dense.zero_grad(); fused.step()` trains both.
"""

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
from kernelgen.tables.parameter import TableParameter
from kernelgen.torch_compat.optimizers import BareOptimizer


@cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    BareOptimizer.idle_global_hooks = 1


def _recorders(optimizer: Optimizer) -> set[Recorder]:
    if isinstance(optimizer, BareOptimizer):
        return set()
    groups = optimizer.param_groups
    keepers = {p.keeper() for group in groups for p in group["params"] if type(p) is TableParameter}
    return {keeper for keeper in keepers if isinstance(keeper, Recorder)}


def _hide(recorders: Iterable[Recorder], is_hidden: bool) -> None:
    for recorder in recorders:
        recorder.is_hidden = is_hidden


def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not (recorders := _recorders(optimizer)):
        return None
    _hide(recorders, True)
    if keywords.get("closure") is not None:
        keywords = keywords | {"closure": partial(_call_closure, keywords["closure"], recorders)}
    elif len(arguments) > 1 and callable(arguments[1]):
        arguments = optimizer, partial(_call_closure, arguments[1], recorders), *arguments[2:]
    return arguments, keywords


def _call_closure(closure: Callable[[], Any], recorders: set[Recorder]) -> Any:
    """It may clear, make and clip the gradients."""
    _hide(recorders, False)
    loss = closure()
    _hide(recorders, True)
    return loss


def _after_step(optimizer: Optimizer, arguments: object, keywords: object) -> None:
    for recorder in (recorders := _recorders(optimizer)):
        recorder.is_hidden = False
        recorder.passed_over_by = (*{*recorder.passed_over_by, id(optimizer)},)
    if recorders and "zero_grad" not in vars(optimizer):
        vars(optimizer)["zero_grad"] = partial(_zero_grad, weakref.ref(optimizer))


def _zero_grad(reference: Callable[[], Any], *arguments: Any, **keywords: Any) -> None:
    optimizer = reference()
    spared = [each for each in _recorders(optimizer) if id(optimizer) in each.passed_over_by]
    try:
        _hide(spared, True)
        type(optimizer).zero_grad(optimizer, *arguments, **keywords)
    finally:
        _hide(spared, False)
