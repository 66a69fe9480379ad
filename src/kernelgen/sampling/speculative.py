"""Speculative sampling, with FlashInfer's name and arguments."""

from typing import Any

import torch
from torch import Generator, Tensor

from kernelgen.genscript.operators.sampling.chain import VERIFY_CHAIN
from kernelgen.runtime.checks import check_any
from kernelgen.runtime.conform import check_tensor
from kernelgen.runtime.functions import Function
from kernelgen.sampling import fallback
from kernelgen.sampling.settings import add_seeds

_verify = Function(VERIFY_CHAIN, fallback=fallback.verify_chain).call


def chain_speculative_sampling(
    draft_probs: Tensor | None,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    seed: Tensor | int | None = None,
    offset: Tensor | int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each row's drafts up to the first that is refused, and draw one more token.

    The tokens then follow `target_probs`, `[rows, drafts + 1, vocabulary]`, whatever the drafts'
    distribution was. Without `draft_probs` a draft counts as certain. A draft of -1 ends its row.
    Gives the tokens, padded with -1; how many drafts passed, each on its own; and how many were
    kept. The counts are added to the tensors that are passed for them.
    """
    check_tensor(target_probs, "target_probs", rank=3)
    totals = {
        "maybe_output_accepted_token_num": maybe_output_accepted_token_num,
        "maybe_output_emitted_draft_token_num": maybe_output_emitted_draft_token_num,
    }
    for name, total in totals.items():
        if total is not None:
            check_tensor(total, name)
            types, shape = (torch.int32, torch.int64), target_probs.shape[:1]
            check_any(total, name, types, target_probs.device, shape, strided=True)
    if isinstance(draft_probs, Tensor) and draft_probs.dtype != target_probs.dtype:
        draft_probs, target_probs = _widened(draft_probs), _widened(target_probs)
    call: dict[str, Any] = {"draft_probs": draft_probs, "target_probs": target_probs}
    add_seeds(call, target_probs.device, generator, seed, offset)
    tokens, *counts = _verify(**call, draft_token_ids=draft_token_ids)
    accepted, emitted = (
        count if total is None else total.add_(count)
        for total, count in zip(totals.values(), counts, strict=True)
    )
    return tokens, accepted, emitted


def _widened(probs: Tensor) -> Tensor:
    """Rounding one side to the other's type would change the distribution."""
    return probs.float() if probs.is_floating_point() else probs
