"""Random expressions, run as specs and as torch code in float64."""

import random
from types import SimpleNamespace

import pytest
import torch

from kernelgen import spec
from tests.rowwise.oracle import check

# Each keeps its value near 1, and its operands inside their domains.
STEPS = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / (1 + {b} * {b})", "-{a} * c", "{a} / n"),
    *("m.abs({a})", "m.sqrt(1 + {a} ** 2)", "m.rsqrt(0.5 + m.abs({a}))", "m.exp(-m.abs({a}))"),
    *("m.log(0.5 + m.abs({a}))", "m.log1p(m.abs({a}))", "m.expm1(m.tanh({a}))", "m.erf({a})"),
    *("m.sigmoid({a})", "m.tanh({a}) ** 3", "(1 + m.sigmoid({a})) ** m.tanh({b})"),
    *("m.minimum({a}, {b})", "m.maximum({a}, {b})", "m.clamp({a}, -0.7, 0.9)"),
    *("m.where((x > y) & ~(p > 0.5), {a}, {b})", "m.where(p < 0, {a}, {b})"),
    *("{a} * m.round(y)", "{a} + x % (2 + m.abs(p))", "{a} * m.column / m.width"),
    *("m.detach({a}) * {b}", "m.straight_through(m.floor(x), {a} + w)"),
    *("m.mean({a} * y)", "m.sum({a} * w) / m.width", "m.norm({a} + x) / m.sqrt(m.width)"),
    *("m.max({a} * x + w)", "m.min({a} * 0.1 + y)"),
)
LENGTH = 8


def draw_source(seed):
    """Every `len(STEPS) / LENGTH` seeds in a row take each step once."""
    deal, hand = divmod(seed, len(STEPS) // LENGTH)
    steps = random.Random(deal).sample(STEPS, len(STEPS))[hand * LENGTH :][:LENGTH]
    choose, names, lines = random.Random(seed).choice, ["x", "y", "w", "p"], []
    for index, step in enumerate(steps):
        lines.append(f"v{index} = " + step.format(a=choose(names[-2:]), b=choose(names)))
        names.append(f"v{index}")
    total = " + ".join(names[4:])
    lines.append(f"return {total} + x, m.mean({choose(names[4:])} * y)")
    head = "def drawn(x: m.Rows, y: m.Rows, w: m.Columns, p: m.PerRow, c: float, n: int):"
    return "\n    ".join([head, *lines])


def defined(source, language):
    namespace = {"m": language, "__name__": __name__}
    exec(source, namespace)
    return namespace["drawn"]


def torch_language(width):
    functions = "abs sqrt rsqrt exp log log1p expm1 erf sigmoid tanh clamp where round floor detach"
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in functions.split()},
        **dict.fromkeys(("Rows", "Columns", "PerRow")),
        minimum=lambda a, b: torch.where(b < a, b, a),
        maximum=lambda a, b: torch.where(a < b, b, a),
        straight_through=lambda value, x: value.detach() + (x - x.detach()),
        sum=lambda x: x.sum(-1, keepdim=True),
        mean=lambda x: x.mean(-1, keepdim=True),
        norm=lambda x: x.norm(dim=-1, keepdim=True),
        max=lambda x: x.amax(-1, keepdim=True),
        min=lambda x: x.amin(-1, keepdim=True),
        column=torch.arange(width, dtype=torch.float64),
        width=torch.tensor(width, dtype=torch.float64),
    )


def check_seed(seed, device, widths):
    print(source := draw_source(seed))
    operator = spec.rowwise(defined(source, spec))

    def reference(x, y, w, p, **numbers):
        results = defined(source, torch_language(len(w)))(x, y, w, p[:, None], **numbers)
        return results[0], results[1][:, 0]

    for width in widths:
        inputs = (*torch.randn(2, 5, width), torch.randn(width), torch.randn(5))
        check(operator, reference, inputs, device, c=0.75, n=3)


@pytest.mark.parametrize("seed", range(4))
def test_every_step_on_every_backend(seed, device):
    check_seed(seed, device, (3, 29))


@pytest.mark.parametrize("seed", range(4, 8))
def test_other_orders_and_widths(seed, hardware):
    check_seed(seed, hardware, (1, 64, 1100))
