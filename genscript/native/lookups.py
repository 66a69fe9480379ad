"""The lookups as operators of a shipped program, whose layout is among its constants.

Each call is one launch, which fills its own tables' part of `output`. Packages store these names
and parameters, so neither may change.
"""

from dataclasses import replace

from kernelgen.genscript.arguments import Limit, Scalar, Text
from kernelgen.genscript.dtypes import FLOATS, DType
from kernelgen.genscript.operators.embedding import MAX_IDS, MAX_OUTPUT, FaultCode, Lookup
from kernelgen.genscript.operators.quantized import QuantizedLookup
from kernelgen.genscript.row_formats import format_named
from kernelgen.genscript.signatures import Named, Option, Signature, TypeOf

DETAILS = Text("details", doc="for each subject of a fault, its pairs of `word=value`")

_BATCH = ("indices", "offsets", "sample_weights", "output")
_OWN = (
    Scalar("features", doc="the bags in a unit of `batch`"),
    Scalar("width", doc="the outputs in a unit of `batch`, or without pooling for each id"),
    DETAILS,
)
_OPTIONS = ("widest", "alignment", "mean", "skip_bad_ids", *(each.name for each in _OWN))
_DEFAULTS = {"call": "0", "batch": "(offset_count - 1) // features"}


def _limits(is_pooled: str) -> tuple[Limit, ...]:
    return (
        Limit(
            "offset_count > 0 and batch * features == offset_count - 1",
            "offsets must have features x batch + 1 entries, the last being the number of ids; "
            "got {offset_count} entries for {features} features",
        ),
        Limit("batch > 0 or id_count == 0", "an empty batch has no ids; got {id_count}"),
        Limit(
            f"id_count <= {MAX_IDS} and offset_count - 1 <= {MAX_IDS}",
            f"a call takes at most {MAX_IDS:,} ids, and as many bags; "
            "got {id_count:,} and {offset_count - 1:,}",
        ),
        Limit(
            f"output.numel() == (batch if {is_pooled} else id_count) * width",
            "an output of {output.numel()} values does not fit {offset_count} offsets and "
            "{id_count} ids",
        ),
    )


LOOKUP = Signature(
    "shipped_lookup",
    Lookup,
    {
        "weights": TypeOf("weights", FLOATS),
        "output": Named("output_type", DType.parse, "fp32"),
        "pooling": Named("pooling", str, "sum"),
    },
    parameters=("weights", "segments", *_BATCH, "output_type", "pooling", "unit_bags", *_OPTIONS),
    results=(),
    defaults=_DEFAULTS | {"most_bags": "batch * unit_bags"},
    faults=FaultCode,
    entry="lookup",
    own=(*_OWN, Scalar("unit_bags", doc="the most that a segment has in a unit of `batch`")),
    limits=(
        *_limits("pooling != 'none'"),
        Limit(
            f"output_count <= {MAX_OUTPUT}",
            f"a call gives at most {MAX_OUTPUT:,} output values, got {{output_count:,}}",
        ),
    ),
)
QUANTIZED_LOOKUP = replace(
    LOOKUP,
    name="shipped_quantized_lookup",
    variant=QuantizedLookup,
    choices={
        "format": Named("row_format", format_named, "int8"),
        "output": LOOKUP.choices["output"],
        "pooled": Option("pooled"),
    },
    parameters=(
        *("weights", "segments", "remappings", *_BATCH, "output_type", "row_format", "pooled"),
        *("row_alignment", "count_padding", *_OPTIONS),
    ),
    defaults=_DEFAULTS,
    own=_OWN,
    limits=_limits("pooled"),
)
