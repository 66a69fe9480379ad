"""`generate` of a switched model, beside the model's own."""

import copy
from unittest.mock import Mock, patch

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kernelgen import sampling  # noqa: E402
from kernelgen.sampling import switch  # noqa: E402
from tests.sampling.oracle import assert_drawn_from, processed  # noqa: E402
from tests.sampling.test_processing import assert_scores  # noqa: E402

REPORTING = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 5}
FILTERS = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02}
SETTINGS = [
    FILTERS | {"repetition_penalty": 1.3},
    {"do_sample": False, "repetition_penalty": 1.3},
    FILTERS | {"no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "renormalize_logits": True},
    FILTERS | {"typical_p": 0.7},
    {"do_sample": True, "top_k": 0, "num_return_sequences": 2, "output_logits": True},
]


def tiny_model(device="cpu"):
    sizes = {"vocab_size": 203, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(**sizes, **tokens, initializer_range=0.5)
    return transformers.GPT2LMHeadModel(config).eval().to(device)


def prompts(device="cpu"):
    return torch.randint(1, 203, (3, 4), device=device)


def check_scores(model, prompt, settings):
    """The model's own loop is led along the same tokens, so that every step can be compared."""
    found = sampling.switch_transformers(model).generate(prompt, **REPORTING, **settings)
    del model.generate
    drawn = iter(found.sequences[:, prompt.shape[1] :].T)
    with patch("torch.multinomial", lambda *_, **__: next(drawn)[:, None]):
        expected = model.generate(prompt, **REPORTING, **settings)
    assert list(found) == list(expected) and torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.scores, expected.scores)
    assert model.compute_transition_scores(found.sequences, found.scores).isfinite().all()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_scores_are_those_of_transformers(hardware, settings):
    check_scores(tiny_model(hardware), prompts(hardware), settings)


def test_the_usual_steps_are_one_call_whose_tokens_follow_the_scores():
    model, prompt = sampling.switch_transformers(tiny_model()), prompts()[:1].repeat(2000, 1)
    with patch.object(switch, "sample", wraps=sampling.sample) as sample:
        found = model.generate(prompt, **SETTINGS[0], **REPORTING | {"max_new_tokens": 1})
    assert sample.call_args.kwargs.keys() >= SETTINGS[0].keys() - {"do_sample"}
    assert_drawn_from(found.sequences[:, -1], found.scores[0][0].double().softmax(0))


def test_options_that_transformers_lacks(hardware):
    model, prompt = sampling.switch_transformers(tiny_model(hardware)), prompts(hardware)
    options = {"frequency_penalty": 0.7, "presence_penalty": 0.2, "allowed_tokens": range(3)}
    found = model.generate(prompt, **options, logit_bias={1: 2}, **REPORTING, output_logits=True)
    said = found.sequences[1, 4:-1].tolist()
    expected = processed(found.logits[-1][1], output_tokens=said, logit_bias=([1], [2]), **options)
    assert_scores(found.scores[-1][1], expected)


def test_a_row_with_a_seed_repeats_in_any_batch():
    model, prompt, seed = sampling.switch_transformers(tiny_model()), prompts(), torch.arange(3)
    settings = {"do_sample": True, "max_new_tokens": 6}
    whole = model.generate(prompt, seed=seed, **settings)
    assert torch.equal(model.generate(prompt[2:], seed=seed[2:], **settings), whole[2:])
    assert not torch.equal(model.generate(prompt, seed=seed + 3, **settings), whole)


def test_processors_criteria_and_streamers_see_what_they_did():
    class Criterion(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores):
            return torch.tensor([len(scores) == 3 and scores[-1][0, 7] == -torch.inf])

    model, prompt, streamer = sampling.switch_transformers(tiny_model()), prompts()[:1], Mock()
    config = transformers.GenerationConfig(**REPORTING)
    processors = [transformers.SuppressTokensLogitsProcessor([7])]
    found = model.generate(prompt, config, processors, [Criterion()], streamer=streamer)
    streamed = torch.cat([call.args[0].flatten() for call in streamer.put.call_args_list])
    assert len(found.scores) == 3 and torch.equal(streamed, found.sequences[0])
    streamer.end.assert_called_once()


def tiny_tokenizer():
    from tokenizers import Tokenizer, decoders, models

    words = {word: token for token, word in enumerate([*"abcdef", *map(chr, range(256, 453))])}
    tokenizer = Tokenizer(models.BPE(words, []))
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="a")


@pytest.mark.parametrize("is_in_config", [False, True])
def test_stop_strings_stop_where_they_did(is_in_config):
    model, prompt, tokenizer = tiny_model(), prompts()[:1], tiny_tokenizer()
    settings = {"max_new_tokens": 9, "repetition_penalty": 9.0, "tokenizer": tokenizer}
    stop = tokenizer.convert_ids_to_tokens(model.generate(prompt, **settings)[0, 6].item())
    if is_in_config:
        model.generation_config.stop_strings = [stop]
    else:
        settings["stop_strings"] = [stop]
    expected = model.generate(prompt, **settings)
    assert expected.shape[1] <= 7
    assert torch.equal(sampling.switch_transformers(model).generate(prompt, **settings), expected)


def test_the_ranks_of_a_sharded_model_finish_together():
    model = sampling.switch_transformers(tiny_model())
    with (
        patch.multiple(torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 2),
        patch("transformers.generation.utils.is_fsdp_managed_module", return_value=True),
        patch.object(type(model), "_sample") as loop,
    ):
        model.generate(prompts(), max_new_tokens=1)
        model.generate(prompts(), max_new_tokens=1, synced_gpus=False)
    assert [call.kwargs["synced_gpus"] for call in loop.call_args_list] == [True, False]


def test_other_kinds_of_search_run_as_before():
    plain, prompt = tiny_model(), prompts()[:1]
    model = copy.deepcopy(sampling.switch_transformers(copy.deepcopy(plain)))
    assert model.generate.args[0] is model is sampling.switch_transformers(model)
    for settings in {"num_beams": 2}, {"assistant_model": plain}, {"prompt_lookup_num_tokens": 2}:
        settings |= {"max_new_tokens": 3}
        assert torch.equal(model.generate(prompt, **settings), plain.generate(prompt, **settings))
        with pytest.raises(ValueError, match="presence_penalty needs plain sampling"):
            model.generate(prompt, **settings, presence_penalty=1)


def test_what_cannot_be_honoured_is_refused():
    for other in torch.nn.Linear(1, 1), torch.compile(tiny_model(), backend="eager"):
        with pytest.raises(TypeError, match="transformers model"):
            sampling.switch_transformers(other)
    model = sampling.switch_transformers(tiny_model())
    for special in {"cache_implementation": "paged"}, {"token_healing": True}:
        with pytest.raises(ValueError, match="seed needs plain sampling"):
            model.generate(prompts(), **special, seed=1)
    with pytest.raises(ValueError, match="logit_bias precedes the filters"):
        model.generate(prompts(), **SETTINGS[3], logit_bias={1: 1}, max_new_tokens=1)


def test_beams_that_only_a_wrapped_model_asks_for_are_refused():
    class Wrapper:
        generation_config = transformers.GenerationConfig()

        def generate(self, *values, **settings):
            return tiny_model().generate(*values, **settings, num_beams=2, max_new_tokens=2)

    with pytest.raises(ValueError, match="chose beam_search"):
        sampling.switch_transformers(Wrapper()).generate(prompts())
