"""Lets `generate` of a `transformers` model draw its tokens with `sample`."""

import copy
import inspect
import math
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from kernelgen.sampling.faults import check
from kernelgen.sampling.fused import sample

Model = TypeVar("Model")

# What `generate` takes besides its usual arguments, and hands to `sample`.
_OPTIONS = (
    *("frequency_penalty", "presence_penalty", "logit_bias", "allowed_tokens", "processor"),
    *("seed", "generator"),
)
# The steps that `sample` takes over, the last first: the class, its attribute, and our argument.
_FUSED = (
    ("MinPLogitsWarper", "min_p", "min_p"),
    ("TopPLogitsWarper", "top_p", "top_p"),
    ("TopKLogitsWarper", "top_k", "top_k"),
    ("TemperatureLogitsWarper", "temperature", "temperature"),
    ("RepetitionPenaltyLogitsProcessor", "penalty", "repetition_penalty"),
)


def switch_transformers(model: Model) -> Model:
    """Make `model.generate` sample, or decode greedily, with `sample`.

    Beam search, assisted generation, token healing and a paged cache run as before.
    `del model.generate` switches back.
    """
    if not hasattr(type(model), "generate") or not hasattr(model, "generation_config"):
        raise TypeError(f"model must be a transformers model that can generate, got {type(model)}")
    earlier = vars(model).get("generate")
    if getattr(earlier, "func", None) is not _generate:
        if earlier is not None:
            raise ValueError("this model's generate has been replaced already")
        vars(model)["generate"] = partial(_generate, model)
    return model


def _generate(model: Any, /, *values: Any, **given: Any) -> Any:
    from transformers import StopStringCriteria

    generate = partial(type(model).generate, model, *values)
    options = {name: given.pop(name) for name in _OPTIONS if name in given}
    options = {name: option for name, option in options.items() if option is not None}
    named = inspect.signature(type(model).generate).bind_partial(model, *values).arguments | given
    config = copy.deepcopy(named.get("generation_config") or model.generation_config)
    config.update(**model.generation_config.to_dict(), defaults_only=True)
    config.update(**given)
    # A paged cache never reaches a custom loop, and with one `generate` cannot heal tokens.
    is_special = config.token_healing or given.get("cache_implementation") == "paged"
    is_plain = not is_special and _draws_singly(config, named.get("assistant_model"))
    if named.get("custom_generate") or not is_plain:
        if options:
            raise ValueError(f"{min(options)} needs plain sampling or greedy decoding")
        return generate(**given)
    # `generate` keeps these from a loop that is not its own.
    streamer, synced_gpus, tokenizer = map(named.get, ("streamer", "synced_gpus", "tokenizer"))
    stops = []
    if config.stop_strings is not None and tokenizer is not None:
        stops.append(StopStringCriteria(tokenizer, config.stop_strings))
        given["stop_strings"] = None

    def decode(model: Any, input_ids: Tensor, **prepared: Any) -> Any:
        criteria = prepared["stopping_criteria"]
        prepared["stopping_criteria"] = type(criteria)([*criteria, *stops])
        synced = _is_sharded(model) if synced_gpus is None else synced_gpus
        return _decode(model, input_ids, options, **prepared, streamer=streamer, synced_gpus=synced)

    return generate(**given | {"custom_generate": decode})


