from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from kernelgen import delta_rule
from kernelgen.delta_rule import decoding, functions
from tests.delta_rule.oracle import assert_within, relative_error

transformers = pytest.importorskip("transformers")
example = import_module("examples.qwen_delta_rule")

EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
ARCHITECTURES = {"qwen3_5_text": {}, "qwen3_next": EXPERTS, "qwen3_5_moe_text": EXPERTS}


@pytest.fixture(params=ARCHITECTURES)
def model(request):
    """No two of a layer's small parameters are alike, so none can stand in for another."""
    model = example.tiny_model(request.param, **ARCHITECTURES[request.param])
    layer = model.model.layers[0].linear_attn
    for parameter in layer.A_log, layer.dt_bias, layer.norm.weight:
        parameter.data += torch.rand_like(parameter)
    return model


def some_tokens(count, device="cpu"):
    return torch.randint(1, example.VOCABULARY, (2, count), device=device)


def assert_unchanged(model, run, limit=2e-5):
    """`run` gives a list of tensors."""
    expected = run()
    with delta_rule.switch_transformers(model):
        for found, wanted in zip(run(), expected, strict=True):
            assert_within(found, wanted.cpu().double(), limit)


def test_the_same_logits_from_one_launch_a_decoded_token(hardware, model):
    model, tokens = model.to(hardware), some_tokens(153, hardware)
    with (
        patch.object(functions, "_rule", wraps=functions._rule) as prefill,
        patch.object(decoding, "_decode", wraps=decoding._decode) as decode,
    ):
        assert_unchanged(model, lambda: example.logits_of(model, tokens, 150).split(150, dim=1))
        example.logits_of(model, tokens, 150)  # switched back, so this launches nothing
    assert (prefill.call_count, decode.call_count) == (1, 3)


def test_the_same_gradients_in_training(hardware, model):
    model, tokens = model.to(hardware).train(), some_tokens(80, hardware)
    parameters = list(model.parameters())
    assert_unchanged(
        model, lambda: torch.autograd.grad(model(tokens, labels=tokens).loss, parameters), 1e-4
    )


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_the_same_generated_tokens_after_padded_prompts(hardware, model, options):
    model, tokens = model.to(hardware), some_tokens(12, hardware)
    tokens[0, :10] = 0
    options = options | {"attention_mask": tokens.ne(0).long(), "max_new_tokens": 8}
    expected = model.generate(tokens, **options)
    with delta_rule.switch_transformers(model):
        assert torch.equal(model.generate(tokens, **options), expected)


@pytest.mark.parametrize("records_past", [False, True])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_prompt_in_pieces_of_any_length(has_gradients, records_past):
    model, pieces = example.tiny_model(), some_tokens(40).split([2, 1, 20, 5, 11, 1], dim=1)

    @torch.set_grad_enabled(has_gradients)
    def run():
        cache = transformers.DynamicCache(config=model.config)
        if records_past:
            cache.layers[0].activate_past_recording()
        logits = [model(piece, past_key_values=cache).logits for piece in pieces]
        assert logits[-1].requires_grad == has_gradients
        assert cache.get_seq_length() == 40
        return [*logits, cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]]

    assert_unchanged(model, run)


@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(model):
    layer, hidden = model.model.layers[0].linear_attn, torch.randn(1, 30, 64)
    expected = torch.cat([layer(each) for each in hidden.split([19, 11], dim=1)], dim=1)
    with delta_rule.switch_transformers(model):
        assert_within(layer(hidden, cu_seq_lens_q=torch.tensor([0, 19, 30])), expected, 2e-5)


def test_bf16_is_no_further_from_fp32_than_it_was(hardware):
    model = example.tiny_model().to(hardware).bfloat16()
    tokens = some_tokens(80, hardware)
    theirs = example.logits_of(model, tokens, 70)
    with delta_rule.switch_transformers(model):
        ours = example.logits_of(model, tokens, 70)
    expected = example.logits_of(model.float(), tokens, 70).cpu()
    assert relative_error(ours, expected) < 1.1 * relative_error(theirs, expected)


@torch.no_grad()
def test_a_switched_layer_compiles_whole(model):
    layer, hidden = model.model.layers[0].linear_attn, torch.randn(2, 12, 64)

    def run(call):
        cache = transformers.DynamicCache(config=model.config)
        layer(hidden[:, :10], cache)
        return torch.cat([call(each, cache) for each in hidden[:, 10:].split(1, dim=1)])

    expected = run(layer)
    with delta_rule.switch_transformers(model):
        assert_within(
            run(torch.compile(layer, fullgraph=True, backend="aot_eager")), expected, 2e-5
        )


def test_another_activation_keeps_its_own_convolution():
    model, tokens = example.tiny_model(hidden_act="gelu"), some_tokens(12)
    with patch.object(functions, "_rule", wraps=functions._rule) as rule:
        assert_unchanged(model, lambda: [example.logits_of(model, tokens, 10)])
    assert rule.call_count == 3


def test_an_unknown_release_switches_only_the_rule(monkeypatch):
    model, tokens = example.tiny_model(), some_tokens(12)
    monkeypatch.setattr("transformers.__version__", "6.0.0.dev0")
    with patch.object(functions, "_rule", wraps=functions._rule) as rule:
        assert_unchanged(model, lambda: [example.logits_of(model, tokens, 10)])
    assert rule.call_count == 3


def test_a_layer_whose_forward_was_wrapped_is_switched_too():
    model, tokens = example.tiny_model(), some_tokens(12)
    layer = model.model.layers[0].linear_attn
    layer.wrapped = layer.forward
    layer.forward = lambda *arguments, **options: layer.wrapped(*arguments, **options)
    with patch.object(decoding, "_decode", wraps=decoding._decode) as decode:
        assert_unchanged(model, lambda: [example.logits_of(model, tokens, 10)])
        example.logits_of(model, tokens, 10)
    assert decode.call_count == 2


@pytest.mark.parametrize("name", ["cache", "cache_params"])
@torch.no_grad()
def test_a_second_switch_still_finds_the_cache(name):
    model, hidden = example.tiny_model(), torch.randn(2, 6, 64)
    layer, cache = model.model.layers[0].linear_attn, transformers.DynamicCache(config=model.config)
    expected = layer(hidden)
    with delta_rule.switch_transformers(model), delta_rule.switch_transformers(model):
        pieces = [layer(each, **{name: cache}) for each in hidden.split([5, 1], dim=1)]
    assert_within(torch.cat(pieces, dim=1), expected, 2e-5)


def test_a_model_without_the_rule_is_refused():
    with pytest.raises(ValueError, match="Linear has no gated delta rule"):
        delta_rule.switch_transformers(torch.nn.Linear(2, 2))
