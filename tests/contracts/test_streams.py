"""Work on several CUDA streams. The caller orders the streams, as for any module of torch's.

It cannot protect tensors that it never sees. The allocator hands a freed tensor straight back to
the stream that made it, so whatever a subject keeps between calls is at risk on any other stream.
"""

import pytest
import torch

from tests.contracts.comparing import assert_same_bits, assert_same_state
from tests.contracts.subjects import DIMS, IDS, Fused, Host, Virtual, subjects

pytestmark = pytest.mark.parametrize("hardware", ["gpu"], indirect=True)

ROUNDS = range(3)  # the first may wait for the device while it loads kernels, which hides a race


@pytest.fixture(params=["side_first", "default_first"])
def streams(request, hardware):
    pair = torch.cuda.Stream(hardware), torch.cuda.default_stream(hardware)
    return pair if request.param == "side_first" else pair[::-1]


def stall():
    """Hold the current stream up for about 30 ms, so that the host and other streams run ahead."""
    torch.cuda._sleep(50_000_000)


def reuse_freed_memory(device):
    """Zeros are a valid id and offset, so a kernel that reads them is wrong but does not crash."""
    blocks = [torch.empty(128, device=device) for _ in range(2048)]
    torch._foreach_zero_(blocks)


@subjects()
def test_a_call_runs_on_the_current_stream(kind, hardware):
    subject, stream = kind(hardware), torch.cuda.Stream(hardware)
    for seed in ROUNDS:
        buffers, inputs = subject.inputs(100), subject.inputs(seed)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), torch.no_grad():
            stall()
            for name, buffer in buffers.items():
                buffer.copy_(inputs[name])
            found = subject.results(buffers)
        torch.cuda.synchronize()
        assert_same_bits(found, subject.serve(seed))


@subjects()
def test_streams_that_only_read_need_no_order(kind, hardware, streams):
    """A cached table writes all the same: each call here evicts the rows of the one before."""
    subject, twin = kind(hardware).train([0]), kind(hardware).train([0])
    for first in ROUNDS:
        seeds = range(4 * first, 4 * first + 4)
        inputs, found = [subject.inputs(seed) for seed in seeds], []
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            stall()
        for turn, own in enumerate(inputs):
            with torch.cuda.stream(streams[turn % 2]), torch.no_grad():
                found.append(subject.results(own))
                reuse_freed_memory(hardware)
        torch.cuda.synchronize()
        assert_same_bits(found, [twin.serve(seed) for seed in seeds])


@subjects(lambda kind: kind.trains)
def test_backward_on_one_stream_and_the_step_on_another(kind, hardware, streams):
    def backward(subject, inputs):
        subject.loss(inputs).backward()
        if subject.is_fused:  # the factor that this leaves must reach the step too
            torch.nn.utils.clip_grad_norm_(subject.module.parameters(), 1.0)

    subject, twin, (first, second) = kind(hardware), kind(hardware), streams
    for seed in ROUNDS:
        inputs = subject.inputs(seed)
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            backward(subject, inputs)
        second.wait_stream(first)
        with torch.cuda.stream(second):
            stall()
            if subject.optimizer is not None:
                subject.optimizer.step()
        with torch.cuda.stream(first):
            reuse_freed_memory(hardware)
        torch.cuda.synchronize()
        subject.module.zero_grad()  # only now, since an ordinary gradient is the caller's to keep
        backward(twin, inputs)
        twin.step()
    assert_same_state(subject.state(), twin.state())


def variable_batch(subject, size):
    sizes = [size, 1, 2]
    offsets = torch.linspace(0, IDS, sum(sizes) + 1).long().to(subject.device)
    indices = subject.inputs(size)["indices"]
    assert len(sizes) == len(DIMS)
    return torch.no_grad()(lambda: subject.module(indices, offsets, batch_sizes=sizes))


@subjects(among=[Fused, Host, Virtual])
def test_a_variable_batch_is_planned_on_one_stream_and_used_on_another(kind, hardware, streams):
    subject, twin = kind(hardware), kind(hardware)
    for size in ROUNDS:
        call, found = variable_batch(subject, 1 + size), []
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            reuse_freed_memory(hardware)
            stall()
        for stream in streams:
            with torch.cuda.stream(stream):
                found.append(call())
        torch.cuda.synchronize()
        assert_same_bits(found, [variable_batch(twin, 1 + size)()] * 2)


def test_a_plan_that_is_forgotten_outlasts_its_use_on_another_stream(hardware, streams):
    subject, (first, second) = Fused(hardware), streams
    call, *others = (variable_batch(subject, size) for size in range(1, 300))
    for _ in ROUNDS:
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            expected = call()
        torch.cuda.synchronize()
        with torch.cuda.stream(second):
            for _ in range(10):
                stall()
            found = call()
        with torch.cuda.stream(first):
            for other in others:
                other()
            reuse_freed_memory(hardware)
        torch.cuda.synchronize()
        assert_same_bits(found, expected)
