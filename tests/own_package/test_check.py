"""`testing.check` passes what is right, and names each kind of mistake that is planted here."""

import pytest
import torch

from kernelgen import optim, rowwise, spec
from kernelgen.testing import CheckFailed, Status, check
from tests.ascend import toolkit
from tests.own_package.operators import Flaw, bump, flawed_sum, pick

ON_HOST = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU takes the emulator's place")


def plain_sum(x, flaw):
    return x.sum(-1)


def failure_of(*arguments, **options):
    with pytest.raises(CheckFailed) as caught:
        check(*arguments, **options)
    return caught.value.report


def test_a_right_operator_passes_and_leaves_no_trace():
    before = torch.get_rng_state()
    with torch.no_grad():
        report = check(flawed_sum, plain_sum, inputs={"flaw": 0})
    for name in ("cpu", "cuda", "hip"):
        outcome = report.backends[name]
        assert outcome.status is Status.PASSED
        assert outcome.gradients == outcome.calls >= 7
    assert "ascend  not checked  it has no kernels for this backend" in str(report)
    assert torch.equal(torch.get_rng_state(), before)
    assert flawed_sum(torch.ones(1, 2), Flaw.IS_SLIGHTLY_OFF) > 2  # which only the CPU's kernel is


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (Flaw.SKIPS_THE_LAST_ROW, "A NaN is what unwritten memory holds"),
        (Flaw.WRITES_PAST_THE_END, "wrote 4 bytes past the end of a result"),
        (Flaw.READS_PAST_THE_END, "it is nan"),
        (Flaw.CHANGES_ITS_INPUT, "changed its input x"),
        (Flaw.IS_SLIGHTLY_OFF, "the result is wrong"),
        (Flaw.HAS_A_WRONG_GRADIENT, "the gradient of x is wrong"),
    ],
)
def test_a_mistake_is_named(flaw, message):
    report = failure_of(flawed_sum, plain_sum, inputs={"flaw": flaw}, backends=" CPU")
    assert message in str(report)
    assert "flawed_sum(x=fp32[3, 5], " in str(report)


@ON_HOST
@pytest.mark.parametrize(
    ("flaw", "failed"), [(Flaw.ASSUMES_32_LANES, ["hip"]), (Flaw.LACKS_A_BARRIER, ["cuda", "hip"])]
)
def test_a_gpus_mistake_shows_with_no_gpu(flaw, failed):
    outcomes = failure_of(flawed_sum, plain_sum, cases=[(torch.randn(2, 200), flaw)]).backends
    assert [name for name, each in outcomes.items() if each.status is Status.FAILED] == failed


def test_indices_options_and_optional_tensors_are_drawn():
    toolkit.require(toolkit.TRITON)
    seen = set()

    def plain_pick(x, columns, bias, negated):
        seen.add((columns.dtype, bias is None, negated))
        picked = x.gather(1, columns[:, None].long())[:, 0]
        return (-picked if negated else picked) + (0 if bias is None else bias)

    report = check(pick, plain_pick, backends="ascend")
    assert len(seen) == 8
    assert "its faults, as only good data is passed" in report.not_checked


def test_an_input_that_is_written_is_compared_under_each_implementation():
    def plain_bump(x, step=1):
        first = x[:, 0].clone()
        x += step
        return first

    cases = [(torch.randn(3, 5),)]
    check(bump, plain_bump, cases=cases)
    report = failure_of(bump, lambda x: plain_bump(x, 2), cases=cases)
    assert "x, after the call, is wrong in 15 of 15" in str(report)


def test_a_row_operator_with_labels():
    def plain_loss(logits, labels, ignore_index, shift=0.0):
        picked = logits.gather(-1, labels[..., None])[..., 0]
        return logits.logsumexp(-1) - picked + shift

    def labels(logits):
        return torch.randint(logits.shape[-1], logits.shape[:-1])

    options = {"inputs": {"labels": labels}, "dtypes": torch.float32, "backends": "cpu"}
    check(rowwise.cross_entropy, plain_loss, **options)
    report = failure_of(rowwise.cross_entropy, lambda *given: plain_loss(*given, 1e-3), **options)
    assert "the result is wrong" in str(report)


