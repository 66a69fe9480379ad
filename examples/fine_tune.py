"""Fine-tune distilgpt2 with generated norms, loss and optimizer, and again with torch's own.

Both runs see the same batches and dropout, so their losses should stay together. The text is the
Python language reference that comes with the interpreter, unless you name a file. The model is
downloaded from the Hugging Face Hub on first use (350 MB). A GPU is used if there is one.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelgen import optim, rowwise

MODEL = "distilbert/distilgpt2"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class GeneratedLayerNorm(nn.Module):
    """Takes over the parameters of torch's module."""

    def __init__(self, plain: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = plain.weight, plain.bias, plain.eps

    def forward(self, x: Tensor) -> Tensor:
        return rowwise.layer_norm(x, self.weight, self.bias, self.eps)


def load_model(generated: bool) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE)
    for name, module in list(model.named_modules()):
        if generated and isinstance(module, nn.LayerNorm):
            model.set_submodule(name, GeneratedLayerNorm(module))
    return model.train()


def loss_of(model: nn.Module, tokens: Tensor, generated: bool) -> Tensor:
    logits, labels = model(tokens[:, :-1], use_cache=False).logits, tokens[:, 1:]
    if generated:
        return rowwise.cross_entropy(logits, labels).mean()
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def fine_tune(batches: Tensor, held_out: Tensor, generated: bool) -> Iterator[float]:
    """Yields the held-out loss, then each step's loss, and then the held-out loss again."""
    model = load_model(generated)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = (optim.Adam if generated else torch.optim.AdamW)(groups, lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))

    @torch.no_grad()
    def evaluate() -> float:
        loss = loss_of(model.eval(), held_out, generated).item()
        model.train()
        return loss

    yield evaluate()
    torch.manual_seed(0)
    for tokens in batches:
        loss = loss_of(model, tokens, generated)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        yield loss.item()
    yield evaluate()


def draw_batches(text: str, count: int, batch: int, length: int) -> Tensor:
    """Passages that do not overlap, in a fixed random order: [count, batch, length + 1]."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    if len(tokens) < (needed := count * batch * (length + 1)):
        raise SystemExit(f"the text has {len(tokens):,} tokens, and this run needs {needed:,}")
    passages = tokens.unfold(0, length + 1, length + 1)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    return passages[order[: count * batch]].view(count, batch, -1).to(DEVICE)


def language_reference() -> str:
    """Its topics repeat one another, so each paragraph is taken once."""
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(each.split()) for each in paragraphs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file in UTF-8")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="the tokens of a passage")
    options = parser.parse_args()
    text = options.text.read_text("utf-8") if options.text else language_reference()
    batches = draw_batches(text, options.steps + 1, options.batch, options.length)

    curves = []
    titles = ["held out, before", *range(1, options.steps + 1), "held out, after"]
    for name, generated in (("torch", False), ("kernelgen", True)):
        curves.append([])
        for title, loss in zip(titles, fine_tune(batches[1:], batches[0], generated), strict=True):
            beside = f"  (torch: {curves[0][len(curves[1])]:.5f})" if generated else ""
            print(f"{name:>9} {title:>16}: {loss:.5f}{beside}", flush=True)
            curves[-1].append(loss)
    gap = max(abs(theirs - ours) for theirs, ours in zip(*curves, strict=True))
    print(f"The two curves are never more than {gap:.1e} apart.")


if __name__ == "__main__":
    main()
