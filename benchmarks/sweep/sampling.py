"""Every sampling and renormalizing function, beside the faster of torch's `topk` and `sort`."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.exc import InductorError

from benchmarks import timing, torch_sampling
from benchmarks.drawing import log_uniform
from benchmarks.sampling import make_inputs
from benchmarks.sampling_step import PARTS, make_chains, make_options, rotating
from benchmarks.sweep import Result
from benchmarks.torch_sampling import Rule
from kernelgen import sampling
from kernelgen.sampling import aiter

INPUTS = 2
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _either(setting: Any) -> tuple[Any, Any]:
    return (setting, 0) if isinstance(setting, Tensor) else (None, setting)


def aiter_top_k_renorm_probs(probs: Tensor, top_k: Any) -> Tensor:
    return aiter.top_k_renorm_probs(probs, *_either(top_k))


def aiter_top_p_sampling_from_probs(probs: Tensor, top_p: Any) -> Tensor:
    return aiter.top_p_sampling_from_probs(probs, None, *_either(top_p))


def aiter_top_k_top_p_sampling_from_probs(probs: Tensor, top_k: Any, top_p: Any) -> Tensor:
    return aiter.top_k_top_p_sampling_from_probs(probs, None, *_either(top_k), *_either(top_p))


FUNCTIONS: dict[Callable[..., Tensor], tuple[str, ...]] = {
    sampling.sample: ("temperature", "top_k", "top_p", "min_p"),
    sampling.sampling_from_probs: (),
    sampling.sampling_from_logits: (),
    sampling.top_k_sampling_from_probs: ("top_k",),
    sampling.top_p_sampling_from_probs: ("top_p",),
    sampling.min_p_sampling_from_probs: ("min_p",),
    sampling.top_k_top_p_sampling_from_probs: ("top_k", "top_p"),
    sampling.top_k_top_p_sampling_from_logits: ("top_k", "top_p"),
    sampling.top_k_renorm_probs: ("top_k",),
    sampling.top_p_renorm_probs: ("top_p",),
    sampling.top_k_mask_logits: ("top_k",),
    sampling.softmax: ("temperature",),
    aiter_top_k_renorm_probs: ("top_k",),
    aiter_top_p_sampling_from_probs: ("top_p",),
    aiter_top_k_top_p_sampling_from_probs: ("top_k", "top_p"),
}


def draw_settings(draw: random.Random, size: int) -> dict[str, float]:
    ks = (1, size, *(log_uniform(draw, 2, most) for most in (100, 1000, size, size)))
    return {
        "temperature": round(draw.uniform(0.3, 1.5), 2),
        "top_k": draw.choice(ks),
        "top_p": round(draw.uniform(0.3, 0.99), 2),
        "min_p": round(10 ** draw.uniform(-3, -0.5), 3),
    }


def for_each_row(setting: float, batch: int, device: torch.device) -> Tensor:
    """From half of it up to all of it."""
    spread = setting * torch.linspace(1, 0.5, batch, device=device)
    return spread.ceil().long().clamp(max=setting) if isinstance(setting, int) else spread


def check_tokens(tokens: Tensor, values: Tensor, rule: Rule) -> None:
    """Each passes every filter, but for rounding."""
    values = values.double()
    drawn = values.gather(1, tokens.long()[:, None])
    weights = values
    if rule.logits:
        weights = (values / (1 if rule.temperature is None else rule.temperature)).softmax(1)
    own, total = weights.gather(1, tokens.long()[:, None]), weights.sum(1, keepdim=True)
    assert (own > 0).all(), "a token with no probability was drawn"
    if rule.top_k is not None:
        assert ((values > drawn).sum(1, keepdim=True) < rule.top_k).all(), "top-k was broken"
        if not rule.joint:
            top_k = rule._replace(logits=True, temperature=None, top_p=None)
            kept = torch_sampling.filter_rows(values, top_k, use_sort=False).isfinite()
            total = (weights * kept).sum(1, keepdim=True)
    if rule.top_p is not None:
        above = (weights * (values > drawn)).sum(1, keepdim=True)
        assert (above < (rule.top_p + 1e-4) * total).all(), "top-p was broken"
    if rule.min_p is not None:
        assert (own >= 0.999 * rule.min_p * weights.amax(1, keepdim=True)).all(), "min-p was broken"


def check_rows(rows: Tensor, values: Tensor, rule: Rule) -> None:
    expected = torch_sampling.filter_rows(values.float(), rule, use_sort=False)
    if rule.logits and rule.top_k is not None:
        assert torch.equal(rows.float(), expected), "other logits were masked"
    else:  # fp16 holds small probabilities coarsely
        assert (rows - expected).abs().sum(1).max() < 0.02, "the rows differ from torch's"


class Rows(NamedTuple):
    kind: str
    batch: int
    size: int
    device: torch.device
    dtype: torch.dtype

    def make(self, of: str) -> list[Tensor]:
        made = make_inputs(f"{self.kind} {of}", self.batch, self.size, self.device, INPUTS)
        return [values.to(self.dtype) for values in made]

    def __str__(self) -> str:
        return f"{self.batch} x {self.size:,} {str(self.dtype)[6:]} {self.kind}"


class Case(NamedTuple):
    """Each function takes one of the inputs, and then its own arguments by name."""

    name: str
    inputs: list[Tensor]
    ours: Callable[..., Any]
    arguments: dict[str, Any]
    check: Callable[[Any], None]  # of our result for the first input
    theirs: Callable[..., Any]
    peers: dict[str, dict[str, Any]]


def function_case(draw: random.Random, rows: Rows) -> Case:
    function = draw.choice(list(FUNCTIONS))
    name, (_, batch, size, device, _) = function.__name__, rows
    inputs = rows.make(kind := "probs" if name.endswith("probs") else "logits")
    numbers = {key: x for key, x in draw_settings(draw, size).items() if key in FUNCTIONS[function]}
    is_per_row = draw.random() < 0.5
    settings: dict[str, Any] = {
        key: for_each_row(x, batch, device) if is_per_row else x for key, x in numbers.items()
    }
    columns = {key: x[:, None] if is_per_row else x for key, x in settings.items()}
    is_joint = "top_k_top_p" in name and (name.startswith("aiter") or draw.random() < 0.5)
    if is_joint and not name.startswith("aiter"):
        settings["filter_apply_order"] = "joint"
    rule = Rule("logits" in kind, joint=is_joint, largest_k=int(numbers.get("top_k", 0)), **columns)
    words = [f"{name}, {rows} {kind}"]
    words += [f"{key} {'to ' * is_per_row}{x:,}" for key, x in numbers.items()]
    case = ", ".join(words + ["joint"] * is_joint)

    is_draw = "sampl" in name
    plain = torch_sampling.draw if is_draw else torch_sampling.filter_rows
    check = check_tokens if is_draw else check_rows
    sorts = {"torch topk": False, "torch sort": True} if "top_k" in numbers else {"torch": True}
    peers = {peer: {"rule": rule, "use_sort": use_sort} for peer, use_sort in sorts.items()}
    checked = partial(check, values=inputs[0], rule=rule)
    return Case(case, inputs, function, settings, checked, plain, peers)


def step_case(draw: random.Random, rows: Rows) -> Case:
    """`sample` with some of its options."""
    inputs, parts = rows.make("logits"), draw.sample(PARTS, draw.randint(1, len(PARTS)))
    history, settings = log_uniform(draw, 5, 8192), draw_settings(draw, rows.size)
    options = make_options(inputs[0], parts, history)
    rule = Rule(logits=True, largest_k=int(settings["top_k"]), **settings)
    words = [f"sample, {rows} logits", *(f"{key} {x:,}" for key, x in settings.items()), *parts]
    words += [f"{history:,} earlier tokens"] * ("penalties" in parts)

    def check(found: Any) -> None:
        if "logprobs" in options:
            expected = inputs[0].float().log_softmax(1).topk(options["logprobs"]).values
            torch.testing.assert_close(found.top_logprobs, expected, atol=1e-4, rtol=0)
        tokens = found.tokens if "logprobs" in options else found
        check_tokens(tokens, torch_sampling.process(inputs[0], options), rule)

    theirs = torch_sampling.whole_step, {"torch": {"options": options, "rule": rule}}
    return Case(", ".join(words), inputs, sampling.sample, settings | options, check, *theirs)


def chain_case(draw: random.Random, rows: Rows) -> Case:
    drafts = draw.randint(1, 8)
    draft, ids, target = make_chains(rows.kind, rows.batch, rows.size, rows.device, drafts)
    target = target.to(rows.dtype)

    def check(found: Any) -> None:
        tokens, _, emitted = found
        is_kept = torch.arange(drafts, device=rows.device) < emitted[:, None]
        assert torch.equal(tokens[:, :-1][is_kept], ids[is_kept]), "a kept draft was changed"
        chances = target.gather(2, tokens.clamp(min=0)[..., None])[..., 0]
        assert (chances[tokens >= 0] > 0).all(), "a token with no probability was drawn"

    name = f"chain_speculative_sampling, {rows} probs, {drafts} drafts"
    ours = sampling.chain_speculative_sampling, {"draft_token_ids": ids, "target_probs": target}
    theirs = torch_sampling.verify_chain, {"torch": {"ids": ids, "target": target}}
    return Case(name, [draft.to(rows.dtype)] * INPUTS, *ours, check, *theirs)


def measure(draw: random.Random, device: torch.device) -> Iterator[Result]:
    budget = 2**18 if device.type == "cpu" else 2**25  # values in a batch, which the peer must sort
    size = log_uniform(draw, 1000, 2**18 - 1) | 1
    batch = log_uniform(draw, 1, min(512, budget // size))
    rows = Rows(draw.choice(("peaked", "flat")), batch, size, device, draw.choice(DTYPES))
    case = draw.choices((function_case, step_case, chain_case), (5, 2, 1))[0](draw, rows)
    inputs, peers = case.inputs, case.peers

    def calls(ours: Callable[..., Any], theirs: Callable[..., Any]) -> list[timing.Call]:
        case.check(ours(inputs[0], **case.arguments))
        bound = [partial(ours, **case.arguments), *(partial(theirs, **x) for x in peers.values())]
        return [rotating(each, inputs) for each in bound]

    def result(interface: str, ours: float, *theirs: float) -> Result:
        fastest, peer = min(zip(theirs, peers, strict=True))
        return Result(case.name, interface, peer, fastest, ours)

    eager = calls(case.ours, case.theirs)
    yield (first := result("eager", *timing.time_eager(eager, device, INPUTS, rounds=3)))
    if device.type == "cuda":
        yield result("replayed", *(timing.time_graph(each, device, INPUTS, 3) for each in eager))
    peers = {first.peer: peers[first.peer]}  # compiling takes seconds
    torch.compiler.reset()
    compile_whole = partial(torch.compile, fullgraph=True, dynamic=False)
    compiled = calls(compile_whole(case.ours), compile_whole(case.theirs))
    try:
        compiled[1](0)
    except InductorError:  # torch 2.11 cannot compile some long running sums
        compiled[1] = calls(case.ours, case.theirs)[1]
    yield result("compiled", *timing.time_eager(compiled, device, INPUTS, rounds=3))
