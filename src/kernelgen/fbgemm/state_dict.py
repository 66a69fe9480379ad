"""Saves and loads a training adapter under the keys of FBGEMM's `state_dict`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernelgen.fbgemm import flat_buffers
from kernelgen.fbgemm.bags import FlatBags
from kernelgen.fbgemm.views import Views
from kernelgen.runtime.interrupts import finishing
from kernelgen.tables.checkpoint import refuse_checkpoint, wrong_shapes
from kernelgen.tables.optimizer_state import Progress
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
    first_rows = [0, *accumulate(max(shape[0], 1) for shape in shapes)]
    return {
        "D_offsets": torch.tensor([0, *accumulate(dims)], dtype=torch.int32, device="cpu"),
        "feature_dims": torch.tensor(dims, device="cpu"),
        "hash_size_cumsum": torch.tensor([first_rows[at] for at in (*features, -1)], device="cpu"),
    }


def entries(views: Views, features: Sequence[int], step: Tensor | None) -> dict[str, Tensor]:
    """What FBGEMM saves, less the buffers of its cache. No two entries share a storage."""
    device = views.bags.device
    skipped = 0 if device.type == "meta" else views.bags.skipped_ids
    saved = _description(views, features) | {
        "placeholder_autograd_tensor": torch.zeros(0),
        "bounds_check_warning": torch.tensor([skipped], device=device),
        "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64),
        "lxu_cache_weights": torch.zeros(0, 0),
    }
    for name in ("weights", *views.row_states()):
        saved |= flat_buffers.entries(name, views.flat(name), features)
    if step is not None:
        saved["iter"] = step
    saved |= {name: values.clone() for name, values in views.table_states().items()}
    if views.has_counters:
        largest = saved.pop("largest_counter", torch.zeros(1))
        saved["max_counter"] = largest.amax(dim=0, keepdim=True).float() + 1
    saved = {key: with_own_storage(values) for key, values in saved.items()}
    if isinstance(views.bags, FlatBags):
        saved["weights_dev"] = views.bags.weights.detach()
    return saved


def checked_load(
    views: Views, features: Sequence[int], saved: Mapping[str, Any]
) -> Callable[[], None]:
    """Raises unless the checkpoint fits. Nothing changes until the result is called."""
    weights = views.weights()
    targets = {"weights": weights} | views.row_states()
    _check(views, features, saved, list(targets))
    sources = {
        name: flat_buffers.tables_in(saved, name, tables, features)
        for name, tables in targets.items()
        if all(f"{name}_{part}" in saved for part in flat_buffers.PARTS)
    }
    cached = flat_buffers.cached_rows(saved, weights, features)
    progress = _progress(views, saved, sources.get("prev_iter", ()))

    def load() -> None:
        for name, tables in sources.items():
            for target, source in zip(targets[name], tables, strict=True):
                target.copy_(source)
        for table, rows, values in cached:
            table[rows] = values
        if views.fused is not None:
            views.fused.updater.state.resume(dict(enumerate(progress)))

    return lambda: finishing(load)


def _description(views: Views, features: Sequence[int]) -> dict[str, Tensor]:
    rows = torch.tensor([views.specs[index][0] for index in features], device="cpu")
    return feature_layout(views.specs, features) | {"rows_per_table": rows}


def _check(
    views: Views, features: Sequence[int], saved: Mapping[str, Any], names: Sequence[str]
) -> None:
    others = [key for key, value in saved.items() if not isinstance(value, Tensor)]
    refuse_checkpoint([f"{key} is not a tensor" for key in others], RuntimeError)
    problems = [
        f"{key} is {saved[key].tolist()}, but here it is {own.tolist()}"
        for key, own in _description(views, features).items()
        if key in saved.keys() - OPTIONAL_KEYS and saved[key].tolist() != own.tolist()
    ]
    sizes = {"iter": 1, "max_counter": 1} | dict.fromkeys(views.table_states(), len(views.specs))
    sizes |= {f"{n}_{part}": len(features) for n in names for part in ("placements", "offsets")}
    problems += wrong_shapes({key: (size,) for key, size in sizes.items()}, saved)
    refuse_checkpoint(problems, RuntimeError)


def _progress(
    views: Views, saved: Mapping[str, Tensor], last_updates: Sequence[Tensor]
) -> list[Progress]:
    """Each table's present progress, overridden by what the checkpoint says of it."""
    if views.fused is None:
        return []
    states = {name: saved[name].tolist() for name in views.table_states() if name in saved}
    if views.has_counters and "max_counter" in saved:
        states["largest_counter"] = [float(saved["max_counter"]) - 1] * len(views.specs)
    # FBGEMM does not always save the count that `prev_iter` depends on.
    steps = [saved["iter"]] if "iter" in saved else [t.max() for t in last_updates if len(t)]
    tables = [each.copy() for each in views.fused.updater.state.progress()]
    step = max(map(int, steps), default=None)
    for index, progress in enumerate(tables):
        progress["states"] = progress["states"] | {name: own[index] for name, own in states.items()}
        if step is not None:
            progress["step"], progress["swept"] = step, 0
    return tables
