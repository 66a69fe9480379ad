"""The cache of host and virtual tables. Each launch serves all the tables of a module.

A slab holds the resident rows of one or more tables, a row to a slot, and its directory maps a
table and an id to the slot. The other rows are at the slab's home. A lookup is two calls: `find`
lists a move for each distinct id that is not resident, and `admit` carries the moves out. Between
them the host may enlarge a slab, or read a store. Nothing lasting changes until `admit`.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

from kernelgen.genscript.arguments import Access, Argument, Entry, Record, Scalar, Tensor
from kernelgen.genscript.backends import CPU, CUDA, HIP
from kernelgen.genscript.dtypes import BOOL, FP32, INDICES, INT32, INT64, WEIGHTS_TYPES, DType
from kernelgen.genscript.faults import FAULT_ARGUMENT
from kernelgen.genscript.operators.embedding import FaultCode
from kernelgen.genscript.variant import Operator, Variant

NO_SLOT = -(2**63) + 1  # replaces padding: it is every slab's padding id
PLENTY = 2**60  # stands for a limit or a room that has no end
MAX_TABLES = 2**16 - 1
BUCKET_WORDS, IDS_PER_BUCKET = 8, 4
MOST_SIGHTINGS, MOST_SKETCH_BYTES = 255, 2**30


class Home(IntEnum):
    """Where a slab's rows are when they are not resident."""

    NONE = 0  # they never leave
    DENSE = 1  # in arrays on the host, at their ids
    ARENA = 2  # in records on the host, which a second directory finds
    STORE = 3  # where only the host can read them


class Purpose(IntEnum):
    """Rows are used in turns. Those that the present turn has used cannot leave."""

    NEW_TURN = 0
    SAME_TURN = 1
    PREFETCH = 2  # for the next turn; it takes only what there is room for
    TRIM = 3  # ends the turn, but keeps what was prefetched
    EMPTY = 4


DIRECTORY = Record(
    "Directory",
    "Addresses, but for the two sizes. `vacant` is a stack of slots, and `vacancies` its height.",
    ("tenants", "capacity", "buckets", "bucket_count", "vacant", "vacancies"),
)

SLAB = Record(
    "Slab",
    "`row_ids` and `chunks` are addresses. Each chunk of an arena has 2^chunk_bits records.",
    (
        *("home", "capacity", "most", "limit", "row_ids", "table", "column_count", "width"),
        *("weights_type", "chunks", "chunk_bits", "record_bytes"),
    ),
)

MEMBER = Record(
    "Member",
    "A table of the module, in the order of keys. `slab` is -1 if it is not cached.",
    (
        *("slab", "first_key", "rows", "id_limit", "has_padding", "padding_id", "first_column"),
        *("seed", "center", "scale", "uniform", "reads_zeros"),  # the floats are given as bits
    ),
)

COLUMN = Record(
    "Column",
    "History, weights or a state. `home` is a dense array's address, or an offset in a record.",
    ("values", "bytes", "home"),
)

DEMAND = Record(
    "Demand",
    "What is asked of a slab. `hand` is where its search for rows to evict goes on.",
    ("moves", "first_move", "pinned", "retries", "hand", *(f"padding{at}" for at in range(3))),
)

TALLY = Record(
    "Tally",
    "What has happened to a table.",
    ("looked_up", "misses", "created", "read", "written", *(f"padding{at}" for at in range(3))),
)

CLOCK = Record(
    "Clock",
    "It is on the device, so that it runs in a graph. `outlook` is the address of an Outlook.",
    ("stamp", "move_count", "is_retired", "outlook"),
)

OUTLOOK = Record(
    "Outlook",
    "In host memory. The slabs have room until the host has sent `horizon` ids in all.",
    ("horizon", "room", "is_short", "move_count"),
)

MOVE = Record(
    "Move",
    "A row that enters a slot, and one that leaves it. A place is an address, or 1 + a dense id.",
    ("id", "table", "position", "slot", "source", "target", "leaving_table"),
)

