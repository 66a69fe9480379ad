"""Token sampling, with FlashInfer's names and arguments, and the fused `sample`.

Every function takes a [rows, vocabulary] tensor of fp32, fp16 or bf16 with any strides. A threshold
is a number, or a tensor with one for each row. Values that tie at a threshold are all kept.
`deterministic`, `is_deterministic` and `enable_pdl` change nothing: results always repeat.
"""

from torch import Generator, Tensor

from kernelgen.genscript.rules.logit_spec import Bitmask, Counts, Sparse
from kernelgen.sampling import aiter
from kernelgen.sampling.calls import Drawn, draw, filter_rows, is_joint
from kernelgen.sampling.faults import check
from kernelgen.sampling.fused import Sampled, sample
from kernelgen.sampling.processors import LogitProcessor, logit_processor
from kernelgen.sampling.speculative import chain_speculative_sampling
from kernelgen.sampling.switch import switch_transformers

__all__ = [
    "Bitmask",
    "Counts",
    "LogitProcessor",
    "Sampled",
    "Sparse",
    "aiter",
    "chain_speculative_sampling",
    "check",
    "logit_processor",
    "min_p_sampling_from_probs",
    "sample",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "switch_transformers",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw a token from each row, or from each row that `indices` names."""
    return draw("probs", probs, indices, generator, check_nan, seed, offset, return_valid)


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw a token from the softmax of each row."""
    return draw("logits", logits, indices, generator, check_nan, seed, offset, return_valid)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw among the `top_k` likeliest tokens."""
    return draw(
        "probs", probs, indices, generator, check_nan, seed, offset, return_valid, top_k=top_k
    )


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw among the likeliest tokens, as many as it takes to reach the mass `top_p`."""
    return draw(
        "probs", probs, indices, generator, check_nan, seed, offset, return_valid, top_p=top_p
    )


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Tensor | float,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw among the tokens that are at least `min_p` times as likely as the likeliest."""
    return draw(
        "probs", probs, indices, generator, check_nan, seed, offset, return_valid, min_p=min_p
    )


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """`top_p` is a share of what top-k kept, or of the whole row if the order is "joint"."""
    joint = is_joint(filter_apply_order)
    return draw(
        "probs",
        probs,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        top_k=top_k,
        top_p=top_p,
        joint=joint,
    )


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int,
    top_p: Tensor | float,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """As `top_k_top_p_sampling_from_probs`, on the softmax of each row."""
    joint = is_joint(filter_apply_order)
    return draw(
        "logits",
        logits,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        top_k=top_k,
        top_p=top_p,
        joint=joint,
    )


def top_k_renorm_probs(
    probs: Tensor, top_k: Tensor | int, is_deterministic: bool = False
) -> Tensor:
    """Zero what top-k drops, and scale the rest to sum to 1. The type is kept."""
    return filter_rows("probs", probs, top_k=top_k, keep_dtype=True)


def top_p_renorm_probs(
    probs: Tensor, top_p: Tensor | float, is_deterministic: bool = False
) -> Tensor:
    """Zero what top-p drops, and scale the rest to sum to 1, in fp32."""
    return filter_rows("probs", probs, top_p=top_p)


def top_k_mask_logits(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """Replace what top-k drops by minus infinity. The type is kept."""
    return filter_rows("logits", logits, top_k=top_k, mask=True, keep_dtype=True)


def softmax(
    logits: Tensor, temperature: Tensor | float | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """The softmax of `logits / temperature`, in fp32. At 0, the largest logits share all of it."""
    return filter_rows("logits", logits, temperature=temperature)
