"""What the three adapters share: reading FBGEMM's arguments, and reporting skipped ids."""

import logging
import os
import uuid
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kernelgen.fbgemm.enums import BoundsCheckMode, SparseType
from kernelgen.fbgemm.fixed import FixedOptions
from kernelgen.fbgemm.flat_buffers import STATE_ORDER, Flat
from kernelgen.torch_compat.modules import submodules_of

PRUNED_ID = -1
LAYOUT_KEYS = ("D_offsets", "feature_dims", "hash_size_cumsum", "rows_per_table")
Device = str | int | torch.device | None


def unsupported(**is_used: object) -> None:
    """Raise for the first of these arguments that is true."""
    for name, used in is_used.items():
        if used:
            raise NotImplementedError(f"kernelgen does not support this value of {name}")


def float_type(name: str, value: object) -> torch.dtype:
    if (kind := SparseType(value)) not in (SparseType.FP32, SparseType.FP16, SparseType.BF16):
        raise NotImplementedError(f"{name} must be FP32, FP16 or BF16, got {kind.name}")
    return kind.as_dtype()


def device_from(device: Device, use_cpu: bool) -> torch.device:
    if device is None and not use_cpu and not torch.accelerator.is_available():
        raise RuntimeError('there is no GPU here: pass device="cpu", or use_cpu=True if dense')
    if device is None:
        device = "cpu" if use_cpu else torch.accelerator.current_accelerator()
    return torch.empty(0, device=device).device


def table_names_from(names: Sequence[str] | None, count: int) -> list[str]:
    """FBGEMM's names are only labels, which may be empty, repeat, or hold a dot."""
    labels = [str(name).replace(".", "_") for name in names or ()]
    if len(set(labels) - {""}) == len(labels) == count:
        return labels
    return [f"table{index}" for index in range(count)]


def flat_member(name: str) -> str | None:
    """The kind of value that a name such as `weights_dev` stands for, if it is such a name."""
    prefix, _, part = name.replace("_physical_", "_").rpartition("_")
    return prefix if part in Flat._fields and prefix in ("weights", *STATE_ORDER) else None


class Logged:
    """How FBGEMM's training modules tell themselves apart in a log."""

    @cached_property
    def uuid(self) -> str:
        return str(uuid.uuid4())

    def log(self, msg: str) -> None:
        logging.getLogger(__package__).info("[TBE=%s] %s", self.uuid, msg)


class BoundsChecked(FixedOptions):
    """An adapter over `self.bags`, which skips bad ids or raises as a `BoundsCheckMode` says."""

    bags: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name in LAYOUT_KEYS:
            raise AttributeError(f"{name} follows from the tables, so it cannot be replaced")
        if flat_member(name) is not None:
            raise AttributeError(
                f"{name} is a view of the tables, so a lookup would not see its replacement. "
                "Write to split_embedding_weights(), or convert the module with to()"
            )
        super().__setattr__(name, value)

    def _read_bounds_check_mode(self, mode: Any) -> str:
        """Returns the `bad_ids` of the module."""
        if (override := os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE", "").strip()) != "":
            mode = int(override) if override.isdigit() else override
        plain = BoundsCheckMode[BoundsCheckMode(mode).name.removeprefix("V2_")]
        self.bounds_check_mode_int = plain.value
        self._is_to_warn = plain is BoundsCheckMode.WARNING
        return "skip" if plain in (BoundsCheckMode.WARNING, BoundsCheckMode.IGNORE) else "raise"

    @property
    def current_device(self) -> torch.device:
        device: torch.device = self.bags.device
        return device

    @property
    def use_cpu(self) -> bool:
        return self.current_device.type == "cpu"

    @property
    def bounds_check_warning(self) -> Tensor:
        """How many bad ids have been skipped. Waits for the device."""
        count = 0 if self.current_device.type == "meta" else self.bags.skipped_ids
        return torch.tensor([count], device=self.current_device)

    def _warn_of_skipped_ids(self) -> None:
        """It warns only once. It waits for the device, so forward only calls it on the CPU."""
        if self._is_to_warn and submodules_of(self)["bags"].skipped_ids:
            self._is_to_warn = False
            message = "ids out of range have been skipped; bounds_check_warning counts them"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
