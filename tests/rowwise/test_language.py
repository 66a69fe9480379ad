import inspect
import math
import re
from enum import Enum

import pytest
import torch
from torch.autograd import forward_ad

from kernelgen import EmbeddingBags, Table, optim, rowwise, spec
from tests.rowwise import oracle
from tests.rowwise.oracle import assert_near, check

FUNCTIONS = ("exp", "log", "rsqrt", "sigmoid", "tanh", "erf", "expm1", "log1p", "round")


@spec.rowwise
def functions(x: spec.Rows):
    return tuple(getattr(spec, name)(spec.detach(x)) for name in FUNCTIONS)


def test_each_function_is_accurate_over_all_of_fp32(device):
    sizes = [torch.logspace(-37, 38, 400), torch.linspace(0, 6, 601), torch.arange(0, 90, 0.5)]
    x = torch.cat([*sizes, torch.tensor([math.inf, math.nan, 2**23 + 1, 0.49999997])])
    x = torch.stack([x, -x])
    for name, found in zip(FUNCTIONS, functions(x.to(device)), strict=True):
        expected = getattr(torch, name)(x.double()).float()
        torch.testing.assert_close(
            found.cpu(),
            expected,
            rtol=1e-6,
            atol=2**-125,
            equal_nan=True,
            msg=f"{name}: {{}}".format,
        )


NARROW = (torch.int8, torch.uint8, torch.int32, torch.int64)


@spec.rowwise
def conversions(x: spec.Rows, mask: spec.Rows, count: spec.PerRow):
    first_largest = spec.min(spec.where(x == spec.max(x), spec.column, spec.width))
    narrow = (x.to(dtype) for dtype in NARROW)
    return *narrow, x.to("fp8"), (mask * count > 1).to("bool"), first_largest.to("int64")


