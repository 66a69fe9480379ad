"""Speculative sampling: verifies a chain of drafted tokens against the target model."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelgen.genscript.arguments import Access, Entry, Limit, Tensor
from kernelgen.genscript.dtypes import FLOATS, INDICES, INT32, DType
from kernelgen.genscript.faults import FAULT_ARGUMENT, FaultCodes
from kernelgen.genscript.operators.sampling.plain import SEEDS, row_limits, seed_limits
from kernelgen.genscript.signatures import Result, Signature, TypeOf
from kernelgen.genscript.variant import Variant

MAX_DRAFTS = 1024


class ChainFault(FaultCodes):
    """The position is a chain."""

    BAD_DRAFT = 1, IndexError, "draft_token_ids[{position}, {subject}] is {value}, not a token"
    BAD_PROBS = (
        2,
        ValueError,
        "target_probs[{position}, {value}] is all 0, or a probability of it or its draft is "
        "negative or not finite",
    )


@dataclass(frozen=True)
class ChainSampler(Variant):
    operator = "sampling"
    template = "chain"

    probs: DType

    fault_codes = ChainFault
    # So much of the target stays, in case rounding refused a draft that has no less of any token.
    trace = 2.0**-40
    # Mixed into the key, or a drafter with the same seed and offset would sway the verdicts.
    salt = -2  # no token, tile or place has this number

    @property
    def name(self) -> str:
        return f"chain_{self.probs}"

    @property
    def entries(self) -> tuple[Entry, ...]:
        drafted = ("rows", "drafts", "vocabulary")
        arguments = (
            Tensor("draft_token_ids", INDICES, ("rows", "drafts"), doc="padded with -1"),
            Tensor("target_probs", self.probs, ("rows", "drafts + 1", "vocabulary"), strided=True),
            Tensor("draft_probs", self.probs, drafted, optional=True, strided=True, doc="or 1"),
            *SEEDS,
            Tensor("tokens", INDICES, ("rows", "drafts + 1"), Access.MUTATE, doc="padded with -1"),
            Tensor("accepted", INT32, ("rows",), Access.MUTATE, doc="drafts, each on its own"),
            Tensor("emitted", INT32, ("rows",), Access.MUTATE, doc="drafts before a refusal"),
            FAULT_ARGUMENT,
        )
        message = f"draft_token_ids can have up to {MAX_DRAFTS:,} drafts a row, got {{drafts:,}}"
        limits = (
            *row_limits("target_probs"),
            Limit(f"drafts <= {MAX_DRAFTS}", message),
            *seed_limits("rows"),
        )
        doc = "Keep each chain's drafts up to the first that is refused, and draw one more token."
        return (Entry("verify", doc, arguments, workspace=True, limits=limits),)

    @property
    def signatures(self) -> Mapping[Signature, str]:
        return {VERIFY_CHAIN: "verify"}


VERIFY_CHAIN = Signature(
    "sampling_verify_chain",
    ChainSampler,
    {"probs": TypeOf("target_probs", FLOATS)},
    parameters=("draft_token_ids", "target_probs", "draft_probs", *(x.name for x in SEEDS)),
    results=(Result("tokens", like="draft_token_ids"), Result("accepted"), Result("emitted")),
    converted=("target_probs", "draft_probs"),
    faults=ChainFault,
)
