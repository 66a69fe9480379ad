"""Keeps the fused tables of a data-parallel model the same on every rank.

At the end of backward, the batches that a rank has recorded are replaced by those of all ranks.
Clipping, a scaler and the step then see the same gradient everywhere, and need no communication.
What only one rank can know to be wrong is sent to the others, so that all raise and none waits.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kernelgen.embedding.engine import Engine
from kernelgen.embedding.exchange import Message, broadcast, gather
from kernelgen.embedding.updater import Updater
from kernelgen.runtime.devices import is_capturing
from kernelgen.runtime.faults import FaultRecord
from kernelgen.torch_compat.autograd import after_backward, backward_reaches_every_leaf
from kernelgen.torch_compat.data_parallel import tensors_in
from kernelgen.torch_compat.modules import parameters_of
from kernelgen.torch_compat.tracing import never_compiled, only_inlined
from kernelgen.virtual.rows.virtual import VirtualRows

_ROW_POLICY = attrgetter("eviction", "unknown_ids", "admit_after", "admission_bytes")


class _Header(NamedTuple):
    """What each rank tells the others before it sends its batches."""

    has_failed: int
    words: int
    size: int
    step: int
    seed: int
    swept: int
    settings: int


class Replicas:
    """The modules of one model, in an order that every rank shares."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._joined: weakref.WeakSet[Updater] = weakref.WeakSet()
        self._trained: list[tuple[Engine, FaultRecord]] = []
        self._is_due = False  # a forward pass has asked for an exchange, which has yet to come
        self._is_in_forward = False  # of one that asks. Lightning may run several steps inside it
        self._is_quiet = False  # the last forward pass was under `no_sync`
        self._queued: Callable[[], object] = lambda: None  # the exchange that a running pass holds

    def claim(self, engine: Engine) -> None:
        """Its optimizer will refuse to step a gradient that has not been exchanged."""
        assert engine.updater is not None
        engine.updater.recorder.replicate(weakref.WeakMethod(self._meet_batch))

    def before_forward(self, engines: Sequence[Engine], synchronizes: bool) -> None:
        """`engines` are those whose tables are being trained."""
        self._trained, self._is_due, self._is_in_forward = [], synchronizes, synchronizes
        self._is_quiet = not synchronizes
        for engine in engines:
            assert engine.updater is not None
            engine.refresh()
            device = engine.store.device
            if is_capturing(device):
                raise RuntimeError("a CUDA graph cannot hold the exchange of replicated tables")
            if engine.updater not in self._joined:
                _start_alike(engine, engine.updater, self._group)
                self._joined.add(engine.updater)
            self.claim(engine)
            self._trained.append((engine, engine.forward_pass.faults.record(device)))

    def after_forward(self, output: object) -> None:
        """A rank that has looked nothing up must still take part."""
        synchronizes, self._is_in_forward = self._is_in_forward, False
        for tensor in tensors_in(output) if synchronizes and self._trained else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(self._meet_output)  # type: ignore[no-untyped-call]

    @never_compiled
    def _meet_output(self, _: Tensor) -> None:
        """A pass that cannot reach the tables, such as `autograd.grad`, may be one rank's alone."""
        updaters = (engine.updater for engine, _ in self._trained if engine.updater is not None)
        if backward_reaches_every_leaf() or any(each.recorder.is_among_inputs for each in updaters):
            self._queue()

    def _meet_batch(self) -> bool:
        """Whether a forward pass expected it."""
        if asks := self._is_due or self._is_in_forward:
            self._queue()
        return asks or self._is_quiet

    @never_compiled
    def _queue(self) -> None:
        if self._queued() is None:
            self._queued = weakref.ref(exchange := partial(self._exchange))
            # Queued twice, it comes after the wrapper's own collectives on every rank.
            after_backward(partial(after_backward, exchange))

    @only_inlined
    def _exchange(self) -> None:
        self._is_due = False
        try:
            for engine, faults in self._trained:
                with engine.lock:
                    _share_gradients(engine, faults, self._group)
        except BaseException:
            for engine, _ in self._trained:
                assert engine.updater is not None
                engine.updater.recorder.discard()
            raise
        finally:
            self._queued = lambda: None  # a traceback may keep it alive


def _start_alike(engine: Engine, updater: Updater, group: dist.ProcessGroup | None) -> None:
    """Give every rank the first one's weights, states and seed. The rest must be equal already."""
    store, state, cache = engine.store, updater.state, engine.cache
    virtual = {} if cache is None else cache.virtual
    shapes = [(getattr(table, "rows", None), table.dim, table.dtype) for table in store.tables]
    rule = state.rule.name, state.rule.switches, state.rule.states
    facts = {
        "tables": (shapes, engine.description),
        "fused optimizers": (rule, state.stochastic_rounding, updater.in_backward),
        "step counts": int(state.clock[0]),
        "virtual tables, in their options, first weights or rows": [
            (_ROW_POLICY(rows.table), rows.seed, rows.distribution, _checksum(rows))
            for rows in virtual.values()
        ],
    }
    digests = [zlib.crc32(repr(fact).encode()) for fact in facts.values()]
    gathered = gather(torch.tensor(digests, device=store.device), group)
    for subject, found in zip(facts, gathered.T.tolist(), strict=True):
        _require_equal(found, subject)
    for rows in virtual.values():
        eviction = rows.table.eviction
        if eviction is not None and (eviction.max_age, eviction.max_rows) != (None, None):
            raise RuntimeError(
                f"table {rows.name!r} evicts by max_age or max_rows, which read each rank's own "
                "clock, so its replicas would drift apart. Use min_updates or min_norm, or "
                "erase() the same ids on every rank"
            )
    shared = [state.clock, state.swept]
    for index, parameter in enumerate(store.parameters()):
        shared += state.table_wide(index).values()
        if cache is not None and index in cache.host:
            shared += parameter.data, *cache.row_states(index).values()
        elif index not in virtual:
            shared += parameter.data, *state.of_rows(index).values()
    for tensor in shared:
        broadcast(tensor, store.device, group)