def test_integers_are_cut_and_saturate(device):
    x = torch.tensor([[-1e30, -300.7, -1.9, 0.9, 127.9, 255.5, 3e9, 1e30, 1e30], [math.nan] * 9])
    mask, count = x.nan_to_num(1) > 0, torch.tensor([2, 1], dtype=torch.int32)
    inputs = x.to(device).requires_grad_(), mask.to(device), count.to(device)
    *narrow, fp8, flags, position = results = [each.cpu() for each in conversions(*inputs)]
    for found, dtype in zip(narrow, NARROW, strict=True):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        expected = [min(max(int(each), least), most) for each in x[0].tolist()]
        assert found.dtype is dtype and found.tolist() == [expected, [0] * 9]
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(fp8.float(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(flags, mask * count[:, None] > 1) and position.tolist() == [7, 9]
    assert not any(each.requires_grad for each in results)


@spec.rowwise
def by_hand(x: spec.Rows, step: spec.PerRow, weight: spec.Columns, unused: spec.Columns):
    snapped = spec.straight_through(spec.round(x / step), x / step) * step
    clipped = spec.with_gradient(x, {x: lambda d: spec.clamp(d - spec.mean(d), -0.5, 0.5)})
    return snapped, clipped, spec.max(x * weight + step), spec.detach(spec.sum(x * unused))


def test_gradients_by_hand_and_ties(device):
    def reference(x, step, weight, unused):
        scaled, clipped = x / step[:, None], x.clone()
        clipped.register_hook(lambda d: (d - d.mean(-1, keepdim=True)).clamp(-0.5, 0.5))
        snapped = (scaled + (scaled.round() - scaled).detach()) * step[:, None]
        return (
            snapped,
            clipped,
            (x * weight + step[:, None]).amax(-1),
            (x * unused).sum(-1).detach(),
        )

    x, weight = torch.randn(40, 11).repeat(1, 2), torch.randn(11).repeat(2)  # each maximum is tied
    results = check(by_hand, reference, (x, torch.rand(40) + 0.1, weight, weight), device)
    assert [each.requires_grad for each in results] == [True, True, True, False]


@spec.rowwise
def degenerate(x: spec.Rows, w: spec.Columns, p: spec.PerRow, c: float, n: int):
    """Values of a lower rank than their place asks for, and a spec that calls another."""
    uniform = spec.where(n // 2 > 1, spec.maximum(n, 1) ** c, spec.exp(1)) + spec.tanh(c)
    spread = spec.sum(x + p) + spec.max(w) + spec.sum(spec.straight_through(0, x) + p)
    return x, x, w, p, uniform, spec.width, p > 0, spread, rowwise.rms_norm(x, w) ** 2


def test_results_that_are_inputs_or_the_same_in_every_row(device):
    def reference(x, w, p, c, n):
        same = torch.ones(len(x), dtype=torch.float64)
        spread = (2 * x - x.detach()).sum(1) + 2 * 6 * p + w.max()
        per_row = p, same * (n**c + math.tanh(c)), same * 6, same * (p > 0), spread
        return x, x, w.expand_as(x), *per_row, oracle.rms_norm(x, w) ** 2

    inputs = torch.randn(3, 6), torch.randn(6), torch.randn(3)
    results = check(degenerate, reference, inputs, device, c=0.5, n=5)
    assert results[0].data_ptr() != results[1].data_ptr()


@spec.rowwise
def quotients(x: spec.Rows, n: spec.PerRow):
    return spec.floor(x / n), x / spec.max(x), spec.mean(x), spec.floor(spec.column / 41)


def test_a_quotient_that_fp32_can_hold_is_exact(device):
    n = torch.cat([torch.arange(1.0, 100), torch.tensor([2.0**-140])])  # its inverse overflows
    found = quotients(n[:, None].expand(-1, 82).to(device), n.to(device))
    floors, shares, means, groups = (each.cpu() for each in found)
    assert (floors == 1).all() and (shares == 1).all() and torch.equal(means, n)
    assert (groups == torch.arange(82) // 41).all()


@spec.rowwise
def guarded(x: spec.Rows, most: float):
    spec.require(most > 0, "most must be positive", most)
    spec.require(spec.max(x) <= most, 'x must be "{small}"', spec.max(x), OverflowError)
    return x * 2


def test_each_requirement_has_its_own_error(device):
    x = torch.zeros(3, 1100)
    x[2, 1050] = 2.5
    assert torch.equal(guarded(x.to(device), 3).cpu(), x * 2)
    with pytest.raises(OverflowError, match=re.escape('x must be "{small}", got 2.5 in row 2')):
        guarded(x.to(device), 1)
        rowwise.check()
    with pytest.raises(ValueError, match="most must be positive, got 0 in row 0"):
        guarded(x[:1].to(device), 0)
        rowwise.check()


def test_a_compiled_call_keeps_its_requirements():
    compiled = torch.compile(guarded, backend="aot_eager", fullgraph=True)
    with pytest.raises(OverflowError, match="got 4 in row 1"):
        compiled(torch.tensor([[0.0], [4]], requires_grad=True), 1.0)


@spec.rowwise
def normalize(x: spec.Rows):
    return x / spec.maximum(spec.norm(x), 1e-3)


def test_a_row_of_zeros_has_a_norm_with_a_gradient():
    x = torch.randn(3, 8) * torch.tensor([[1], [0], [1e-5]])
    check(normalize, lambda x: torch.nn.functional.normalize(x, eps=1e-3), [x], "cpu")


def test_a_second_derivative_is_refused():
    x = torch.randn(3, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(normalize(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (gradient.square().sum() + x.sum()).backward()


def test_a_tangent_is_refused_and_not_dropped():
    x = torch.randn(3, 8)
    with forward_ad.dual_level():
        assert_near(normalize(x), torch.nn.functional.normalize(x.double()))
        with pytest.raises(NotImplementedError, match="forward mode"):
            normalize(forward_ad.make_dual(x, x))


def test_unused_results_and_frozen_inputs(device):
    x, weight = torch.randn(3, 8).bfloat16(), torch.randn(8).half()
    residual = torch.randn(3, 8, device=device, requires_grad=True)
    rowwise.add_rms_norm(x.to(device), residual, weight.to(device))[1].sum().backward()
    assert torch.equal(residual.grad, torch.ones_like(residual))


@spec.rowwise
def with_statistics(x: spec.Rows, weight: spec.Columns):
    h = x * weight
    root = spec.sqrt(spec.sum(h * h))
    return h * 2, root, spec.log(root) + spec.sum(spec.log(abs(x)))


def check_unused_results(operator, device):
    x = torch.zeros(2, 5, device=device, requires_grad=True)
    weight = torch.full((5,), 3.0, device=device, requires_grad=True)
    operator(x, weight).sum().backward()
    assert (x.grad == 6).all() and (weight.grad == 0).all()


def test_an_unused_result_with_an_infinite_slope_adds_nothing(device):
    def reference(x, weight):
        return ((x * weight).norm(dim=1).log() + x.abs().log().sum(1),)

    check_unused_results(lambda *inputs: with_statistics(*inputs)[0], device)
    inputs = torch.rand(3, 5) + 1, torch.randn(5)
    check(lambda *inputs: with_statistics(*inputs)[2], reference, inputs, device)


def test_nor_does_one_that_a_compiled_function_drops():
    first = torch.compile(
        lambda x, w: with_statistics(x, w)[0], backend="aot_eager", fullgraph=True
    )
    check_unused_results(first, "cpu")


def test_only_inputs_and_per_row_values_are_saved():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((6, 50), 50, 50)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        rowwise.layer_norm(*inputs)
    assert [each.shape for each in saved] == [(6, 50), (50,), (50,), (2, 6)]


class Mode(Enum):
    ADD = 1
    SCALE = 2


@spec.rowwise
def awkward(rows: float, width: spec.Rows, /, int: int = 2, *, π: Mode = Mode.ADD):
    """Names that the generator and its languages use."""
    device = args = span = width + rows if π is Mode.ADD else width * rows
    return (device + args + span * int,)


def test_it_is_called_as_it_was_declared():
    x = torch.arange(6).view(2, 3)
    assert torch.equal(awkward(2, x, π=" Scale")[0], x * 8.0)
    assert torch.equal(awkward(0.5, x, int=1, π=Mode.SCALE)[0], x * 1.5)
    assert awkward.__doc__.startswith("Names") and "π" in inspect.signature(awkward).parameters
    with pytest.raises(TypeError, match=r"awkward\(\) missing .* 'width'"):
        awkward(1)
    with pytest.raises(ValueError, match="π must be one of add, scale"):
        awkward(1, x, π="other")
    with pytest.raises(TypeError, match="int must be a Python int, got float"):
        awkward(1, x, 1.5)


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, X.transpose(0, 1)), ValueError, r"residual must have shape \[2, 3, 4\]"),
        ((X, X, torch.ones(3)), ValueError, r"weight must have shape \[4\]"),
        ((X, X.to("meta")), ValueError, "residual must be on cpu"),
        ((X.double(), X), TypeError, "^x must be .* got torch.float64"),
        ((X, None), TypeError, "residual must be a tensor"),
        ((X, X, None, X), TypeError, "eps must be a Python float, got Tensor"),
        ((X.sum(), X), ValueError, r"x must have shape \[..., width\]"),
        ((X[..., :0], X[..., :0]), ValueError, "a row must have 1 to"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        rowwise.add_rms_norm(*arguments)


def test_columns_that_fp32_cannot_count_are_refused():
    with pytest.raises(ValueError, match="1 to 16,777,216 elements"):
        rowwise.cross_entropy(torch.zeros(()).expand(1, 2**24 + 1), torch.zeros(1).long())


def define(parameters, body):
    source = f"@spec.rowwise\ndef mine({parameters}):\n    y = 1\n    {body}"
    namespace = {"spec": spec, "torch": torch, "__name__": "cell"}
    exec(compile(source, "<cell>", "exec"), namespace)
    return namespace["mine"]


@pytest.mark.parametrize(
    ("parameters", "body", "line", "message"),
    [
        ("x: spec.Rows", "return x if x > 0 else -x", 4, "Use spec.where"),
        ("x: spec.Rows", "return torch.tanh(x)", 4, "torch's functions cannot take it"),
        ("x: spec.Rows", "return torch.nn.functional.silu(x)", 4, "torch's functions cannot"),
        ("x: spec.Rows", "return x / sum(x)", 4, "Use spec.sum"),
        ("x: spec.Rows", "spec.require(x > 0, 'no', 1)", 4, "one value per row"),
        ("x: spec.Rows", "return x.mean()", 4, "a traced value has no 'mean'"),
        ("x: spec.Rows", "return spec.max(spec.sum(x))", 4, "has no elements"),
        ("x: spec.Rows", "return x.to('bf16') * 2", 4, "it must come last"),
        ("x: spec.Rows", "return x.to('int3')", 4, "unknown type 'int3'"),
        ("x: spec.Rows", "return spec.with_gradient(x, {x: lambda d: d[0]})", 4, "be indexed"),
        ("x: spec.Rows, on: bool = False", "return z if on else x", 4, "'z' is not defined"),
        ("x: spec.Rows", "return x.to(x * 2)", 1, ".to takes a tensor parameter"),
        ("x: spec.Rows", "return x * spec.step", 1, "only an optimizer has a spec.step"),
        ("x: spec.Rows", "x * 2", 1, "got NoneType"),
        ("x: spec.Rows, eps=1", "return x", 1, "annotate 'eps'"),
        ("x: spec.Columns", "return x", 1, "needs a spec.Rows"),
        ("*x: spec.Rows", "return x", 1, "a name of its own"),
    ],
)
def test_a_mistake_is_reported_at_its_line(parameters, body, line, message):
    with pytest.raises(spec.SpecError, match=f"<cell>:{line}: in mine: .*{re.escape(message)}"):
        define(parameters, body)


def test_parameters_do_not_collide_with_each_others_gradients():
    mine = define("x: spec.Rows, new_x: spec.Rows, d_x: spec.Columns", "return x * new_x * d_x")
    check(mine, lambda a, b, c: a * b * c, (*torch.randn(2, 3, 4), torch.randn(4)), "cpu")


def test_a_default_of_none_makes_a_parameter_optional():
    mine = define("x: spec.Rows, w: spec.Columns = None", "return x if w is None else x * w")
    assert torch.equal(mine(X), X) and torch.equal(mine(X, torch.full((4,), 3.0)), X * 3)


def test_a_spec_can_be_defined_again():
    first, second = (define("x: spec.Rows", f"return x * {factor}") for factor in (2, 3))
    both = torch.compile(lambda x: first(x) + second(x) * 10, backend="aot_eager", fullgraph=True)
    assert torch.equal(both(X), X * 32)


def test_autocast_and_dynamic_shapes_compile_whole(hardware):
    def block(x, matrix, residual, weight):
        with torch.autocast(hardware.type, torch.bfloat16):
            y, total = rowwise.add_rms_norm(x @ matrix, residual, weight, 1e-3)
        return y.float().sin().sum() + total.sum()

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for turn, (tokens, width) in enumerate([(5, 24), (7, 40)]):
        shapes = (3, tokens, 4), (4, width), (3, tokens, width)
        inputs = [torch.randn(each, device=hardware, requires_grad=True) for each in shapes]
        inputs.append(torch.randn(width, device=hardware).half().requires_grad_())
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            found = torch.autograd.grad(compiled(*inputs), inputs)
        torch.testing.assert_close(found, torch.autograd.grad(block(*inputs), inputs))


@spec.optimizer
class Extremes:
    lr: float = 0.3
    spread: spec.PerRow

    def update(self, w, g):
        self.spread = (
            spec.max(g * w + 1) - spec.min(g) + spec.log1p(self.lr) + spec.round(spec.step)
        )
        is_top = g * w + 1 == spec.max(g * w + 1)
        return spec.tanh(w) * spec.erf(self.lr) + spec.column / self.spread + is_top


def test_an_optimizer_has_the_same_reductions_and_functions(device):
    bags = EmbeddingBags([Table(4, 37)], device=device)
    optimizer, g = optim.from_spec(Extremes)(bags), torch.rand(4, 37) + 1
    (table,) = bags.parameters()
    w, ids = table.detach().cpu().double(), torch.arange(5, device=device)
    bags(ids[:4], ids).backward(g.to(device))
    optimizer.step()
    top = (g * w).amax(1, keepdim=True)
    spread = top + 1 - g.amin(1, keepdim=True) + math.log1p(0.3) + 1
    assert_near(table, w.tanh() * math.erf(0.3) + torch.arange(37) / spread + (g * w == top))
