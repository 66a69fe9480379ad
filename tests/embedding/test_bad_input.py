"""Bad input gets an error that names its cause, and changes nothing."""

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim
from tests.embedding import oracle


@pytest.fixture
def bags(device):
    return EmbeddingBags([Table(10, 4, "user"), Table(6, 8, "film")], device=device)


def tensors(bags, *lists):
    return [torch.tensor(each, dtype=torch.int64, device=bags.device) for each in lists]


def train(bags, optimizer, indices, offsets):
    bags(indices, offsets).sum().backward()
    optimizer.step()
    bags.check()


def snapshot(bags, optimizer):
    states = [state for index in (0, 1) for state in optimizer.table_state(index).values()]
    return [each.tolist() for each in (*bags.weights, *states)], optimizer.step_count


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("bad", [-7, 6, 2**40, -(2**63)])
def test_bad_id_is_named_and_trains_nothing(bags, bad, in_backward):
    optimizer = optim.RowwiseAdagrad(bags, in_backward=in_backward)
    before = snapshot(bags, optimizer)
    indices, offsets = tensors(bags, [1, 2, 0, bad], [0, 2, 4])
    with pytest.raises(IndexError, match=rf"id {bad} at position 3 .* 'film', which has 6 rows"):
        train(bags, optimizer, indices, offsets)
    optimizer.step()
    assert snapshot(bags, optimizer) == before
    assert indices.tolist() == [1, 2, 0, bad]

    good = [oracle.random_batch(bags, 3, 3)]
    oracle.check_step(bags, optimizer, oracle.rowwise_adagrad, 1, good)


def test_batch_recorded_before_a_bad_one_is_kept(bags):
    optimizer = optim.SGD(bags, lr=1.0)
    expected = bags.weights[0].clone()
    expected[1] -= 1
    bags(*tensors(bags, [1], [0, 1, 1])).sum().backward()
    with pytest.raises(IndexError):
        bags(*tensors(bags, [2, 99], [0, 1, 2])).sum().backward()
        bags.check()  # a step launched before the error arrives would be dropped whole
    optimizer.step()
    assert torch.equal(bags.weights[0], expected)


def test_state_dict_raises_a_pending_fault(bags):
    with pytest.raises(IndexError, match="id 99"):
        bags(*tensors(bags, [99], [0, 1, 1]))
        bags.state_dict()


def test_bad_ids_can_be_skipped_and_counted(device):
    bags = EmbeddingBags([Table(10, 4)], "mean", device, bad_ids="skip")
    batch = tensors(bags, [1, -7, 10, 2, 2**40], [0, 4, 5])
    oracle.check_step(bags, optim.SGD(bags), oracle.sgd, 1, [batch])
    assert bags.skipped_ids == 3


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([], "got 0 entries for 2 features"),
        ([0, 1, 2, 3], "got 4 entries for 2 features"),
        ([0, 2, 1, 3, 3], r"offsets\[2\] = 1"),
        ([0, 1, 2], r"offsets\[2\] = 2"),
        ([0, 1, 4], r"offsets\[2\] = 4"),
        ([1, 2, 3], r"offsets\[0\] = 1"),
        ([0, -5, 3], r"offsets\[1\] = -5"),
        ([0, 2**40, 3], rf"offsets\[1\] = {2**40}"),
        ([0], "3 ids"),
    ],
)
def test_bad_offsets_are_named_and_train_nothing(bags, offsets, message):
    optimizer = optim.RowwiseAdagrad(bags)
    before = snapshot(bags, optimizer)
    with pytest.raises(ValueError, match=message):
        train(bags, optimizer, *tensors(bags, [1, 2, 3], offsets))
    optimizer.step()
    assert snapshot(bags, optimizer) == before


def test_wrong_shapes_and_types_are_named(bags):
    indices, offsets = tensors(bags, [1, 2], [0, 1, 2])
    with pytest.raises(ValueError, match=r"indices must be 1-D, got shape \[2, 1\]"):
        bags(indices[:, None], offsets)
    with pytest.raises(TypeError, match=r"indices must be torch\.int32 or .* got torch\.float32"):
        bags(indices.float(), offsets)
    with pytest.raises(TypeError, match=r"indices must be a tensor.*got list"):
        bags([1, 2], offsets)
    with pytest.raises(ValueError, match=r"sample_weights must have shape \[2\], got \[3\]"):
        bags(indices, offsets, torch.ones(3, device=bags.device))
    with pytest.raises(ValueError, match=r"indices must be on .*, got meta"):
        bags(indices.to("meta"), offsets)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
