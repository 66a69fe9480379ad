"""The best ways that this machine has to run a backend's kernels, and to compile them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from kernelgen.build.cache import cached_library, cached_sources
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.build.unit import Unit
from kernelgen.genscript.backends import Backend, Target
from kernelgen.genscript.render import render_variant
from kernelgen.genscript.variant import Variant
from kernelgen.runtime import kernel_cache, loader
from kernelgen.runtime.devices import RUNTIMES, CpuRuntime
from kernelgen.testing import emulation, interpreter
from kernelgen.testing.guarding import MARGIN
from kernelgen.testing.simulation import standing_in


@dataclass(frozen=True)
class Platform:
    how: str  # ends the sentence "The kernels were ..."
    enter: Callable[[], AbstractContextManager[torch.device]]
    leaves_open: str = ""  # what running here cannot show
    is_simulated: bool = False
    manner: str = ""  # tells apart those with one `how`
    margin: int = MARGIN


class _OneTarget(CpuRuntime):
    def __init__(self, target: Target) -> None:
        self._target = target

    def targets(self, device: torch.device) -> list[Target]:
        return [self._target]


def platforms_of(backend: Backend) -> list[Platform]:
    runtime, kind = RUNTIMES[backend.name], backend.device_type
    if not backend.is_asynchronous:
        shipped = [chip[0] for chip in TOOLCHAINS[backend.name].install_chips()]
        runnable = runtime.targets(torch.device(kind))
        lacking = " and ".join(each.name for each in shipped if each not in runnable)
        limits = lacking and f"{backend.name} with {lacking}, which this processor lacks"
        return [
            Platform(f"run with {each.name}", partial(standing_in, _OneTarget(each)), limits)
            for each in [each for each in runnable if each in shipped] or runnable
        ]
    devices = getattr(torch, kind, None)
    if devices and devices.is_available():
        device = torch.device(kind, devices.current_device())
        if runtime.serves(device):
            return [Platform(f"run on {devices.get_device_name()}", lambda: nullcontext(device))]
    if backend.dialect is None:
        limits = (
            f"{backend.name} on a chip: the interpreter does not show that the vendor's compiler "
            "takes a kernel, or that its tiles fit"
        )
        # It checks each address against the tensors' storage, which margins would widen.
        return [
            Platform("interpreted", interpreter.interpreted, limits, is_simulated=True, margin=0)
        ]
    lanes = backend.dialect.wave_lanes
    limits = f"{backend.name} on a GPU: emulated threads take turns, so a race may not show"
    return [
        Platform(
            f"emulated with {width} lanes",
            partial(emulation.emulated, width, order, backend=backend),
            limits,
            is_simulated=True,
            manner=f", in {order} order",
        )
        for width in ([int(lanes)] if lanes.isdecimal() else emulation.WIDTHS)
        for order in emulation.ORDERS
    ]


@contextmanager
def noting_variants(backend: Backend) -> Iterator[dict[Variant, None]]:
    """Gathers, in order, the variants that are bound for `backend`."""
    noted: dict[Variant, None] = {}
    load_for = loader.load_for

    def noting(variant: Variant, chosen: Backend) -> Any:
        if chosen is backend:
            noted[variant] = None
        return load_for(variant, chosen)

    kernel_cache.clear()
    with patch.object(loader, "load_for", noting):
        yield noted


def compile_each_template(variants: Iterable[Variant], backend: Backend) -> Iterator[str]:
    """With the vendor's compiler, which refuses some things that g++ takes. Gives the targets."""
    toolchain = TOOLCHAINS[backend.name]
    compiled = [each for each in variants if each.is_compiled(backend)]
    for variant in {each.source_template(backend): each for each in compiled[::-1]}.values():
        toolchain.check_compiler([], backend.name)
        usual = [
            each for target in backend.targets.values() for each in target.includes or [target]
        ]
        named = variant.implementation(backend).targets or ()
        target = toolchain.best_target([backend.target_for(each) for each in named] or usual)
        folder = cached_sources(render_variant(variant, backend)) / variant.folder(backend)
        cached_library(Unit(backend, folder / variant.source_name(backend), target))
        yield target.name
