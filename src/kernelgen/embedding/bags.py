"""The embedding module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from kernelgen.embedding.autograd import DenseGradient, RecordGradient, gradient_updates
from kernelgen.embedding.layout import Layout
from kernelgen.embedding.lookup import Lookups
from kernelgen.embedding.table import Table, check_float_type, whole_number
from kernelgen.runtime.memory import allocate

if TYPE_CHECKING:
    from kernelgen.embedding.fused import FusedOptimizer


class EmbeddingBags(nn.Module):
    """Many embedding tables, looked up and trained together.

    Args:
        tables: the tables. One without a name is called `table<index>`.
        pooling: "sum", "mean" or "max" over each bag, or "none" for a row per id.
        feature_tables: for each feature, its table's index or name. By default, one each.
        output_dtype: the type of the result.
        bad_ids: "raise", or "skip" to treat ids out of range as absent, and count them.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        pooling: str = "sum",
        device: torch.device | str | None = None,
        *,
        feature_tables: Sequence[int | str] | None = None,
        output_dtype: torch.dtype = torch.float32,
        bad_ids: str = "raise",
    ) -> None:
        super().__init__()
        self.tables = _named(tables)
        self.pooling = _choice("pooling", pooling, ("sum", "mean", "max", "none"))
        self.bad_ids = _choice("bad_ids", bad_ids, ("raise", "skip"))
        check_float_type("output_dtype", output_dtype)
        self.output_dtype = output_dtype
        features = range(len(self.tables)) if feature_tables is None else feature_tables
        self.feature_tables = tuple(map(self.table_index, features))
        if unused := set(range(len(self.tables))) - set(self.feature_tables):
            raise ValueError(f"feature_tables gives {self.tables[min(unused)].name!r} no feature")
        if self.pooling == "none" and len(dims := {table.dim for table in self.tables}) > 1:
            raise ValueError(f'pooling="none" needs tables of one dim, got {sorted(dims)}')

        self.weight = nn.Module()  # a parameter for each table, by name
        self._optimizer: FusedOptimizer | None = None
        self._allocate(torch.empty(0, device=device).device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights from N(0, 1), as `nn.EmbeddingBag` does."""
        for weights in self.weights:
            weights.normal_()

    @property
    def weights(self) -> list[Tensor]:
        """A writable [rows, dim] view of each table."""
        return [parameter.detach() for parameter in self._table_parameters()]

    @property
    def device(self) -> torch.device:
        return self._lookups.device

    @property
    def skipped_ids(self) -> int:
        """How many ids `bad_ids="skip"` has left out. Waits for the device."""
        return self._lookups.monitor.skipped

    def table_index(self, table: int | str) -> int:
        names = [each.name for each in self.tables] if isinstance(table, str) else None
        if names is not None and table in names:
            return names.index(table)
        if names is None and 0 <= whole_number("a table's index", table) < len(self.tables):
            return int(table)
        raise ValueError(f"there is no table {table!r} among {[each.name for each in self.tables]}")

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """With F features and B samples, bag (f, b) is `indices[offsets[f*B+b]:offsets[f*B+b+1]]`.

        Returns [B, sum of the features' dims], or [len(indices), dim] without pooling.
        """
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            kinds = f"{type(indices).__name__} and {type(offsets).__name__}"
            raise TypeError(f"indices and offsets must be tensors, got {kinds}")
        if per_sample_weights is not None:
            per_sample_weights = self._checked_sample_weights(per_sample_weights)
        lookups = self._ready_lookups()
        optimizer = self._optimizer
        training = torch.is_grad_enabled() and (
            optimizer is not None or any(each.requires_grad for each in self._table_parameters())
        )
        output, trail = lookups.run(
            indices.contiguous(),
            offsets.contiguous(),
            per_sample_weights,
            self.output_dtype,
            training,
        )
        if output.is_cpu and lookups.monitor.mailbox.value:
            self.check()
        if trail is None:
            return output
        if optimizer is not None:
            return _apply(RecordGradient, optimizer.anchor, (output, trail), optimizer.record)
        return _apply(DenseGradient, (output, trail), self._gradients, *self._table_parameters())

    def check(self) -> None:
        """Wait for the device, and raise if a kernel found a bad id or offset."""
        if self.device.type != "meta" and (fault := self._lookups.monitor.take()):
            if self._optimizer is not None:
                self._optimizer.reject(range(fault.call, self._lookups.calls + 1))
            raise self._lookups.describe(fault)

    def extra_repr(self) -> str:
        return f"{len(self.tables)} tables, pooling={self.pooling!r}"

    def _checked_sample_weights(self, weights: Tensor) -> Tensor:
        if self.pooling == "max":
            raise ValueError('per_sample_weights cannot be used with pooling="max"')
        if weights.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("per_sample_weights cannot require a gradient")
        return weights.float().contiguous()

    def _ready_lookups(self) -> Lookups:
        """Raises any fault that has arrived, and takes in a table whose tensor was replaced."""
        if self._lookups.monitor.mailbox.value:
            self.check()
        if list(map(Tensor.data_ptr, self.weight._parameters.values())) != self._addresses:  # type: ignore[arg-type]
            self._gather()
        return self._lookups

    def _table_parameters(self) -> list[nn.Parameter]:
        return list(self.weight._parameters.values())  # type: ignore[arg-type]

    def _allocate(self, device: torch.device) -> None:
        """Point the parameters, keeping their values, into new flat tensors."""
        layout = Layout(self.tables, self.feature_tables)
        storage = [allocate((each.weight_count,), each.dtype, device) for each in layout.groups]
        self._lookups = Lookups(layout, storage, self.pooling, self.bad_ids == "skip")
        self._gradients = gradient_updates(self._lookups)
        self._gather()

    def _gather(self) -> None:
        """Make each parameter a view of its place in the flat tensors."""
        parameters = self.weight._parameters
        for index, table in enumerate(self.tables):
            group, place = self._lookups.layout.locate(index)
            view, name = place.elements(self._lookups.storage[group]), str(table.name)
            old = parameters.get(name)
            if old is not None and old.shape != view.shape:
                raise ValueError(f"table {name!r} is {list(view.shape)}, got {list(old.shape)}")
            if old is not None and not old.is_meta and old.data_ptr() != view.data_ptr():
                view.copy_(old.detach())
            if old is None or old.is_meta != view.is_meta:
                parameters[name] = nn.Parameter(view, old is None or old.requires_grad)
            else:
                old.data = view
        self._addresses = [parameter.data_ptr() for parameter in self._table_parameters()]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `.to()` and its kin. `fn` is shown empty tensors, to learn where tables go."""
        self.check()
        moved = [fn(torch.empty(0, dtype=each.dtype, device=self.device)) for each in self.tables]
        tables = [replace(t, dtype=new.dtype) for t, new in zip(self.tables, moved, strict=True)]
        if moved[0].device == self.device and tuple(tables) == self.tables:
            for flat in self._lookups.storage:
                fn(flat)  # it may work in place, as share_memory() does
            self._gather()
            return self
        self.tables = tuple(tables)
        self._allocate(moved[0].device)
        for parameter in self._table_parameters():
            if parameter.grad is not None:
                parameter.grad = fn(parameter.grad)
        if self._optimizer is not None:
            self._optimizer.follow_tables()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.check()  # the tables are saved by `self.weight`, and the listener is not saved

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        listeners, self._parameters = self._parameters, {}
        try:
            super()._load_from_state_dict(state_dict, prefix, *arguments)
        finally:
            self._parameters = listeners

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the weights, and ordinary gradients."""
        self.check()
        rebuilt = ("_lookups", "_gradients", "_addresses")
        state = {name: value for name, value in vars(self).items() if name not in rebuilt}
        if self._optimizer is not None:
            state["_trained"] = self._optimizer.trained
        return state | {"_optimizer": None, "_parameters": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        trained = state.pop("_trained", ())
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        parameters = self._table_parameters()
        for index in trained:
            parameters[index].requires_grad_()
        self._allocate(parameters[0].device)


def _apply(function: type[torch.autograd.Function], *arguments: object) -> Tensor:
    output: Tensor = function.apply(*arguments)  # type: ignore[no-untyped-call]
    return output


def _choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    chosen = str(value).strip().lower()
    if chosen not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return chosen


def _named(tables: Sequence[Table]) -> tuple[Table, ...]:
    if isinstance(tables, Table) or not (tables := list(tables)):
        raise ValueError("tables must be a list of at least one Table")
    named: dict[str, Table] = {}
    for index, table in enumerate(tables):
        if not isinstance(table, Table):
            raise TypeError(f"tables[{index}] must be a Table, got {type(table).__name__}")
        name = table.name or f"table{index}"
        if name in named:
            raise ValueError(f"two tables are named {name!r}")
        named[name] = replace(table, name=name)
    return tuple(named.values())