GATE = Record(
    "Gate",
    "A table's count-min sketch: `size` bytes at `counters`, of which `filled` are not zero.",
    ("admit_after", "counters", "size", "filled", "is_fading"),
)


def _records(record: Record, name: str, count: str | int, access: Access = Access.READ) -> Tensor:
    return replace(Tensor.of(record, name, count), access=access)


_MEMBERS = _records(MEMBER, "members", "table_count")
_SLABS = _records(SLAB, "slabs", "slab_count")
_COLUMNS = _records(COLUMN, "columns", "column_count")
_TALLIES = _records(TALLY, "tallies", "table_count", Access.MUTATE)
_DIRECTORIES = _records(DIRECTORY, "directories", "slab_count")
_CACHE = (
    _MEMBERS,
    _SLABS,
    _COLUMNS,
    _DIRECTORIES,
    _records(DIRECTORY, "arenas", "slab_count"),
    _records(DEMAND, "demands", "slab_count", Access.MUTATE),
    _TALLIES,
    _records(CLOCK, "clock", 1, Access.MUTATE),
    _records(MOVE, "moves", "most_moves", Access.MUTATE),
    Tensor("leaders", INT32, ("most_moves",), doc="scratch: the position that moves each id in"),
    Tensor("seen", INT64, ("seen_count",), doc="scratch: a hash set of the ids that missed"),
    Tensor("calls", INT64, (1,), Access.MUTATE, doc="how many have used that set"),
)
_PURPOSE = Scalar("purpose", INT32)
_ENTRIES = Tensor("entries", INT64, ("id_count",))
_TRAINED = Tensor("trained", BOOL, ("table_count",))


def _entry(name: str, doc: str, fixed: tuple[Argument, ...], *others: Argument) -> Entry:
    return Entry(name, doc, (*fixed, *others), fixed=tuple(each.name for each in fixed))


