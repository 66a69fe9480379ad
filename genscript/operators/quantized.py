"""Table-batched lookup of quantized rows, for serving. One launch serves the tables of a format."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelgen.genscript.arguments import Access, Entry, Record, Scalar, Tensor
from kernelgen.genscript.dtypes import BOOL, FP32, INDICES, INT32, UINT8, DType
from kernelgen.genscript.faults import FAULT_ARGUMENT
from kernelgen.genscript.operators import embedding
from kernelgen.genscript.row_formats import FORMATS, RowFormat
from kernelgen.genscript.variant import Operator, Selection, Variant

SPARE_BYTES = 64  # after the last row, so that a kernel may read whole vectors
MAX_STORED_ROWS = 2**31 - 1
NO_REMAPPING = -1

SEGMENT = Record(
    "Segment",
    "The bags of one feature. `first_weight` is in bytes, and `rows` counts pruned rows too.",
    (*embedding.SEGMENT.fields, "row_bytes", "stored_rows", "first_remapping"),
)


@dataclass(frozen=True)
class QuantizedLookup(Variant):
    operator = "quantized"
    template = "lookup"

    format: RowFormat
    output: DType = FP32
    pooled: bool = True

    @property
    def name(self) -> str:
        return f"lookup{'' if self.pooled else '_none'}_{self.format.name}_to_{self.output}"

    @property
    def fault_codes(self) -> type[embedding.FaultCode]:
        return embedding.FaultCode

    @property
    def entries(self) -> tuple[Entry, ...]:
        arguments = (
            Tensor("weights", UINT8, ("byte_count",), doc=f"ends in {SPARE_BYTES} spare bytes"),
            Tensor.of(SEGMENT, "segments", "segment_count"),
            Tensor("remappings", INT32, ("remapping_count",), optional=True, doc="-1 is pruned"),
            Tensor("indices", INDICES, ("id_count",)),
            Tensor("offsets", INDICES, ("offset_count",)),
            Tensor("sample_weights", FP32, ("id_count",), optional=True),
            Tensor("output", self.output, ("output_rows", "output_columns"), Access.MUTATE),
            FAULT_ARGUMENT,
            Scalar("call", doc="names this call in a fault"),
            Scalar("batch"),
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


def variants(selection: Selection) -> Iterator[Variant]:
    for row_format in FORMATS.values():
        yield QuantizedLookup(row_format)
    for name in ("int8", "int4"):
        yield QuantizedLookup(FORMATS[name], DType.FP16)
    yield QuantizedLookup(FORMATS["int8"], pooled=False)


def is_prebuilt(variant: Variant) -> bool:
    assert isinstance(variant, QuantizedLookup)
    return variant.pooled and variant.format.name in ("int8", "int4")


OPERATOR = Operator("quantized", "Table-batched lookup of quantized rows.", variants, is_prebuilt)
