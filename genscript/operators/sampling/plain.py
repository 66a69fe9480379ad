"""Draws from a filtered row, or writes the filtered row out.

Let n(i) be the count, and m(i) the share of the mass, of the entries strictly greater than entry i.
Top-k keeps i when n(i) < k, top-p when m(i) < p, and min-p when its probability is at least `min_p`
times the largest. So ties stay together, and every filter comes down to one cutoff value a row.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kernelgen.genscript.arguments import Access, Argument, Entry, Limit, Scalar, Tensor
from kernelgen.genscript.dtypes import BOOL, FLOATS, FP32, INDICES, INT64, DType
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes
from kernelgen.genscript.signatures import Result, Signature, TypeOf
from kernelgen.genscript.variant import Variant

DOC = "Token sampling with penalties, masks, temperature, top-k, top-p and min-p, and of drafts."

MAX_VOCABULARY = 2**30
# So that a launch has fewer than 2^31 blocks. Offsets are 64-bit.
MAX_ROWS = 2**30  # and draws
MAX_VALUES = 2**38


class FaultCode(FaultCodes):
    """Why a draw has no token. The position is its row, or for `BAD_INDEX` the draw itself."""

    BAD_INDEX = 1, IndexError, "indices[{position}] is {value}, but there are {subject} rows"
    BAD_TEMPERATURE = 2, ValueError, "temperature[{position}] must be finite and not negative"
    BAD_TOP_K = 3, ValueError, "top_k[{position}] must be -1 or more (-1 and 0 keep every token)"
    BAD_TOP_P = 4, ValueError, "top_p[{position}] must be from 0 to 1"
    BAD_MIN_P = 5, ValueError, "min_p[{position}] must be from 0 to 1"
    # FlashInfer gives token 0 for these rows, so only a strict draw reports them.
    BAD_ROW = 6, ValueError, "logits contains NaN or +inf in row {position}"
    EMPTY_ROW = 7, ValueError, "logits is -inf throughout row {position}, so no token can be drawn"


# The entries that draw tokens, with the highest fault code that each reports.
HIGHEST_CODES = {"draw": 0, "checked_draw": FaultCode.BAD_MIN_P, "strict_draw": FaultCode.EMPTY_ROW}

SHAPE = ("rows", "vocabulary")


def row_limits(called: str, most: int = MAX_VOCABULARY) -> tuple[Limit, ...]:
    """`called` is what the public functions call `values`."""
    return (
        Limit(
            f"0 < vocabulary <= {most}",
            f"{called} must have 1 to {most:,} tokens in a row, got {{vocabulary:,}}",
        ),
        Limit(
            f"rows <= {MAX_ROWS} and rows * vocabulary <= {MAX_VALUES}",
            f"{called} can have up to {MAX_ROWS:,} rows and {MAX_VALUES:,} values, "
            "got {[rows, vocabulary]}",
        ),
    )


def seed_limits(count: str) -> Iterator[Limit]:
    for name in "seed", "offset":
        yield Limit(
            f"{name} is None or {name}_count == {count} or {name}_count == 1",
            f"{name} must hold one number, or one for each of the {{{count}}} {count}, "
            f"got {{{name}_count}}",
        )


_ROW_LIMITS = row_limits("{'logits' if logits else 'probs'}")
DRAW_LIMITS = (
    Limit(f"draws <= {MAX_ROWS}", f"indices can ask for up to {MAX_ROWS:,} draws, got {{draws:,}}"),
    *seed_limits("draws"),
)


def setting(name: str, dtypes: tuple[DType, ...], length: str, doc: str) -> tuple[Argument, ...]:
    """A number that comes as a tensor, or else as `shared_<name>`."""
    return (
        Tensor(name, dtypes, (length,), optional=True, doc=doc),
        Scalar(f"shared_{name}", dtypes[-1], doc=f"for all, if `{name}` is null"),
    )


FILTERS = (
    *setting("temperature", (FP32,), "rows", "of logits; 0 is greedy"),
    *setting("top_k", INDICES, "rows", "0 and -1 keep all"),
    *setting("top_p", (FP32,), "rows", "1 keeps all"),
)
MIN_P = setting("min_p", (FP32,), "rows", "0 keeps all")
SEEDS = (
    *setting("seed", (INT64,), "seed_count", "one, or one for each draw"),
    *setting("offset", (INT64,), "offset_count", "one, or one for each draw"),
)
DRAWS = (
    # Not an output: Inductor 2.11 fails on an operator that returns a tensor while another, which
    # it may write to, is absent.
    Tensor("tokens", INDICES, ("draws",), Access.MUTATE),
    Tensor("valid", BOOL, ("draws",), Access.MUTATE, optional=True),
    Tensor("indices", INDICES, ("draws",), optional=True, doc="the row of each draw"),
    *SEEDS,
)


@dataclass(frozen=True)
class Sampler(Variant):
    operator = "sampling"
    template = "sampler"

    values: DType

    fault_codes = FaultCode
    draws = HIGHEST_CODES

    @property
    def name(self) -> str:
        return f"sampler_{self.values}"

    @property
    def filters(self) -> dict[str, DType]:
        """The entries that write rows out, with the type that each writes."""
        return {f"filter_to_{output}": output for output in (FP32, self.values)}

    @property
    def entries(self) -> tuple[Entry, ...]:
        rows = (
            Tensor("values", self.values, SHAPE, strided=True),
            Scalar("logits", BOOL, doc="or else probabilities, which need not sum to 1"),
            *FILTERS,
        )
        joint = Scalar("joint", BOOL, doc="whether top-p shares out the row, or what top-k kept")
        drawing = (*MIN_P, joint, *DRAWS)
        draw = "Draw tokens in proportion to their probability, among those that the filters keep."
        draws = (
            Entry(
                name,
                draw,
                (*rows, *drawing, FAULT_ARGUMENT) if reports else (*rows, *drawing),
                workspace=True,
                limits=(*_ROW_LIMITS, *DRAW_LIMITS),
            )
            for name, reports in self.draws.items()
        )
        filters = (
            Entry(
                name,
                "Apply top-k, then top-p. Give probabilities, or with `mask` the kept logits.",
                (*rows, Scalar("mask", BOOL), Tensor("output", output, SHAPE, Access.OUTPUT)),
                workspace=True,
                limits=_ROW_LIMITS,
            )
            for name, output in self.filters.items()
        )
        return (*draws, *filters)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {
            DRAW: "checked_draw",
            STRICT_DRAW: "strict_draw",
            DRAW_WITH_VALID: "draw",
            FILTER: f"filter_to_{self.values}",
            FILTER_TO_FP32: "filter_to_fp32",
        }


_ROWS = (
    *("values", "logits", "temperature", "shared_temperature"),
    *("top_k", "shared_top_k", "top_p", "shared_top_p"),
)
DRAW = Signature(
    "sampling_draw",
    Sampler,
    {"values": TypeOf("values", FLOATS)},
    parameters=(
        *_ROWS,
        *("min_p", "shared_min_p", "joint", "indices"),
        *("seed", "shared_seed", "offset", "shared_offset"),
    ),
    results=(Result("tokens", like="indices"),),
    converted=("values",),
    defaults={"draws": "rows if indices is None else indices.shape[0]"},
    faults=FaultCode,
)
STRICT_DRAW = replace(DRAW, name="sampling_strict_draw")
# This is not a flag of `DRAW`, since an operator that returns one tensor is quicker than a list.
DRAW_WITH_VALID = replace(
    DRAW, name="sampling_draw_with_valid", results=(*DRAW.results, Result("valid")), faults=None
)
FILTER = replace(
    DRAW,
    name="sampling_filter",
    parameters=(*_ROWS, "mask"),
    results=(Result("output"),),
    defaults={},
    faults=None,
)
FILTER_TO_FP32 = replace(FILTER, name="sampling_filter_to_fp32")
