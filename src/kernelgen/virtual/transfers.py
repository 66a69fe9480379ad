"""The host's part in a list of moves: the rows that come from a store, or go to one."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kernelgen.genscript.operators.virtual import MOVE
from kernelgen.runtime.memory import allocate
from kernelgen.stores.base import Store
from kernelgen.stores.records import exists

HEADER_WORDS = 2  # of a departure: its id, and 1 + its table
_SOURCE = MOVE.fields.index("source")


def read_arrivals(stores: Mapping[int, Store], moves: Tensor) -> list[Tensor]:
    """Gives each move the address of its record. Those are valid while the result is kept."""
    wanted = list(_by_table(stores, *moves[:, :2].cpu().T))
    for store, _, _ in wanted:
        store.wait_for_room()
    fetches = [store.start_fetch(ids) for store, ids, _ in wanted]  # all the stores read at once
    sources, kept = torch.zeros(len(moves), dtype=torch.int64, device="cpu"), []
    for (_, _, places), finish in zip(wanted, fetches, strict=True):
        records = finish()
        kept.append(records.to(moves.device).contiguous())
        first, size = kept[-1].data_ptr(), records[0].nbytes
        addresses = torch.arange(first, first + records.nbytes, size, device="cpu")
        sources.index_copy_(0, places, addresses.mul_(exists(records)))
    moves[:, _SOURCE] = sources
    return kept


def new_departures(stores: Mapping[int, Store], count: int, device: torch.device) -> Tensor:
    words = max(store.layout.words for store in stores.values())
    departures = allocate((count, HEADER_WORDS + words), torch.int64, device)
    return departures.zero_()  # a record's padding too


def write_departures(stores: Mapping[int, Store], departures: Tensor) -> None:
    """It only queues them, so it cannot fail, and it may be repeated."""
    ids, owners = departures[:, :HEADER_WORDS].cpu().T
    for store, own, places in _by_table(stores, ids, owners - 1):
        words, device = store.layout.words, departures.device
        records = allocate((len(own), words), torch.int64, device)
        leaving = departures[:, HEADER_WORDS : HEADER_WORDS + words]
        torch.index_select(leaving, 0, places.to(device), out=records)
        if not records.is_cpu:  # pinned memory is reused, and fresh pages are slow
            records = torch.empty_like(records, device="cpu", pin_memory=True).copy_(records)
        store.put(own, records)


def _by_table(
    stores: Mapping[int, Store], ids: Tensor, tables: Tensor
) -> Iterator[tuple[Store, Tensor, Tensor]]:
    """Each store's ids in ascending order, and their places. NumPy sorts ten times as fast."""
    order = tables.numpy().astype("uint16").argsort(kind="stable")
    numbers, counts = torch.unique_consecutive(
        torch.from_numpy(tables.numpy()[order]), return_counts=True
    )
    stop = 0
    for table, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        places, stop = order[stop : stop + count], stop + count
        if table in stores:
            places = places[ids.numpy()[places].argsort()]
            yield stores[table], torch.from_numpy(ids.numpy()[places]), torch.from_numpy(places)
