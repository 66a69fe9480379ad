from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from kernelgen import delta_rule
from kernelgen.delta_rule import functions
from tests.delta_rule.oracle import assert_within

pytest.importorskip("transformers")
example = import_module("examples.qwen_delta_rule")

EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [("qwen3_5_text", {}), ("qwen3_next", EXPERTS)],
    ids=["3.5", "next"],
)
def test_the_same_logits_in_prefill_and_decode(hardware, architecture, overrides):
    model = example.tiny_model(architecture, **overrides).to(hardware)
    tokens = torch.randint(example.VOCABULARY, (2, 153), device=hardware)
    expected = example.logits_of(model, tokens, 150).cpu()
    with patch.object(functions, "_rule", wraps=functions._rule) as launch:
        with delta_rule.switch_transformers(model):
            found = example.logits_of(model, tokens, 150)
        example.logits_of(model, tokens, 150)  # switched back, so this launches nothing
    assert [call.kwargs["is_chunked"] for call in launch.mock_calls] == [True, False, False, False]
    assert_within(found[:, :150], expected[:, :150], 2e-5)
    assert_within(found[:, 150:], expected[:, 150:], 2e-5)


def test_the_same_gradients_in_training():
    model = example.tiny_model().train()
    tokens = torch.randint(example.VOCABULARY, (2, 80))

    def gradients():
        return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    expected = gradients()
    with delta_rule.switch_transformers(model):
        for pair in zip(gradients(), expected, strict=True):
            assert_within(*pair, 1e-4)


def test_a_model_without_the_rule_is_refused():
    with pytest.raises(ValueError, match="Linear has no gated delta rule"):
        delta_rule.switch_transformers(torch.nn.Linear(2, 2))
