"""Switches a tiny random Qwen3.5 model to kernelgen's delta rule, and compares its logits.

Needs `pip install transformers`. A pretrained model is switched by the same one call.
"""

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from kernelgen import delta_rule

VOCABULARY = 256


def tiny_model(architecture: str = "qwen3_5_text", **overrides: object) -> nn.Module:
    config = AutoConfig.for_model(
        architecture,
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=48,
        linear_value_head_dim=40,
        initializer_range=0.2,
        **overrides,
    )
    model: nn.Module = AutoModelForCausalLM.from_config(config).eval()
    # Random gates forget everything at once, which would hide any fault in carrying the state.
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            nn.init.constant_(parameter, -5.0)
    return model


@torch.no_grad()
def logits_of(model: nn.Module, tokens: Tensor, prompt_length: int) -> Tensor:
    """Prefills the prompt, then decodes the other tokens one at a time."""
    cache, logits = None, []
    for step in (tokens[:, :prompt_length], *tokens[:, prompt_length:].split(1, dim=1)):
        result = model(step, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        logits.append(result.logits)
    return torch.cat(logits, dim=1)


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = tiny_model().to(device)
    tokens = torch.randint(VOCABULARY, (2, 208), device=device)
    before = logits_of(model, tokens, prompt_length=200)

    delta_rule.switch_transformers(model)

    after = logits_of(model, tokens, prompt_length=200)
    for phase, part in (("prefill", slice(200)), ("decode", slice(200, None))):
        difference = (after - before)[:, part].norm() / before[:, part].norm()
        print(f"{phase}: the logits differ by {difference:.1e} of their size")


if __name__ == "__main__":
    main()
