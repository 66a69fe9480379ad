"""Bad input is named and changes nothing, and good input is written to only where that is meant."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from tests.contracts.comparing import assert_same_bits, assert_same_state, snapshot
from tests.contracts.memory import allocating_less_than
from tests.contracts.subjects import SUBJECTS, subjects

MISTAKES = [
    pytest.param(kind, mistake, id=f"{kind.__name__}-{number}-{mistake.input}")
    for kind in SUBJECTS
    for number, mistake in enumerate(filter(None, [kind.fault, *kind.refusals]))
]
LIMIT = r"2\^|2\*\*|\d,\d{3},\d{3}|\d{7}"  # a message gives the limit, in any notation


@pytest.mark.parametrize(("kind", "mistake"), MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(kind, mistake, hardware):
    subject, twin = kind(hardware).train([0]), kind(hardware).train([0])
    inputs = mistake.made_in(subject.inputs(1))
    # On a GPU, a faulty call may have written some of its own results.
    kept = {n: x for n, x in inputs.items() if hardware.type == "cpu" or n not in kind.written}
    before = snapshot(kept)
    with pytest.raises(mistake.error, match=mistake.message):
        loss = subject.loss(inputs)
        if kind.trains and (kind.is_fused or kind.updates_in_backward):
            loss.backward()  # on a GPU these may come before the error, and must do nothing
            subject.step()
        subject.check()
    assert_same_state(snapshot(kept), before)
    assert_same_state(subject.state(), twin.state())
    assert_same_state(subject.train([2]).state(), twin.train([2]).state())


@subjects(lambda kind: kind.oversized)
def test_a_limit_is_refused_before_anything_is_allocated(kind, hardware):
    subject = kind(hardware).train([0])
    before, inputs = subject.state(), subject.oversized()
    with allocating_less_than(2**28, hardware), pytest.raises(ValueError, match=LIMIT):
        subject.results(inputs)
    assert_same_state(subject.state(), before)


@pytest.mark.parametrize(
    "table",
    [Table(1, 2**20), HostTable(1, 2**20), VirtualTable(2**20)],
    ids=lambda table: type(table).__name__,
)
def test_too_large_an_output_is_refused_before_any_row_is_fetched(table, hardware):
    bags = EmbeddingBags([table], "none", hardware)
    indices = torch.arange(4096, device=hardware) % getattr(table, "rows", 4096)
    offsets = torch.tensor([0, 4096], device=hardware)
    bags(indices[:1], offsets.clamp(max=1))
    with allocating_less_than(2**28, hardware), pytest.raises(ValueError, match=LIMIT):
        bags(indices, offsets)


@pytest.mark.parametrize("name", ["training", "to", "type", "children"])
def test_a_table_named_like_a_modules_attribute_works_or_is_refused(name):
    try:
        bags = EmbeddingBags([Table(4, 2, name)])
    except ValueError as error:
        assert name in str(error)
    else:
        table = bags.eval().to("cpu").get_parameter(f"weight.{name}")
        assert torch.equal(table, bags.state_dict()[f"weight.{name}"])


@pytest.mark.parametrize(
    ("rule", "state"),
    [("Adam", "momentum2"), ("PartialRowwiseAdam", "momentum2"), ("Adagrad", "momentum1")],
)
def test_squares_cannot_be_kept_in_fp16(rule, state):
    """They would underflow to 0, and the next update would divide by eps alone."""
    with pytest.raises((TypeError, ValueError), match=state):
        getattr(optim, rule)(EmbeddingBags([Table(4, 2)]), state_dtypes={state: torch.float16})


@subjects()
def test_inputs_are_left_alone(kind, hardware):
    subject = kind(hardware)
    inputs = subject.inputs(0)
    for name in kind.differentiable:
        inputs[name].requires_grad_()
    read = {name: x for name, x in inputs.items() if name not in kind.written}
    output = subject.results(inputs)[0]
    if kind.trains or kind.differentiable:
        read["gradient"] = torch.ones_like(output)
        output.backward(read["gradient"])
        subject.step()
    expected = subject.inputs(0) | {"gradient": torch.ones_like(output)}
    assert_same_bits(read, {name: expected[name] for name in read})
    assert not any(x._version for x in read.values())


def lazily_negated(x):
    """The same values, which memory holds with the other sign."""
    return (-x)._neg_view() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


@subjects()
def test_a_lazily_negated_input_or_gradient_is_read_with_its_sign(kind, hardware):
    def outcome(given):
        subject = kind(hardware)
        inputs = {n: x if n in kind.written else given(x) for n, x in subject.inputs(0).items()}
        leaves = [inputs[name].requires_grad_() for name in kind.differentiable]
        results = subject.results(inputs)
        if kind.trains or leaves:
            results[0].backward(given(torch.ones_like(results[0])))
            subject.step()
            results = [*results, *(leaf.grad for leaf in leaves), *subject.results(inputs)]
        return list(results)

    assert_same_bits(outcome(lazily_negated), outcome(lambda x: x))


@subjects()
def test_an_input_with_no_memory_of_its_own_is_refused(kind, hardware):
    """A `DTensor` is one. Its address is null, which a kernel would read, or take for no tensor."""
    for name, given in kind(hardware).inputs(0).items():
        subject = kind(hardware)
        inputs = subject.inputs(0) | {name: TwoTensor(given, given.clone())}
        with pytest.raises(TypeError, match="is a TwoTensor with no memory of its own"):
            subject.results(inputs)


def loss_that_saved(tensor):
    factor = torch.ones((), device=tensor.device, requires_grad=True)
    return (factor * tensor.detach()).float().sum()


@subjects(lambda kind: kind.written)
def test_autograd_learns_of_a_written_input(kind, hardware):
    subject = kind(hardware)
    inputs = subject.inputs(0)
    losses = [loss_that_saved(inputs[name]) for name in kind.written]
    subject.results(inputs)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@subjects(lambda kind: kind.trains)
def test_autograd_learns_of_an_updated_table(kind, hardware):
    subject = kind(hardware)
    losses = [loss_that_saved(table) for table in subject.module.parameters() if table.numel()]
    assert losses
    subject.train([0])
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