@pytest.mark.parametrize(
    ("decay", "eps_inside", "message"),
    [(1, 0, ""), (0.99, 0, "after step 2, the weight is wrong"), (1, 1e-3, "after step 1")],
)
def test_an_optimizer(decay, eps_inside, message):
    def plain_adagrad(w, g, state, lr, eps):
        (name,) = state
        state[name] = decay * state[name] + g.square().mean(-1, keepdim=True)
        return w - lr * g / ((state[name] + eps_inside).sqrt() + eps)

    arguments = optim.RowwiseAdagrad, plain_adagrad
    options = {"dtypes": "fp32", "backends": "cpu"}
    if message:
        assert message in str(failure_of(*arguments, **options))
    else:
        (left_out,) = check(*arguments, **options).not_checked
        assert "any max_gradient or max_norm or weight_decay or weight_decay_mode but" in left_out


def test_an_optimizer_is_tried_on_dense_parameters_too():
    toolkit.require(toolkit.TRITON)

    @spec.optimizer
    class Normalised:
        total: spec.PerRow = spec.state(start=2)

        def update(self, w, g):
            self.total += 1
            return w - g / spec.norm(g, whole=True) / self.total

    def plain(w, g, state, dense):
        state["total"] += 1
        return w - g / (g.norm() if dense else g.norm(dim=1, keepdim=True)) / state["total"]

    options = {"dtypes": "bf16", "backends": "ascend"}
    check(Normalised, plain, **options)
    report = failure_of(Normalised, lambda w, g, state: plain(w, g, state, False), **options)
    assert "in 3 of 6 calls" in str(report)
    assert "Normalised(parameter=bf16[5, 33])" in str(report)


def test_nothing_passes_unchecked(monkeypatch, tmp_path):
    cases = [(torch.ones(2, 3),)]
    assert "no kernel" in str(failure_of(lambda x: -x, torch.neg, cases=cases, backends="cpu"))
    with pytest.raises(TypeError, match="names each parameter, unlike ReLU"):
        check(torch.nn.ReLU(), torch.relu, cases=cases)
    monkeypatch.setenv("KERNELGEN_TRITON_ASCEND", str(tmp_path))
    report = failure_of(rowwise.swiglu, torch.mul, backends="ascend")
    assert f"pip install --no-deps --target {tmp_path} triton-ascend==" in str(report)


def test_results_that_are_all_nan_prove_nothing():
    @spec.rowwise
    def entropy(p: spec.Rows):
        return -spec.sum(p * spec.log(p))

    def wrong(p):
        return (p.shape[-1] - 1) - (p * p.log()).sum(-1)

    options = {"dtypes": "fp32", "backends": "cpu"}
    with pytest.raises(ValueError, match="give only NaN"):
        check(entropy, wrong, **options)
    report = failure_of(entropy, wrong, inputs={"p": lambda p: p.abs()}, **options)
    assert "in 4 of 5 calls" in str(report)


def test_the_references_own_error_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError) as caught:
        check(flawed_sum, lambda x, flaw: 1 / flaw, inputs={"flaw": 0})
    assert caught.value.__notes__[0].startswith("The reference raised this, for flawed_sum(")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "rocm"}, "backends must be some of cpu, cuda, hip, ascend"),
        ({"dtypes": "int8"}, "dtypes must be some of"),
        ({"inputs": {"flow": 0}}, "'flow', which is none of x, flaw"),
        ({"inputs": {"flaw": lambda y: 0}}, "may take any of x, flaw"),
        ({"cases": [torch.ones(2, 2)]}, "a case is a tuple or a dict"),
        ({"tolerance": 1}, "tolerance must be"),
    ],
)
def test_a_mistaken_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(flawed_sum, plain_sum, **options)