@dataclass(frozen=True)
class Caching(Variant):
    operator = "virtual"
    template = "caching"

    @property
    def name(self) -> str:
        return "caching"

    @property
    def constants(self) -> dict[str, int]:
        members = (*Home, *Purpose)
        named = {type(each).__name__ + each.name.title().replace("_", ""): each for each in members}
        return {"NoSlot": NO_SLOT, "Plenty": PLENTY} | {n: int(each) for n, each in named.items()}

    @property
    def fault_codes(self) -> type[FaultCode]:
        return FaultCode

    @property
    def weights_types(self) -> tuple[DType, ...]:
        return WEIGHTS_TYPES

    @property
    def records(self) -> list[Record]:
        return [*super().records, OUTLOOK]

    @property
    def entries(self) -> tuple[Entry, ...]:
        return *self._lookup_entries, *self._step_entries, *self._upkeep_entries

    @property
    def _lookup_entries(self) -> tuple[Entry, ...]:
        copied = "the ids, where each feature starts, their end, and each feature's table"
        find = _entry(
            "find",
            "Put slots in place of cached tables' ids, and list a move for each id that has none.",
            _CACHE,
            Tensor("indices", INDICES, ("id_count",)),
            Tensor("offsets", INDICES, ("offset_count",)),
            Tensor("feature_tables", INT64, ("feature_count",)),
            Tensor("first_bags", INT64, ("feature_count",), optional=True),
            Tensor("slots", INT64, ("id_count",), Access.OUTPUT),
            Tensor(
                "batch", INT64, ("id_count + 2 * feature_count + 1",), Access.OUTPUT, doc=copied
            ),
            replace(
                FAULT_ARGUMENT, optional=True, doc="where a bad id or a stale graph is reported"
            ),
            Scalar("call", doc="names this call in a fault"),
            Scalar("bags", doc="of each feature, if there are no `first_bags`"),
            _PURPOSE,
            Scalar("is_lookup", BOOL, doc="if not, nothing is tallied and no id is reported"),
            Scalar("skip_bad_ids", BOOL),
            Scalar("takes_padding", BOOL, doc="as an id like any other"),
            Scalar("waits", BOOL, doc="whether the host will read the outlook before `admit`"),
        )
        plan_trim = _entry(
            "plan_trim",
            "List a move for each row that a slab has too many, as far as there is room for moves.",
            _CACHE,
            Tensor("limits", INT64, ("slab_count",)),
            _PURPOSE,
        )
        departed = "for each move, the id, 1 + the table and the record that go to a store"
        sizes = (
            Scalar("widest", doc="the most bytes in any column's row"),
            Scalar("stash_bytes", doc="the most in a whole row, with each column padded to 16"),
        )
        admit = _entry(
            "admit",
            "Carry the moves out, and complete the slots that `find` gave.",
            (*_CACHE, *sizes),
            Tensor("slots", INT64, ("id_count",), Access.MUTATE, optional=True),
            Tensor(
                "departures",
                INT64,
                ("departure_count", "departure_words"),
                Access.MUTATE,
                optional=True,
                doc=departed,
            ),
            Scalar("sent", doc="the ids that the host has sent in all"),
            Scalar("stash_rows", doc="how many moves a GPU puts in the order of their homes"),
            _PURPOSE,
            Scalar("is_aside", BOOL, doc="whether to leave most of the processors to other work"),
        )
        return find, plan_trim, replace(admit, workspace=True)

    @property
    def _step_entries(self) -> tuple[Entry, ...]:
        rekey = _entry(
            "rekey",
            "A lookup's entries, with the keys of the slots that its ids have now.",
            (_MEMBERS,),
            Tensor("entries", INT64, ("count",)),
            Tensor("slots", INT64, ("count",)),
            Tensor("features", INT64, ("feature_words",), doc="the batch, without its ids"),
            Tensor("rekeyed", INT64, ("count",), Access.OUTPUT),
        )
        mark = _entry(
            "mark",
            "Note that the rows which the sorted entries name were updated.",
            (_MEMBERS, _SLABS, _COLUMNS, _DIRECTORIES, _TALLIES),
            _TRAINED,
            _ENTRIES,
            FAULT_ARGUMENT,
            Scalar("time"),
        )
        screen = Entry(
            "screen",
            "Count the sightings of ids with no row, and leave out those that are still too rare.",
            (
                *(_MEMBERS, _SLABS, _COLUMNS, _DIRECTORIES),
                _records(GATE, "gates", "table_count", Access.MUTATE),
                *(_TRAINED, _ENTRIES),
                Tensor("screened", INT64, ("id_count",), Access.OUTPUT),
                Scalar("counts", BOOL, doc="not when a step that failed is tried again"),
                FAULT_ARGUMENT,
            ),
        )
        return rekey, mark, screen

    @property
    def _upkeep_entries(self) -> tuple[Entry, ...]:
        directory, ids = _records(DIRECTORY, "directory", 1), Tensor("ids", INT64, ("count",))
        found = Tensor("slots", INT64, ("count",), Access.OUTPUT)
        draw = (
            ids,
            Tensor("rows", FP32, ("count", "width"), Access.OUTPUT),
            Scalar("width"),
            Scalar("seed"),
            Scalar("center", FP32),
            Scalar("scale", FP32),
            Scalar("uniform", BOOL, doc="within center +- scale; else a bell of that deviation"),
        )
        return (
            Entry("locate", "Each id's slot, or -1.", (directory, ids, found, Scalar("table"))),
            Entry(
                "vacate", "Free distinct slots.", (directory, Tensor("slots", INT64, ("count",)))
            ),
            Entry("reindex", "Enter `count` slots in empty buckets.", (directory, Scalar("count"))),
            Entry("draw", "Each id's first weights: the same bits on every backend.", draw),
        )


OPERATOR = Operator(
    "virtual",
    "The cache of host and virtual tables.",
    lambda selection: [Caching()],
    lambda variant: True,
    backends=(CPU, CUDA, HIP),
)
