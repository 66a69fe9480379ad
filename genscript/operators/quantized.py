"""Table-batched lookup of quantized rows, for serving. One launch serves the tables of a format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from kernelgen.genscript.arguments import Access, Argument, Entry, Record, Scalar, Tensor
from kernelgen.genscript.dtypes import BOOL, FP32, INDICES, INT32, INT64, UINT8, DType
from kernelgen.genscript.faults import FAULT_ARGUMENT
from kernelgen.genscript.operators import embedding
from kernelgen.genscript.pipeline import REPORT_WORDS, Kernel, Pipeline
from kernelgen.genscript.row_formats import FORMATS, RowFormat
from kernelgen.genscript.signatures import Result, Signature
from kernelgen.genscript.variant import Operator, Selection, Variant

SPARE_BYTES = 64  # after the last row, so that a kernel may read whole vectors
RANGE_BYTES = 8  # an fp32 scale and bias, after each feature's codes in int8 output
MAX_STORED_ROWS = 2**31 - 1
NO_REMAPPING = -1
UNIT_BYTES = 16  # a keyed table's records are aligned to this, and its links count in it

SEGMENT = Record(
    "Segment",
    "The bags of one feature. `first_weight` is in bytes, and `rows` counts pruned rows too.",
    (*embedding.SEGMENT.fields, "row_bytes", "stored_rows", "first_remapping"),
    {
        **embedding.SEGMENT.notes,
        "row_bytes": "from one row to the next",
        "stored_rows": "those that are not pruned",
        "first_remapping": f"where its table starts in `remappings`, or {NO_REMAPPING}",
    },
)

KEYS = Record(
    "Keys",
    "How a table that is keyed by id finds its rows, and draws others. Floats are given as bits.",
    (
        *("salt", "buckets", "slots", "first_pilot", "first_record", "record_bytes"),
        *("is_changed", "first_log", "log_units", "log_room", "has_padding"),
        *("draws", "seed", "center", "scale", "uniform"),
    ),
)


def prefix_bytes(row_format: RowFormat) -> int:
    """What comes before the row in a keyed table's record: an id, a link and any padding."""
    return 12 + -12 % row_format.chunk_bytes


@dataclass(frozen=True)
class QuantizedLookup(Variant):
    operator = "quantized"
    template = "lookup"

    format: RowFormat
    output: DType = FP32  # UINT8 gives each id's stored bytes, without pooling and on a CPU
    pooled: bool = True
    keyed: bool = False  # its tables take any id

    @property
    def name(self) -> str:
        kind = "_keyed" * self.keyed + "_none" * (not self.pooled)
        return f"lookup{kind}_{self.format.name}_to_{self.output}"

    @property
    def copies_rows(self) -> bool:
        return self.output is UINT8

    @property
    def spare_bytes(self) -> int:
        return SPARE_BYTES

    @property
    def prefix_bytes(self) -> int:
        return prefix_bytes(self.format)

    @property
    def fault_codes(self) -> type[embedding.FaultCode]:
        return embedding.FaultCode

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments: tuple[Argument, ...] = (
            Tensor("weights", UINT8, ("byte_count",), doc=f"ends in {SPARE_BYTES} spare bytes"),
            Tensor.of(SEGMENT, "segments", "segment_count"),
            Tensor("remappings", INT32, ("remapping_count",), optional=True, doc="-1 is pruned"),
            *([Tensor.of(KEYS, "keys", "table_count")] if self.keyed else []),
            Tensor("indices", INDICES, ("id_count",)),
            Tensor("offsets", INDICES, ("offset_count",), doc=embedding.OFFSETS_DOC),
            Tensor("sample_weights", FP32, ("id_count",), optional=True),
            Tensor("output", self.output, ("output_rows", "output_columns"), Access.MUTATE),
            FAULT_ARGUMENT,
            Scalar("call", doc="names this call in a fault"),
            Scalar("batch", doc="the bags of each feature"),
            Scalar("widest", doc="the largest width of any segment"),
            Scalar("alignment", doc="a power of two that divides every width and output position"),
            Scalar("row_alignment", doc="a power of two that divides every row's position"),
            Scalar("mean", BOOL),
            Scalar("count_padding", BOOL, doc="in a mean, as a pruned id always is"),
            Scalar("skip_bad_ids", BOOL),
        )
        varying = ("indices", "offsets", "sample_weights", "output", "batch")
        fixed = tuple(each.name for each in arguments if each.name not in varying)
        return (Entry("lookup", "Decode each bag's rows into `output`.", arguments, fixed=fixed),)

    @property
    def pipeline(self) -> Pipeline:
        kernels = [Kernel("pool_bags"), Kernel("publish_faults", on_every_core=False)]
        # Its tile is small, since unpacking needs several times the room of the values.
        return Pipeline(self.entries[0], kernels, f"cores * {REPORT_WORDS}", tile_size=1024)


@dataclass(frozen=True)
class Encode(Variant):
    """Turns a lookup's fp32 output into FBGEMM's int8 output."""

    operator = "quantized"
    template = "encode"
    range_bytes: ClassVar[int] = RANGE_BYTES

    @property
    def name(self) -> str:
        return "encode_int8"

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {ENCODE: "encode"}

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments = (
            Tensor("values", FP32, ("rows", "columns")),
            Tensor("starts", INT64, ("features",), doc="each feature's first column"),
            Tensor(
                *("encoded", UINT8, ("rows", "row_bytes"), Access.OUTPUT),
                doc="for each feature, a code for each column, an fp32 scale and an fp32 bias",
            ),
        )
        derived = {"row_bytes": f"columns + {RANGE_BYTES} * features"}
        return (Entry("encode", "Quantize each feature of each row.", arguments, derived=derived),)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.entries[0], [Kernel("encode_rows")], tile_size=1024)


ENCODE = Signature("quantized_encode", Encode, {}, ("values", "starts"), (Result("encoded"),))


def variants(selection: Selection) -> Iterator[Variant]:
    yield Encode()
    for row_format in FORMATS.values():
        yield QuantizedLookup(row_format)
    for name in ("int8", "int4"):
        yield QuantizedLookup(FORMATS[name], DType.FP16)
    yield QuantizedLookup(FORMATS["int8"], pooled=False)
    for name in ("int8", "int4", "fp16"):
        yield QuantizedLookup(FORMATS[name], keyed=True)
    yield QuantizedLookup(FORMATS["int8"], DType.FP16, keyed=True)
    yield QuantizedLookup(FORMATS["int8"], pooled=False, keyed=True)


def is_prebuilt(variant: Variant) -> bool:
    if not isinstance(variant, QuantizedLookup):
        return False
    return variant.pooled and variant.format.name in ("int8", "int4")


OPERATOR = Operator("quantized", "Table-batched lookup of quantized rows.", variants, is_prebuilt)
