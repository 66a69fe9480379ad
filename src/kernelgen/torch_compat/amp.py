"""`GradScaler`, for an update that is made before the scaler is given its optimizer."""

import gc
import weakref
from collections.abc import Container
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_

_in_use: "weakref.WeakSet[GradScaler]" = weakref.WeakSet()


class _NoticedScale:
    """Stands for `GradScaler._scale`, which is None until the first loss is scaled.

    It has no `__get__`, so reads go straight to the scaler's own attribute.
    """

    def __set__(self, scaler: GradScaler, scale: Tensor | None) -> None:
        vars(scaler)["_scale"] = scale
        if scale is not None:
            _in_use.add(scaler)


@cache
def watch_scalers() -> None:
    """Notice every scaler that scales a loss from now on, and search once for any that has."""
    GradScaler._scale = _NoticedScale()  # type: ignore[assignment]
    kinds = [GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    _in_use.update(scaler for scaler in found if vars(scaler).get("_scale") is not None)


def scalers_in_use() -> "weakref.WeakSet[GradScaler]":
    return _in_use.copy()


def is_scaler_in_use(besides: Container[GradScaler] = ()) -> bool:
    if not _in_use or all(scaler in besides for scaler in _in_use):
        return False
    gc.collect()  # one that has been dropped must not count
    return not all(scaler in besides for scaler in _in_use)


def current_scale(scaler: GradScaler) -> Tensor | None:
    """On the device, so that reading it does not wait. None if the scaler has scaled no loss."""
    return scaler._get_scale_async() if scaler.is_enabled() else None


def report_overflow(scaler: GradScaler, source: object, overflowed: Tensor) -> None:
    """Make the next `scaler.update()` count this finding, which is 1.0 or 0.0."""
    found: dict[Any, Tensor] = scaler._per_optimizer_states[id(source)]["found_inf_per_device"]
    found[overflowed.device] = overflowed + found.get(overflowed.device, 0)


def overflow_so_far(scaler: GradScaler, device: torch.device) -> Tensor:
    """Above 0 if any overflow has been reported since the last `scaler.update()`."""
    states = scaler._per_optimizer_states.values()
    found = (each for state in states for each in state["found_inf_per_device"].values())
    return sum((each.to(device).sum() for each in found), torch.zeros((), device=device))
