"""Saves and loads a training adapter under the keys of FBGEMM's `state_dict`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernelgen.fbgemm import flat_buffers
from kernelgen.fbgemm.bags import FlatBags
from kernelgen.fbgemm.views import PROGRESS_KEYS, Views, latest_step
from kernelgen.optim import FusedOptimizer
from kernelgen.runtime.interrupts import finishing
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_shapes
from kernelgen.torch_compat.storage import with_own_storage

# These describe FBGEMM's own machinery, so a checkpoint may have them or not.
OPTIONAL_KEYS = {
    *("placeholder_autograd_tensor", "bounds_check_warning", "table_wise_cache_miss"),
    *("feature_dims", "hash_size_cumsum", "cache_hash_size_cumsum", "total_cache_hash_size"),
    *("cache_index_table_map", "cache_miss_counter", "lxu_cache_weights", "lxu_cache_state"),
    *("lxu_state", "lxu_cache_locking_counter", "uvm_cache_stats", "local_uvm_cache_stats"),
    *("res_copy_done", "res_count", "res_identities", "res_indices", "res_runtime_meta"),
    "res_weights",
}


def feature_layout(shapes: Sequence[Sequence[int]], features: Sequence[int]) -> dict[str, Tensor]:
    """How FBGEMM describes the features, given each table's rows and dim."""
    dims = [shapes[index][1] for index in features]
    first_rows = [0, *accumulate(shape[0] for shape in shapes)]
    return {
        "D_offsets": torch.tensor([0, *accumulate(dims)], dtype=torch.int32, device="cpu"),
        "feature_dims": torch.tensor(dims, device="cpu"),
        "hash_size_cumsum": torch.tensor([first_rows[at] for at in (*features, -1)], device="cpu"),
    }


def table_layout(shapes: Sequence[Sequence[int]], features: Sequence[int]) -> dict[str, Tensor]:
    """The same, with the rows of each feature's table, which dense tables do not list."""
    rows = torch.tensor([shapes[index][0] for index in features], device="cpu")
    return feature_layout(shapes, features) | {"rows_per_table": rows}


def entries(views: Views, skipped_ids: Tensor, step: Tensor | None) -> dict[str, Tensor]:
    """What FBGEMM saves, less the buffers of its cache, and what else the next update depends on.

    No two entries share a storage.
    """
    saved = table_layout(views.specs, views.features) | {
        "placeholder_autograd_tensor": torch.zeros(0),
        "bounds_check_warning": skipped_ids,
        "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64),
        "lxu_cache_weights": torch.zeros(0, 0),
    }
    for name in ("weights", *views.row_states()):
        saved |= flat_buffers.entries(name, views.flat(name), views.features)
    if step is not None:
        saved["iter"] = step
    saved |= {name: values.clone() for name, values in views.table_states().items()}
    if views.has_counters:
        saved["max_counter"] = max_counter_of(saved.pop("largest_counter", torch.zeros(1)))
    saved |= {key: values.clone() for key, values in views.progress().items()}
    saved = {key: with_own_storage(values) for key, values in saved.items()}
    if isinstance(views.bags, FlatBags):
        saved["weights_dev"] = views.bags.weights.detach()[: sum(spec[0] for spec in views.specs)]
    return saved


def may_be_key(name: str, fused: FusedOptimizer | None) -> bool:
    """Of those `entries` that are not members already. Making the entries would flush a cache."""
    if name in ("placeholder_autograd_tensor", "lxu_cache_weights", *PROGRESS_KEYS.values()):
        return True
    return fused is not None and (
        any(each.name == name.rpartition("_")[0] for each in fused.rule.states)
        or any(each.name == name and each.is_state for each in fused.rule.settings)
    )


def check_entries(own: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
    """The size of a flat buffer depends on the placements, so `checked_load` checks that."""
    others = [key for key, value in saved.items() if not isinstance(value, Tensor)]
    refuse_checkpoint([f"{key} is not a tensor" for key in others], RuntimeError)
    problems = [
        f"{key} is {saved[key].tolist()}, but here it is {own[key].tolist()}"
        for key in ("D_offsets", "rows_per_table")
        if key in saved and saved[key].tolist() != own[key].tolist()
    ]
    fixed = [k for k in own if k not in OPTIONAL_KEYS and not k.endswith(("_dev", "_host", "_uvm"))]
    problems += wrong_shapes({key: own[key].shape for key in fixed}, saved)
    refuse_checkpoint(problems, RuntimeError)


def checked_load(views: Views, saved: Mapping[str, Tensor]) -> Callable[[], None]:
    """Raises unless the flat buffers fit. Nothing changes until the result is called."""
    targets = {"weights": views.weights()} | views.row_states()
    sources = {
        name: flat_buffers.tables_in(saved, name, tables, views.features)
        for name, tables in targets.items()
        if all(f"{name}_{part}" in saved for part in flat_buffers.Flat._fields)
    }
    copies = [pair for name in sources for pair in zip(targets[name], sources[name], strict=True)]
    # A partial load in place leaves an entry that the checkpoint lacks as it was, usually at 0.
    if "max_counter" in saved:
        exact = saved.get("largest_counter")
        if exact is None or float(max_counter_of(exact)) != float(saved["max_counter"]):
            saved = {**saved, "largest_counter": saved["max_counter"].double() - 1}
    own = views.table_states() | views.progress()
    copies += [(view, saved[name]) for name, view in own.items() if name in saved]
    step = int(saved["iter"]) if "iter" in saved else None
    if not step and "prev_iter" in sources:
        step = latest_step(sources["prev_iter"])
    cached = flat_buffers.cached_rows(saved, targets["weights"], views.features)

    def load() -> None:
        for target, source in copies:
            target.copy_(source.detach())
        for table, rows, values in cached:
            table[rows] = values
        if step is not None and views.fused is not None:
            views.fused.step_count = step
            if "last_sweep" not in saved:
                views.fused.updater.state.swept.zero_()

    return lambda: finishing(load)


def max_counter_of(largest_counters: Tensor) -> Tensor:
    return largest_counters.amax(dim=0, keepdim=True).float() + 1
