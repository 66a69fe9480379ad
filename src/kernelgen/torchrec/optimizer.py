"""TorchRec's view of a module's optimizer, with all that the next update depends on.

TorchRec saves the states of rows. The rest, such as Adam's step count, is added to them here.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torchrec.optim.keyed import KeyedOptimizer

from kernelgen.fbgemm.views import PROGRESS_KEYS, latest_step
from kernelgen.genscript.rules.schedule import leaves_of
from kernelgen.torchrec.rebind import find

_States = Sequence[Mapping[str, Tensor]]  # for each shard, by name


class _TableState(dict[str, Any]):
    """`sharded` are the keys that TorchRec gave it, which every checkpoint has."""

    sharded: frozenset[str]

    def fitted(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """`saved`, with the progress that is wanted here. What it lacks keeps its value."""
        kept = {
            key: value
            for key, value in saved.items()
            if key in self or key.rpartition(".")[2].partition("@")[0] not in PROGRESS_KEYS.values()
        }
        return {key: value for key, value in self.items() if key not in self.sharded} | kept


class ModuleOptimizer(find("batched_embedding_kernel:EmbeddingFusedOptimizer")):  # type: ignore[misc]
    def post_load_state_dict(self) -> None:
        if self.defaults["_save_param_groups"]:  # TorchRec would pass the rate on a step late
            self._emb_module.set_learning_rate(self.param_groups[0]["lr"])


class ShardOptimizer(ModuleOptimizer):
    def __init__(
        self,
        config: Any,
        module: Any,
        group: Any = None,
        table: str | None = None,
        parameter: Tensor | None = None,
        weights: Sequence[Tensor] | None = None,
        states: _States | None = None,
    ) -> None:
        """It serves all the module's tables, or the one `table` whose `parameter` is given."""
        states = states or module.get_optimizer_state()
        with _as_states_of_rows(states, len(module.views.row_states())):
            super().__init__(config, module, group, table, parameter, weights, states)
        self._names = [each.name for each in config.embedding_tables]
        views, progress = self.state, module.views.progress()
        for key, weight in self.params.items():
            own = views[weight] = _TableState(views[weight])
            own.sharded, name = frozenset(own), table or key.removesuffix(".weight")
            for part, values in _progress_of(name, config.embedding_tables, progress).items():
                if f"{name}.{part.partition('@')[0]}" not in own.sharded:
                    own[f"{name}.{part}"] = values
        firsts = [self._names.index(name) for name in self._names]
        if table is None and "last_sweep" in progress and len(set(firsts)) < len(firsts):
            indices = torch.tensor(firsts, device=module.current_device)
            module.register_forward_pre_hook(partial(_sweep_shards_alike, indices))

    @property
    def state(self) -> Any:
        """TorchRec keeps its views of the state, and flushes a cache only for the weights."""
        self._emb_module.flush()
        return self.__dict__["state"]

    @state.setter
    def state(self, views: Any) -> None:
        self.__dict__["state"] = views

    def post_load_state_dict(self) -> None:
        super().post_load_state_dict()
        fused = self._emb_module.fused
        fused.step_count = fused.step_count or self._unsaved_step()

    def _unsaved_step(self) -> int:
        states = self._emb_module.get_optimizer_state()
        if states and "prev_iter" in states[0]:
            return latest_step([each["prev_iter"] for each in states])
        if "step" in leaves_of(self._emb_module.fused.rule) and any(
            values.any() for each in states for values in each.values()
        ):
            warnings.warn(
                f"the checkpoint of {self._names[0]!r} has optimizer state but no step count, so "
                "give that to fused_optimizer.set_optimizer_step()",
                stacklevel=2,
            )
        return 0


def _progress_of(
    name: str, shards: Sequence[Any], progress: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Plain tensors, which load under any sharding. Of equal keys, the ranks save only one."""
    own = {index: shard for index, shard in enumerate(shards) if shard.name == name}
    found = {"iter": progress["iter"]} if "iter" in progress else {}
    if "last_sweep" in progress:
        found["last_sweep"] = progress["last_sweep"].narrow(0, min(own), 1)
    for index, shard in own.items() if "largest_counter" in progress else ():
        row, column = shard.local_metadata.shard_offsets
        found[f"largest_counter@{row},{column}"] = progress["largest_counter"].narrow(0, index, 1)
    return found


def _sweep_shards_alike(firsts: Tensor, module: Any, _: object) -> None:
    """A load reaches only the first of a table's shards here, and one in place calls no hook."""
    swept = module.fused.updater.state.swept
    swept.copy_(swept[firsts])


@contextmanager
def _as_states_of_rows(states: _States, count: int) -> Iterator[None]:
    """TorchRec takes any state of one element for the table's, even that of a shard's only row.

    The first `count` states are those of rows.
    """
    single = [view for own in states for view in [*own.values()][:count] if view.numel() == 1]
    for view in single:
        vars(view)["nelement"] = lambda: 0
    try:
        yield
    finally:
        for view in single:
            del vars(view)["nelement"]


def _fitting(load: Any) -> Any:
    """TorchRec wants as many entries as it has, and counts them in the outermost optimizer.

    So this is the one place where a function of TorchRec is replaced. It acts only on our tables.
    """

    @wraps(load)
    def load_state_dict(self: Any, state_dict: Mapping[str, Any]) -> None:
        own, saved = self.state, state_dict["state"]
        fitted = {
            key: own[parameter].fitted(saved[key])
            for key, parameter in self.params.items()
            if key in saved and isinstance(own.get(parameter), _TableState)
        }
        load(self, {**state_dict, "state": {**saved, **fitted}} if fitted else state_dict)

    return load_state_dict


KeyedOptimizer.load_state_dict = _fitting(KeyedOptimizer.load_state_dict)
