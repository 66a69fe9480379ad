"""Generate text with distilgpt2 from `transformers`, on the GPU if there is one.

The requests form one batch, as on a server, and each has its own settings and seed. The model is
downloaded from the Hugging Face Hub on first use (350 MB).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

from kernelgen import sampling

MODEL = "distilbert/distilgpt2"


@dataclass
class Request:
    prompt: str
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Sampler(LogitsProcessor):
    """Draws the next tokens, and rules out all others so that greedy decoding takes them."""

    def __init__(self, requests: list[Request], device: torch.device) -> None:
        self.settings = {
            name: torch.tensor([getattr(request, name) for request in requests], device=device)
            for name in ("seed", "temperature", "top_k", "top_p", "min_p")
        }
        self.step = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = sampling.sample(scores, offset=self.step, **self.settings)
        self.step += 1
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.long()[:, None], 0)


class Writer:
    def __init__(self) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).to(self.device)
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def complete(self, requests: list[Request], new_tokens: int = 30) -> list[str]:
        prompts = [request.prompt for request in requests]
        tokens = self.model.generate(
            **self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.device),
            logits_processor=[Sampler(requests, self.device)],
            do_sample=False,
            max_new_tokens=new_tokens,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)


if __name__ == "__main__":
    requests = [
        Request("The lighthouse keeper", temperature=0),
        Request("The lighthouse keeper", seed=1, temperature=0.8, top_k=50, top_p=0.9),
        Request("The lighthouse keeper", seed=2, temperature=0.8, top_k=50, top_p=0.9),
        Request("To bake bread, you need", seed=3, temperature=1.2, min_p=0.1),
    ]
    for request, text in zip(requests, Writer().complete(requests), strict=True):
        print(f"{request}\n  {text!r}")
