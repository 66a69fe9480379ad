"""`sample`: a server's whole step from logits to tokens, in about one read of the logits."""

import math
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

from torch import Generator, Tensor

from kernelgen.runtime.checks import choice, integer
from kernelgen.sampling.calls import Drawn, draw
from kernelgen.sampling.faults import refuse_nan
from kernelgen.sampling.processors import BUILT_IN, LogitProcessor, SparseInput, TokenList
from kernelgen.sampling.settings import Threshold, add_seeds, filters_of, real


class Sampled(NamedTuple):
    """What was not asked for is None."""

    tokens: Tensor  # [draws]
    logprobs: Tensor | None  # [draws], of the drawn tokens
    top_tokens: Tensor | None  # [draws, n], the likeliest first, padded with -1
    top_logprobs: Tensor | None  # [draws, n], padded with minus infinity
    scores: Tensor | None  # [draws, vocabulary], the logits whose softmax was drawn from
    valid: Tensor | None  # [draws]


class _Options(TypedDict, total=False):
    """For type checkers, the keywords of `sample` that do not make it give a `Sampled`."""

    temperature: Threshold
    top_k: Tensor | int | None
    top_p: Threshold
    min_p: Threshold
    order: str
    prompt_tokens: TokenList
    output_tokens: TokenList
    repetition_penalty: Threshold
    frequency_penalty: Threshold
    presence_penalty: Threshold
    logit_bias: SparseInput
    allowed_tokens: TokenList
    bitmask: Tensor | None
    processor: LogitProcessor | None
    logprobs_mode: str
    indices: Tensor | None
    generator: Generator | None
    check_nan: bool
    seed: Tensor | int | None
    offset: Tensor | int | None
    return_valid: bool


@overload
def sample(logits: Tensor, **options: Unpack[_Options]) -> Drawn: ...
@overload
def sample(
    logits: Tensor, *, logprobs: int, return_scores: bool = ..., **options: Unpack[_Options]
) -> Sampled: ...
@overload
def sample(
    logits: Tensor, *, return_scores: Literal[True], **options: Unpack[_Options]
) -> Sampled: ...
@overload
def sample(
    logits: Tensor,
    *,
    logprobs: int | None = ...,
    return_scores: bool = ...,
    **options: Unpack[_Options],
) -> Any: ...
def sample(
    logits: Tensor,
    *,
    temperature: Threshold = 1.0,
    top_k: Tensor | int | None = None,
    top_p: Threshold = None,
    min_p: Threshold = None,
    order: str = "transformers",
    prompt_tokens: TokenList = None,
    output_tokens: TokenList = None,
    repetition_penalty: Threshold = None,
    frequency_penalty: Threshold = None,
    presence_penalty: Threshold = None,
    logit_bias: SparseInput = None,
    allowed_tokens: TokenList = None,
    bitmask: Tensor | None = None,
    processor: LogitProcessor | None = None,
    logprobs: int | None = None,
    logprobs_mode: str = "raw",
    return_scores: bool = False,
    indices: Tensor | None = None,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
    return_valid: bool = False,
) -> Any:
    """Process each row's logits, filter them, and draw a token. See docs/sampling.md.

    The steps are `processor`, bias, penalties, masks, temperature, and then top-k, top-p and min-p.
    With `order="vllm"`, min-p comes before top-k and top-p. Temperature 0 takes the first of the
    largest logits. A row with a seed of its own draws the same token wherever it stands in the
    batch; pass its token count as `offset` to move it along. A row that no token can be drawn from
    raises, on an accelerator in a later draw or in `check`, unless `return_valid` flags it.

    Gives tokens; with `return_valid`, a pair; and with `logprobs` or `return_scores`, a `Sampled`.
    """
    is_vllm = order != "transformers" and choice("order", order, ("transformers", "vllm")) == "vllm"
    is_raw = logprobs_mode == "raw" or (
        choice("logprobs_mode", logprobs_mode, ("raw", "processed")) == "raw"
    )
    min_p_first = is_vllm and min_p is not None and top_p is not None
    has_reports = logprobs is not None or bool(return_scores)
    if (
        not (min_p_first or has_reports)
        and prompt_tokens is output_tokens is allowed_tokens is bitmask is None
        and repetition_penalty is frequency_penalty is presence_penalty is None
        and logit_bias is None
        and processor is None
    ):
        randomness = generator, check_nan, seed, offset, return_valid
        filters = temperature, top_k, top_p, min_p
        return draw("logits", logits, indices, *randomness, *filters, strict=True)

    call = filters_of("logits", logits, temperature, top_k, top_p)
    call["min_p"], call["shared_min_p"] = real("min_p", min_p, logits, 0.0, 1.0)
    has_history = output_tokens is not None or prompt_tokens is not None
    has_output = output_tokens is not None
    given = {
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "repetition_penalty": _penalty("repetition_penalty", repetition_penalty, 1, has_history),
        "frequency_penalty": _penalty("frequency_penalty", frequency_penalty, 0, has_output),
        "presence_penalty": _penalty("presence_penalty", presence_penalty, 0, has_output),
        "logit_bias": logit_bias,
        "allowed_tokens": allowed_tokens,
        "bitmask": bitmask,
    }
    if processor is None:
        processor = BUILT_IN
    elif not isinstance(processor, LogitProcessor):
        raise TypeError(f"processor must be made by @sampling.logit_processor, got {processor!r}")
    processor.add_arguments(call, given)
    add_seeds(call, logits.device, generator, seed, offset)
    del call["logits"]
    function = processor.functions.quiet_draw if return_valid else processor.functions.draw
    found = function.call(
        **call,
        min_p_first=min_p_first,
        indices=indices,
        top_count=0 if logprobs is None else _count(logprobs),
        reports_raw=is_raw,
        gives_valid=bool(return_valid),
        gives_logprobs=logprobs is not None,
        gives_scores=bool(return_scores),
    )
    if check_nan:
        refuse_nan("logits", logits, processor.functions.fault_codes)
    return Sampled(*found) if has_reports else (found[0], found[-1]) if return_valid else found[0]


def _penalty(name: str, penalty: Any, neutral: int, has_tokens: bool) -> Any:
    """The kernel checks a tensor. A number need not wait for it."""
    if penalty is None:
        return neutral
    if isinstance(penalty, int | float):
        if penalty == neutral:
            return penalty
        if not (0 if neutral else -math.inf) < penalty < math.inf:
            raise ValueError(f"{name} must be finite{' and above 0' * neutral}, got {penalty}")
    if not has_tokens:
        raise ValueError(f"{name} needs {'prompt_tokens or ' * neutral}output_tokens")
    return penalty


def _count(logprobs: Any) -> int:
    if isinstance(logprobs, bool):
        raise TypeError("logprobs is how many top tokens to report: 0 gives only the drawn one's")
    return logprobs if isinstance(logprobs, int) else integer("logprobs", logprobs)
