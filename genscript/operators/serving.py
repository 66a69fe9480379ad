"""What the host does to build, change and check a serving table. `quantized` has its lookup.

docs/serving.md describes the bytes.
"""

from dataclasses import dataclass

from kernelgen.genscript.arguments import Access, Entry, Scalar, Tensor
from kernelgen.genscript.backends import CPU
from kernelgen.genscript.dtypes import BOOL, INT32, INT64, UINT8
from kernelgen.genscript.operators.quantized import KEYS
from kernelgen.genscript.variant import Operator, Variant


@dataclass(frozen=True)
class Upkeep(Variant):
    operator = "serving"
    template = "upkeep"

    @property
    def name(self) -> str:
        return "upkeep"

    @property
    def entries(self) -> tuple[Entry, ...]:
        image = Tensor("image", UINT8, ("byte_count",))
        changed_image = Tensor("image", UINT8, ("byte_count",), Access.MUTATE)
        keys = Tensor.of(KEYS, "keys", 1)
        place = (
            changed_image,
            keys,
            Tensor("is_placed", BOOL, (1,), Access.OUTPUT, doc="if not, try another salt"),
            Scalar("count", doc="of records, which fill the first slots"),
        )
        find = (
            image,
            keys,
            Tensor("ids", INT64, ("id_count",)),
            Tensor("records", INT64, ("id_count",), Access.OUTPUT, doc="or -1"),
            Tensor("links", INT64, ("id_count",), Access.OUTPUT, doc="the words before them"),
        )
        chain = (changed_image, keys, Tensor("records", INT64, ("record_count",)))
        list_rows = (
            image,
            keys,
            Tensor("records", INT64, ("count",), Access.OUTPUT),
            Scalar("count"),
        )
        checksum = (
            Tensor("words", INT32, ("word_count",)),
            Tensor("positions", INT64, ("word_count",), optional=True),
            Tensor("sum", INT64, (1,), Access.OUTPUT),
            Scalar("first", doc="the position of the first word, without `positions`"),
        )
        return (
            Entry("place", "Choose the pilots, and move each record to its slot.", place, True),
            Entry("find", "Where each id's newest record is, even if it has no row.", find),
            Entry("chain", "Link records of the log, of distinct ids, into their chains.", chain),
            Entry("list_rows", "Where the table's `count` rows are.", list_rows),
            Entry("checksum", "A sum to which each word adds a term of its own.", checksum),
        )


OPERATOR = Operator(
    "serving",
    "Builds and changes tables that are keyed by id.",
    lambda selection: [Upkeep()],
    lambda variant: True,
    backends=(CPU,),
)