@pytest.mark.parametrize("batch", [0, 3])
def test_batch_without_ids_gives_zeros_and_trains_nothing(device, pooling, batch):
    bags = EmbeddingBags([Table(10, 4), Table(6, 8)], pooling, device)
    optimizer = optim.RowwiseAdagrad(bags)
    before, _ = snapshot(bags, optimizer)
    output = bags(*tensors(bags, [], [0] * (2 * batch + 1)))
    assert torch.equal(output.cpu(), torch.zeros(batch, 12))
    output.sum().backward()
    optimizer.step()
    assert snapshot(bags, optimizer)[0] == before


def test_ids_changed_after_forward_train_as_they_were(bags):
    optimizer = optim.SGD(bags, lr=1.0)
    expected = bags.weights[0].clone()
    expected[1] -= 1
    indices, offsets = tensors(bags, [1], [0, 1, 1])
    output = bags(indices, offsets)
    indices.data.fill_(10**9)  # as NumPy would, this goes unseen by autograd
    output.sum().backward()
    optimizer.step()
    assert torch.equal(bags.weights[0], expected)


@pytest.mark.parametrize(
    "change", [torch.Tensor.zero_, lambda each: setattr(each, "data", each[:, :1].clone())]
)
def test_gradient_changed_before_the_step_is_an_error(bags, change):
    optimizer = optim.SGD(bags)
    gradient = torch.ones(1, 12, device=bags.device)
    bags(*tensors(bags, [1], [0, 1, 1])).backward(gradient)
    change(gradient)
    with pytest.raises(RuntimeError, match="changed in place"):
        optimizer.step()


@pytest.mark.parametrize("types", [(torch.int32, torch.int64), (torch.int64, torch.int32)], ids=str)
def test_index_types_and_strides_do_not_matter(bags, types):
    plain = oracle.random_batch(bags, 5, 4)
    plain += (torch.randn(len(plain[0]), device=bags.device),)
    strided = [
        each.to(dtype).repeat_interleave(2)[::2]
        for each, dtype in zip(plain, (*types, torch.float32), strict=True)
    ]
    gradient = torch.randn(12, 5, device=bags.device).T
    expected = torch.autograd.grad(bags(*plain), list(bags.parameters()), gradient.contiguous())
    actual = torch.autograd.grad(bags(*strided), list(bags.parameters()), gradient)
    assert torch.equal(bags(*strided), bags(*plain))
    assert all(map(torch.equal, actual, expected))


def test_last_row_of_a_table_past_two_billion_elements(hardware):
    rows = 2**31 // 64 + 2
    with torch.device("meta"):
        bags = EmbeddingBags([Table(rows, 64, dtype=torch.float16)])
    bags.to_empty(device=hardware)  # only the pages that are used are ever touched
    bags.weights[0][-1] = 3
    optimizer = optim.RowwiseAdagrad(bags, lr=0.5)
    indices, offsets = (each.int() for each in tensors(bags, [rows - 1], [0, 1]))
    output = bags(indices, offsets)
    output.sum().backward()
    optimizer.step()
    assert output.unique().tolist() == [3]
    assert bags.weights[0][-1].unique().tolist() == [2.5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Table(0, 4), "rows must be from 1"),
        (lambda: Table(4, 2.5), "dim must be an integer"),
        (lambda: Table(4, 4, dtype=torch.float64), "dtype must be one of"),
        (lambda: EmbeddingBags([]), "at least one Table"),
        (lambda: EmbeddingBags([Table(4, 4, "a"), Table(4, 4, "a")]), "two tables are named 'a'"),
        (lambda: EmbeddingBags([Table(4, 4)], "median"), "pooling must be one of"),
        (lambda: EmbeddingBags([Table(2**31, 1)] * 2), "at most 4,294,967,294 rows"),
        (lambda: optim.SGD(EmbeddingBags([Table(4, 4)]), betta=1), "has no option 'betta'"),
        (lambda: optim.SGD(EmbeddingBags([Table(4, 4)]), lr=-1), "lr must not be negative"),
    ],
)
def test_bad_construction_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_choices_ignore_case_and_spaces():
    assert EmbeddingBags([Table(4, 4)], " Mean ").pooling == "mean"
