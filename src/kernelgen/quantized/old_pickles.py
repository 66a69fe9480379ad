"""Reads the state that 0.2.0 pickled: resident tables in one tensor, host tables in another."""

from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from kernelgen.tables.table import HostTable

Place = SimpleNamespace


class Storage(NamedTuple):
    resident: Tensor
    host: Tensor


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    (resident, host), remappings = state["_lookup"]
    rows = [
        (host if isinstance(each.table, HostTable) else resident, each.first_byte, each.row_bytes)
        for each in state["_places"]
    ]
    remapped = {index: each for index, each in enumerate(remappings) if each is not None}
    kept = {name: state[name] for name in state.keys() - {"_lookup", "_places", "_names"}}
    return kept | {"engine": (rows, remapped, resident)}