def _is_sharded(model: Any) -> bool:
    """Then a rank that has finished must keep running the model, or the others wait for ever."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    theirs = import_module("transformers.generation.utils")
    is_managed = theirs.is_deepspeed_zero3_enabled() or theirs.is_fsdp_managed_module(model)
    return is_managed and distributed.get_world_size() > 1


def _draws_singly(config: Any, assistant: Any) -> bool:
    return config.get_generation_mode(assistant).value in ("sample", "greedy_search")


def _decode(
    model: Any,
    input_ids: Tensor,
    options: dict[str, Any],
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **others: Any,
) -> Any:
    """The model's own greedy loop runs, and is shown the drawn token as the only choice."""
    from transformers.generation.utils import GENERATION_MODES_MAPPING

    if not _draws_singly(generation_config, None):  # A wrapper's inner model has its own config.
        mode = generation_config.get_generation_mode().value
        raise ValueError(f"the model chose {mode} by itself: pass its settings to generate by name")
    config = copy.copy(generation_config)
    config.do_sample = config.output_scores = False
    step = _Step(logits_processor, generation_config, input_ids.shape[1], options)
    loop = getattr(type(model), GENERATION_MODES_MAPPING[generation_config.get_generation_mode()])
    criteria = stopping_criteria
    if step.scores is not None:
        criteria = _showing_scores(stopping_criteria, step.scores)
    output = loop(model, input_ids, step, criteria, config, **others)
    check()
    if step.scores is None:
        return output
    steps = output.sequences.shape[1] - input_ids.shape[1]  # The loop may have undone its last.
    return replace(output, scores=tuple(step.scores[:steps]))


def _showing_scores(criteria: Any, scores: list[Tensor]) -> Any:
    class Criteria(type(criteria)):  # type: ignore[misc]
        def __call__(self, input_ids: Tensor, _: Any, **others: Any) -> Any:
            return criteria(input_ids, tuple(scores), **others)

    return Criteria(criteria)


class _Step:
    """Takes the place of a list of processors. Those that `sample` cannot take over run first."""

    def __init__(
        self, processors: Any, config: Any, prompt_length: int, options: dict[str, Any]
    ) -> None:
        import transformers

        earlier: Any = transformers.LogitsProcessorList(processors)
        self.earlier = earlier
        self.normalizes = bool(earlier) and type(earlier[-1]) is transformers.LogitNormalization
        del earlier[len(earlier) - self.normalizes :]
        self.settings = {"temperature": float(bool(config.do_sample)), **options}
        for kind, attribute, name in _FUSED:
            is_next = earlier and type(earlier[-1]) is getattr(transformers, kind)
            # A user's own list may hold a filter, which a greedy draw would leave out.
            if is_next and _is_usual(earlier[-1]) and (config.do_sample or "Warper" not in kind):
                self.settings[name] = getattr(earlier.pop(), attribute)
        changing = options.keys() - {"seed", "generator"}
        if changing and any(type(each).__name__.endswith("Warper") for each in earlier):
            last = type(earlier[-1]).__name__
            raise ValueError(f"{min(changing)} precedes the filters, so it cannot go with {last}")
        wants_scores = config.return_dict_in_generate and config.output_scores
        self.scores: list[Tensor] | None = [] if wants_scores else None
        self.prompt_length = prompt_length
        self.has_penalty = any(name.endswith("_penalty") for name in self.settings)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        settings = dict(self.settings)
        if self.has_penalty:
            settings["prompt_tokens"] = input_ids[:, : self.prompt_length]
            settings["output_tokens"] = input_ids[:, self.prompt_length :]
        if "seed" in settings:
            settings["offset"] = input_ids.shape[1] - self.prompt_length
        logits = self.earlier(input_ids, logits)
        tokens = drawn = sample(logits, return_scores=self.scores is not None, **settings)
        if self.scores is not None:
            tokens = drawn.tokens
            self.scores.append(drawn.scores.log_softmax(1) if self.normalizes else drawn.scores)
        chosen: Tensor = torch.zeros_like(logits, dtype=torch.uint8)
        return chosen.scatter_(1, tokens.long()[:, None], 1)


def _is_usual(step: Any) -> bool:
    """Whether it has no option that `sample` lacks."""
    return (
        getattr(step, "min_tokens_to_keep", 1) == 1
        and getattr(step, "filter_value", -math.inf) == -math.inf
        and not getattr(step, "prompt_ignore_length", None)
    )
