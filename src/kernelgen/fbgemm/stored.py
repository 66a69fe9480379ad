"""A training adapter's weights and optimizer state, in the shapes and under the names of FBGEMM."""

from typing import Any

import torch
from torch import Tensor

from kernelgen.fbgemm import checkpoints
from kernelgen.fbgemm.base import BoundsChecked
from kernelgen.fbgemm.dense import FlatBags, feature_layout
from kernelgen.optim.fused import FusedOptimizer
from kernelgen.tables.table import Table

_STATE_ORDER = ("momentum1", "momentum2", "prev_iter", "row_counter")


class DoesNotHavePrefix(Exception):
    """The optimizer has no state of that name."""


class StoredTables(BoundsChecked):
    embedding_specs: list[Any]
    feature_table_map: list[int]
    fused: FusedOptimizer | None  # None under OptimType.NONE
    _saves_iter: bool

    def split_embedding_weights(self) -> list[Tensor]:
        """A writable [rows, dim] view of each table."""
        is_flat = isinstance(self.bags, FlatBags)
        views = self.bags.split_embedding_weights() if is_flat else self.bags.weights
        return [view[: spec[0]] for view, spec in zip(views, self.embedding_specs, strict=True)]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, views of those it has of momentum1, momentum2, prev_iter, row_counter."""
        self._require_optimizer()
        return [list(views) for views in zip(*self._states().values(), strict=True)]

    def get_states(self, prefix: str) -> checkpoints.Flat:
        views = (
            self.split_embedding_weights() if prefix == "weights" else self._states().get(prefix)
        )
        if views is None:
            raise DoesNotHavePrefix(prefix)
        locations = [spec[2] for spec in self.embedding_specs]
        return checkpoints.flatten(views, locations, is_weights=prefix == "weights")

    def get_all_states(self) -> list[checkpoints.Flat]:
        return [self.get_states(name) for name in ("weights", *self._states())]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._require_optimizer()
        if (buffer := self._entries().get(state)) is None:
            raise ValueError(f"there is no optimizer buffer {state!r}")
        return buffer

    @property
    def iter(self) -> Tensor:
        """A writable view of the number of updates so far."""
        return self._require_optimizer().updater.state.clock[:1]

    def __getattr__(self, name: str) -> Any:
        """Serves `weights_dev`, `momentum1_host`, `weights_physical_offsets` and their kin."""
        prefix, _, part = name.replace("_physical_", "_").rpartition("_")
        if part not in checkpoints.PARTS or prefix not in ("weights", *_STATE_ORDER):
            return super().__getattr__(name)
        if name == "weights_dev" and isinstance(self.bags, FlatBags):
            return self.bags.weights
        try:
            flat = self.get_states(prefix)
        except DoesNotHavePrefix:
            raise AttributeError(f"this optimizer has no {prefix}") from None
        if "_physical_" in name:
            return getattr(flat, part).tolist()
        return checkpoints.entries(prefix, flat, self.feature_table_map)[name]

    def _require_optimizer(self) -> FusedOptimizer:
        if self.fused is None:
            raise NotImplementedError("OptimType.NONE has no optimizer state or settings")
        return self.fused

    def _table_states(self) -> list[dict[str, Tensor]]:
        if self.fused is None:
            return []
        return list(map(self.fused.table_state, range(len(self.embedding_specs))))

    def _states(self) -> dict[str, list[Tensor]]:
        """By FBGEMM's name for it, each table's view of a state that has a value for each row."""
        states: dict[str, list[Tensor]] = {}
        for own, spec in zip(self._table_states(), self.embedding_specs, strict=False):
            if "faded_counter" in own:  # FBGEMM keeps one of the two counts, under one name
                faded = own.pop("faded_counter")
                if self._require_optimizer().defaults.get("counter_halflife", -1) >= 0:
                    own["row_counter"] = faded
            for name in (*_STATE_ORDER, *sorted(own.keys() - _STATE_ORDER)):
                if name in own and own[name].ndim:
                    states.setdefault(name, []).append(own[name][: spec[0]])
        return states

    def _table_wide_states(self) -> dict[str, list[Tensor]]:
        states = (
            [*map(self.fused.updater.state.table_wide, range(len(self.embedding_specs)))]
            if self.fused
            else []
        )  # with no flush
        names = [name for name, view in states[0].items() if not view.ndim] if states else []
        return {name: [own[name] for own in states] for name in names}

    def _description(self) -> dict[str, Tensor]:
        tables = [Table(max(rows, 1), dim) for rows, dim, *_ in self.embedding_specs]
        rows = torch.tensor([self.embedding_specs[index][0] for index in self.feature_table_map])
        return feature_layout(tables, self.feature_table_map) | {"rows_per_table": rows}

    def _entries(self) -> dict[str, Tensor]:
        """What FBGEMM's own `state_dict` has, less the buffers of its cache."""
        saved = self._description() | {
            "placeholder_autograd_tensor": torch.zeros(0),
            "bounds_check_warning": self.bounds_check_warning,
            "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64),
            "lxu_cache_weights": torch.zeros(0, 0),
        }
        for name in ("weights", *self._states()):
            saved |= checkpoints.entries(name, self.get_states(name), self.feature_table_map)
        if isinstance(self.bags, FlatBags):
            saved["weights_dev"] = self.bags.weights.detach()
        if self._saves_iter:
            saved["iter"] = self.iter
        saved |= {name: torch.stack(views) for name, views in self._table_wide_states().items()}
        if self.fused is not None and "counter_halflife" in self.fused.defaults:
            largest = saved.pop("largest_counter", torch.zeros(1))
            saved["max_counter"] = largest.amax(dim=0, keepdim=True).float() + 1
        return saved

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """Has FBGEMM's keys in place of those of `self.bags`."""
        saved = super().state_dict(*arguments, **keywords)
        prefix = arguments[1] if len(arguments) > 1 else keywords.get("prefix", "")
        for key in [key for key in saved if key.startswith(f"{prefix}bags.")]:
            del saved[key]
        return saved

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.current_device.type != "meta":
            self._warn_of_skipped_ids()
        destination.update({prefix + key: values for key, values in self._entries().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys = [key for key in state_dict if key.startswith(prefix)]
        saved = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
        if self.current_device.type == "meta" and metadata.get("assign_to_params_buffers"):
            self.to_empty(device=saved["weights_dev"].device)
        own = self._entries().keys() - checkpoints.MACHINERY
        missing += sorted(prefix + key for key in own - saved.keys())
        unexpected += sorted(prefix + key for key in saved.keys() - own - {*checkpoints.MACHINERY})
        try:
            self._load(saved)
        except ValueError as error:
            raise RuntimeError(f"cannot load {prefix}{error}") from None
        self.bags.state_dict(destination=state_dict, prefix=f"{prefix}bags.")  # torch loads it next

    def _load(self, saved: dict[str, Tensor]) -> None:
        """Checks everything before it changes anything."""
        for key, own in self._description().items():
            if (
                key in saved
                and key not in checkpoints.MACHINERY
                and saved[key].tolist() != own.tolist()
            ):
                raise ValueError(f"{key} is {saved[key].tolist()}, but here it is {own.tolist()}")
        weights, features = self.split_embedding_weights(), self.feature_table_map
        copies = [
            (views, checkpoints.tables_in(saved, name, views, features))
            for name, views in ({"weights": weights} | self._states()).items()
            if all(f"{name}_{part}" in saved for part in checkpoints.PARTS)
        ]
        if "max_counter" in saved:
            saved["largest_counter"] = (saved["max_counter"] - 1).expand(len(weights))
        for name, views in self._table_wide_states().items():
            copies += [(views, list(saved[name]))] if name in saved else []
        for views, values in copies:
            for view, value in zip(views, values, strict=True):
                view.copy_(value)
        checkpoints.write_cached_rows(saved, weights, features)

        states = self._states()
        if self.fused is not None and "iter" in saved:
            self.set_optimizer_step(int(saved["iter"]))
        elif "prev_iter" in states:  # FBGEMM does not save the count that these depend on
            self.set_optimizer_step(max(int(own.max()) for own in states["prev_iter"] if len(own)))

    def set_optimizer_step(self, step: int) -> None:
        optimizer = self._require_optimizer()
        optimizer.step_count = step
        optimizer.updater.state.swept.zero_()
