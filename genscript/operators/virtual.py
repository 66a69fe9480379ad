"""The index of cached tables, which maps any 64-bit id to a slot of a resident slab.

It is a hash table with linear probing. No id is reserved: a cell's `slot` alone says whether it is
in use. Finding, inserting and erasing are separate launches, so each is simple to run in parallel.
"""

from dataclasses import dataclass

from kernelgen.genscript.arguments import Access, Entry, Record, Scalar, Tensor
from kernelgen.genscript.backends import CPU, CUDA, HIP
from kernelgen.genscript.dtypes import BOOL, FP32, INDICES, INT32, INT64
from kernelgen.genscript.faults import FAULT_ARGUMENT
from kernelgen.genscript.variant import Operator, Variant

CELL = Record(
    "Cell",
    "`slot` is 0 in a cell that was never used, -1 in an erased one, and else 1 + the id's slot.",
    ("id", "slot"),
)

SLAB = Record(
    "Slab",
    "A cached table, in the order of keys. `cells`, `used`, `history` and `dirty` are addresses.",
    (
        *("cells", "cell_count", "used", "history", "dirty", "first_key", "capacity"),
        *("id_limit", "has_padding", "padding_id"),
    ),
)

TALLY = Record(
    "Tally",
    "What the kernels have seen of one slab. `missed_in` is the last call that missed a row.",
    ("missed_in", "looked_up", "created"),
)

FEATURE = Record(
    "Feature",
    "`first_bag` is in units of the call's `batch`. `slab` is -1 if the table is not cached.",
    ("first_bag", "slab"),
)

NOT_TRAINED = -(2**63)
NO_SLOT = -(2**63) + 1  # replaces padding and missed ids: it is every slab's padding id


@dataclass(frozen=True)
class Index(Variant):
    operator = "virtual"
    template = "index"

    @property
    def name(self) -> str:
        return "index"

    @property
    def no_slot(self) -> int:
        return NO_SLOT

    @property
    def entries(self) -> tuple[Entry, ...]:
        ids = Tensor("ids", INT64, ("id_count",))
        found = Tensor("slots", INT64, ("id_count",), Access.OUTPUT)
        cells = Tensor.of(CELL, "cells", "cell_count")
        changed_cells = Tensor("cells", INT64, cells.shape, Access.MUTATE, record=CELL)
        slabs = Tensor.of(SLAB, "slabs", "slab_count")
        tally_shape = ("slab_count", len(TALLY.fields))
        tallies = Tensor("tallies", INT64, tally_shape, Access.MUTATE, record=TALLY)
        resolve = (
            slabs,
            tallies,
            Tensor.of(FEATURE, "features", "feature_count"),
            Tensor("indices", INDICES, ("id_count",)),
            Tensor("offsets", INDICES, ("offset_count",)),
            found,
            Tensor("missed", INT32, ("id_count",), Access.OUTPUT, doc="the slab, or else -1"),
            Scalar("batch"),
            Scalar("call"),
            Scalar("stamp", doc="is written to `used` for each row that is found"),
            Scalar("counted", BOOL, doc="whether to add to `looked_up`"),
        )
        mark = (
            slabs,
            tallies,
            Tensor("times", INT64, ("slab_count",), doc="the least int64 if it is not trained"),
            Tensor("entries", INT64, ("id_count",), doc="sorted"),
            FAULT_ARGUMENT,
        )
        draw = (
            ids,
            Tensor("rows", FP32, ("id_count", "width"), Access.OUTPUT),
            Scalar("width"),
            Scalar("seed"),
            Scalar("center", FP32),
            Scalar("scale", FP32),
            Scalar("uniform", BOOL, doc="within center +- scale; else a bell of that deviation"),
        )
        return (
            Entry("resolve", "A batch with slots in place of its cached tables' ids.", resolve),
            Entry("mark", "Note that the rows which the entries name were updated.", mark),
            Entry("find", "The slot of each id, or -1.", (cells, ids, found)),
            Entry(
                "insert",
                "Add ids that are distinct and absent. Some cell must stay unused.",
                (changed_cells, ids, Tensor("slots", INT64, ("id_count",))),
            ),
            Entry("erase", "Remove ids that are distinct.", (changed_cells, ids)),
            Entry("draw", "Each id's first weights: the same bits on every backend.", draw),
        )


OPERATOR = Operator(
    "virtual",
    "The hash index of virtual tables.",
    lambda selection: [Index()],
    lambda variant: True,
    backends=(CPU, CUDA, HIP),
)
