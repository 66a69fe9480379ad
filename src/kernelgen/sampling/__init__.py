"""Token sampling, with FlashInfer's names and arguments, and the fused `sample`.

Every function takes a [rows, vocabulary] tensor of fp32, fp16 or bf16 with any strides. A threshold
is a number, or a tensor with one for each row. Values that tie at a threshold are all kept.
`deterministic`, `is_deterministic` and `enable_pdl` change nothing: results always repeat.
"""

from torch import Generator, Tensor

from kernelgen.sampling import aiter
from kernelgen.sampling.calls import Drawn, check, draw, filter_rows, is_joint

__all__ = [
    "aiter",
    "check",
    "min_p_sampling_from_probs",
    "sample",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]


def sample(
    logits: Tensor,
    *,
    temperature: Tensor | float | None = 1.0,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    indices: Tensor | None = None,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Apply temperature, top-k, top-p and min-p, in that order, and draw a token from each row.

    Temperature 0 takes the first of the largest logits. A row with a seed of its own draws the same
    token wherever it stands in the batch; pass its token count as `offset` to move it along.
    A `top_k` of -1 or 0 keeps every token. A row that no token can be drawn from raises, on an
    accelerator in a later draw or in `check`, unless `return_valid` asks for it to be flagged.
    """
    return draw(
        "logits",
        logits,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        strict=True,
    )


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