def _checksum(rows: VirtualRows) -> int:
    """Of the ids, weights and states, however a scan divides them."""
    total = 0
    for chunk in rows.scan():
        for values in (chunk.ids, chunk.weights, *chunk.states.values()):
            word = torch.int16 if values.element_size() > 1 else torch.int8
            words = values.contiguous()[..., None].view(word).flatten(1)
            total += int((words.sum(1) * (2 * chunk.ids + 1)).sum())
    return total % 2**64


def _share_gradients(engine: Engine, faults: FaultRecord, group: dist.ProcessGroup | None) -> None:
    engine.refresh()
    updater, layout = engine.updater, engine.store.storage.layout
    assert updater is not None
    error: Exception | None = None
    try:
        own = updater.recorder.take_local()
        for batch, _ in own:
            batch.make_ready()
        for record in {batch.saved.faults for batch, _ in own}:
            record.check()  # a fault would block this rank's update alone
        message = Message([each for each in own if not each[0].saved.is_rejected], layout)
    except Exception as found:
        error, message = found, Message([], layout)
    sizes = torch.tensor(
        [error is not None, message.word_count, message.size], device=layout.device
    )
    gathered = gather(torch.cat([sizes, _progress(updater)]), group)
    headers = [_Header(*each) for each in gathered.tolist()]
    if error is not None:
        raise error
    if failed := [rank for rank, each in enumerate(headers) if each.has_failed]:
        raise RuntimeError(f"rank {failed[0]} could not share its tables' gradient; see its error")
    _require_equal([each.step for each in headers], "step counts")
    _require_equal([each.seed for each in headers], "rounding seeds")
    _require_equal([each.settings for each in headers], "hyper-parameters, such as lr")
    if len({each.swept for each in headers}) > 1:  # a rank has looked nothing up
        updater.before_lookup(trains=True)
    words, size = max(each.words for each in headers), max(each.size for each in headers)
    for batch in message.exchange(words, size, group, faults):
        updater.recorder.keep(batch)


def _progress(updater: Updater) -> Tensor:
    """The last four fields of a header."""
    state = updater.state
    for group in updater.groups:
        group.copy_tensors()
    columns = [at for at, each in enumerate(state.rule.settings) if not each.is_state]
    halves = state.numbers[:, columns].reshape(-1).view(torch.int32)
    places = torch.arange(1, len(halves) + 1, device=halves.device)
    return torch.cat([state.clock, state.swept.sum()[None], (halves * places).sum()[None]])


def _require_equal(found: Sequence[int], subject: str) -> None:
    if others := [rank for rank, each in enumerate(found) if each != found[0]]:
        raise RuntimeError(
            f"ranks 0 and {others[0]} have different {subject}, so their fused tables would drift "
            "apart. Build, load and step the model and its optimizer alike on every rank"
        )


def engines_of(parameters: Iterable[Tensor]) -> list[Engine]:
    """Those that have any of these as a table, in the order of the parameters."""
    owners = {
        id(table): engine
        for engine in list(Engine.by_handle.values())
        for table in parameters_of(engine.store.holder).values()
    }
    return [*dict.fromkeys(owners[id(each)] for each in parameters if id(each) in owners)]


# Its hooks are plain functions, so a copy or a pickle of such a model is an ordinary one.
_by_model: "weakref.WeakKeyDictionary[nn.Module, tuple[Replicas, list[Engine]]]" = (
    weakref.WeakKeyDictionary()
)


def replicate_tables(model: nn.Module, group: dist.ProcessGroup | None = None) -> set[nn.Parameter]:
    """Keep the model's fused tables the same on every rank of `group`, by default on all.

    Returns their parameters, for `fully_shard`'s `ignored_params`. Each backward pass through
    `model`'s output then exchanges their gradients. `DistributedDataParallel` needs no such call.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"replicate_tables takes a module, got {type(model).__name__}")
    if not (engines := engines_of(model.parameters())):
        raise ValueError(f"this {type(model).__name__} has no kernelgen tables")
    for engine in engines:
        engine.refuse_sharding()
    if model not in _by_model:
        model.register_forward_pre_hook(_before_forward)
        model.register_forward_hook(_after_forward)
    replicas = Replicas(group)
    _by_model[model] = replicas, engines
    for engine in engines:
        engine.replicas = weakref.WeakMethod(replicas.claim)
    return {parameter for engine in engines for parameter in engine.store.parameters()}


@never_compiled
def _before_forward(model: nn.Module, _: object) -> None:
    if model in _by_model and torch.is_grad_enabled():
        replicas, engines = _by_model[model]
        trained = [engine for engine in engines if engine.has_trained_table()]
        if any(engine.updater is None for engine in trained):
            raise RuntimeError(
                "replicate_tables keeps only fused tables in step, so these would drift apart. "
                "Attach an optimizer from kernelgen.optim, or freeze them"
            )
        replicas.before_forward(trained, synchronizes=True)


@never_compiled
def _after_forward(model: nn.Module, _: object, output: object) -> None:
    if model in _by_model and torch.is_grad_enabled():
        _by_model[model][0].after_forward(output)
