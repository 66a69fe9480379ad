"""Fits tables into `DistributedDataParallel` and `replicate`.

Their reducer would wait for a dense gradient of each table. Fused tables are taken out of it, and
kept in step by `Replicas`. The optimizer may be attached before or after the model is wrapped.
NCCL takes neither the host's tensors nor sparse ones, so those go their own ways too.
"""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kernelgen.embedding.engine import Engine
from kernelgen.embedding.exchange import average_bucket, broadcast
from kernelgen.embedding.replicas import Replicas, engines_of
from kernelgen.tables.parameter import HostParameter
from kernelgen.torch_compat.data_parallel import (
    Wrapper,
    broadcast_fp8_as_bytes,
    hide_from_wrappers,
    watch_wrappers,
)


class _WrappedTables:
    def __init__(
        self, wrapper: Wrapper, engines: Sequence[Engine], sparse: Sequence[Engine]
    ) -> None:
        self._gathered = [engine for engine in sparse if _is_on_accelerator(engine)]
        self._wrapper, self._engines, self._replicas = wrapper, engines, Replicas(wrapper.group)
        self._fused: list[Engine] | None = None
        managed = set(map(id, wrapper.parameters))
        self._partly_ignored = [
            engine for engine in engines if not managed >= set(map(id, engine.store.parameters()))
        ]
        for engine in engines:
            engine.replicas = weakref.WeakMethod(self._claim)
        self._leave_out_fused()

    def before_forward(self) -> None:
        if torch.is_grad_enabled():
            trained = [engine for engine in self._leave_out_fused() if engine.has_trained_table()]
            for engine in trained:
                self._refuse_drift(engine)
            if any(engine.updater is None for engine in self._gathered):
                self._wrapper.reduce_with(average_bucket)
            self._replicas.before_forward(trained, self._wrapper.synchronizes)

    def after_forward(self, output: object) -> None:
        if torch.is_grad_enabled():
            self._replicas.after_forward(output)

    def _claim(self, engine: Engine) -> None:
        """A lookup calls it too, since it may be made where no forward pass is seen."""
        self._refuse_drift(engine)
        self._replicas.claim(engine)

    def _refuse_drift(self, engine: Engine) -> None:
        if (option := self._wrapper.unusual_option) is not None:
            raise RuntimeError(
                f"DistributedDataParallel cannot keep fused tables in step with {option}, so they "
                "would drift apart. Leave that out, or train the tables with torch.optim"
            )
        if engine in self._partly_ignored:
            raise RuntimeError(
                "DistributedDataParallel ignores only some tables of a module that has a fused "
                "optimizer. Put the tables that may drift apart in a module of their own"
            )

    def _leave_out_fused(self) -> list[Engine]:
        fused = [engine for engine in self._engines if engine.updater is not None]
        if fused != self._fused:
            self._wrapper.leave_out([each for e in fused for each in e.store.parameters()])
            self._fused = fused
        return fused


class _Refusal:
    """Stands in for `_WrappedTables` where torch has changed what that builds on."""

    def __init__(self, changed: str) -> None:
        self._changed = changed

    def refuse(self, _: Engine) -> None:
        raise RuntimeError(
            "kernelgen cannot keep fused tables in step under the DistributedDataParallel of "
            f"torch {torch.__version__}, whose {self._changed} has changed, so they would drift "
            "apart. Upgrade kernelgen, or train the tables with torch.optim"
        )


_refusals: "weakref.WeakKeyDictionary[nn.Module, _Refusal]" = weakref.WeakKeyDictionary()


def install() -> None:
    watch_wrappers(_watch, _meet_unknown)
    hide_from_wrappers(_off_device, _share_tables)
    broadcast_fp8_as_bytes()


def _is_on_accelerator(engine: Engine) -> bool:
    return engine.store.device.type != "cpu"


def _off_device(parameters: list[Tensor]) -> list[Tensor]:
    """The host tables of modules on an accelerator, if the wrapper has anything else to train."""
    if all(isinstance(each, HostParameter) or not each.requires_grad for each in parameters):
        return []
    host = [each for each in parameters if isinstance(each, HostParameter)]
    engines = filter(_is_on_accelerator, engines_of(host))
    found = {id(each) for engine in engines for each in engine.store.parameters()}
    return [each for each in host if id(each) in found]


def _share_tables(tables: list[Tensor], group: dist.ProcessGroup) -> None:
    for table in tables:
        broadcast(table.data, engines_of([table])[0].store.device, group)


def _meet_unknown(wrapper: nn.Module, parameters: list[Tensor], changed: str) -> None:
    """While the wrapper lives, a lookup refuses to train its tables with a fused optimizer."""
    for engine in engines_of(parameters):
        refusal = _refusals.setdefault(wrapper, _Refusal(changed))
        engine.replicas = weakref.WeakMethod(refusal.refuse)


def _watch(wrapper: Wrapper) -> _WrappedTables | None:
    """A wrapper that has no tables, or ignores them all as TorchRec's does, is left as it is."""
    if not (engines := engines_of(wrapper.parameters)):
        return None
    sparse = [
        engine
        for module in wrapper.module.modules()
        if isinstance(engine := vars(module).get("engine"), Engine)
        and getattr(module, "sparse", False)
    ]
    wrapper.expect_sparse([each for engine in sparse for each in engine.store.parameters()])
    return _WrappedTables(wrapper, engines, sparse)
