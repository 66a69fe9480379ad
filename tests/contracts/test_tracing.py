"""A compiler or tracer gives the eager result, or is refused. It never leaves a kernel out."""

import io
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.contracts.comparing import assert_same_bits, assert_same_state
from tests.contracts.subjects import SUBJECTS, subjects
from tests.processes import ROOT, run_python

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(subject):
    """This backend traces as Inductor does, but keeps the bits of torch's own operators."""
    return torch.compile(subject.module, backend="aot_eager", fullgraph=subject.compiles_whole)


@subjects()
def test_a_compiled_subject_does_what_an_eager_one_does(kind, hardware):
    subject, twin = kind(hardware), kind(hardware)
    call = compiled(subject)
    assert_same_state(subject.train(range(2), call).state(), twin.train(range(2)).state())
    assert_same_bits(subject.serve(2, call), twin.serve(2))
    if kind.fault:
        with torch.no_grad(), pytest.raises(kind.fault.error, match=kind.fault.message):
            subject.results(kind.fault.made_in(subject.inputs(3)), call)
            subject.check()


@subjects(lambda kind: not kind.has_state)
def test_compiled_and_eager_calls_have_the_same_gradients(kind, hardware):
    def differentiate(call):
        inputs = subject.inputs(0)
        floats = {
            n: x for n, x in inputs.items() if x.is_floating_point() and n not in kind.written
        }
        for tensor in floats.values():
            tensor.requires_grad_()
        try:
            results = subject.results(inputs, call)
        except RuntimeError:
            assert not kind.differentiable
            return "refused"
        if kind.differentiable:
            results[0].backward(torch.ones_like(results[0]))
        return [x.requires_grad for x in results], [x.grad for x in floats.values()]

    subject = kind(hardware)
    assert_same_bits(differentiate(compiled(subject)), differentiate(subject.module))


@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
@subjects(lambda kind: kind.exports)
def test_an_exported_program_can_be_saved_and_run(kind, hardware, strict):
    subject, file = kind(hardware).train([0]), io.BytesIO()
    program = torch.export.export(subject.module, (*subject.inputs(0).values(),), strict=strict)
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    for each in program, loaded:
        assert_same_bits(subject.serve(1, each.module()), subject.serve(1))


@subjects(lambda kind: not kind.exports)
def test_what_cannot_be_exported_is_refused(kind, hardware):
    subject = kind(hardware)
    with pytest.raises(RuntimeError, match="export"):
        torch.export.export(subject.module, (*subject.inputs(0).values(),))
    assert_same_state(subject.train([0]).state(), kind(hardware).train([0]).state())


def fx_trace(function, inputs, **options):
    return make_fx(function, _allow_non_fake_inputs=True, **options)(*inputs)


TRACERS = {
    "jit": partial(torch.jit.trace, check_trace=False),
    "real": fx_trace,
    "fake": partial(fx_trace, tracing_mode="fake"),
    "pre_dispatch": partial(fx_trace, pre_dispatch=True),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
@subjects()
def test_a_trace_is_right_or_refused(kind, hardware, tracer):
    subject, twin = kind(hardware).train([0]), kind(hardware).train([0])
    try:
        with torch.no_grad():
            traced = TRACERS[tracer](subject.module, (*subject.inputs(1).values(),))
    except RuntimeError:
        pass
    else:
        assert_same_bits(subject.serve(2, traced), twin.serve(2))
    # Either way, nothing of the trace may stay behind in a cache.
    assert_same_state(subject.train([3]).state(), twin.train([3]).state())


def call_with_fake_tensors(kind, device):
    subject, twin = kind(device), kind(device)
    inputs = subject.inputs(0)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
            found = subject.results({name: mode.from_tensor(x) for name, x in inputs.items()})
    except RuntimeError:
        pass
    else:
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in twin.serve(0)]
    assert_same_state(subject.train([1]).state(), twin.train([1]).state())


def call_everything_with_fake_tensors(device):
    for kind in SUBJECTS:
        print(kind.__name__, flush=True)
        call_with_fake_tensors(kind, device)


def test_fake_tensors_give_the_right_shapes_or_are_refused(hardware):
    """They have no memory, so a kernel that ran on them would crash the process."""
    program = (
        "from tests.contracts.test_tracing import *\n"
        f"call_everything_with_fake_tensors(torch.device('{hardware}'))"
    )
    run_python("-c", program, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")


@subjects(lambda kind: kind.is_fused)
def test_a_trace_of_the_step_is_right_or_refused(kind, hardware):
    subject, twin = kind(hardware), kind(hardware)
    subject.loss(subject.inputs(0)).backward()
    try:
        step = fx_trace(lambda: subject.optimizer.step(), ())
    except RuntimeError:
        step = subject.optimizer.step
        step()
    subject.loss(subject.inputs(1)).backward()
    step()
    assert_same_state(subject.state(), twin.train(range(2)).state())
