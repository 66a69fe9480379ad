"""Tables of e4m3 numbers, against that format's definition and float64 mathematics."""

import copy
import pickle

import pytest
import torch

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, optim
from kernelgen.quantized import quantize
from tests.embedding import oracle

FP8 = torch.float8_e4m3fn
# By code: four bits of exponent with a bias of 7, and three of fraction. The last code is NaN.
SIZES = torch.tensor(
    [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)],
    dtype=torch.float64,
)
VALUES = torch.cat([SIZES, torch.tensor([torch.nan]), -SIZES, torch.tensor([torch.nan])])


def codes_of(table):
    return table.view(torch.uint8).cpu()


def decoded(table):
    return VALUES[codes_of(table).long()]


def neighbours(values):
    """The sizes that the format has next below and above theirs, or else its largest."""
    sizes = values.abs().clamp(max=448).contiguous()
    below = SIZES[torch.searchsorted(SIZES, sizes, right=True) - 1]
    return below, SIZES[torch.searchsorted(SIZES, sizes)]


def stored(values, device, **options):
    """What a table of zeros holds after a step of exactly these values."""
    bags = EmbeddingBags([Table(*values.shape, dtype=FP8)], device=device)
    bags.weights[0].zero_()
    optimizer, ids = optim.SGD(bags, lr=1, **options), torch.arange(len(values) + 1, device=device)
    bags(ids[:-1], ids).backward(-values.float().to(device))
    optimizer.step()
    return bags.weights[0]


@pytest.mark.parametrize("dim", [1, 12, 37, 64, 256])
def test_every_code_is_read_exactly(device, dim):
    rows = -(-256 // dim)
    bags = EmbeddingBags([Table(rows, dim, dtype=FP8)], device=device)
    bags.weights[0].view(torch.uint8).copy_(torch.arange(rows * dim).view(rows, dim) % 256)
    ids = torch.arange(rows + 1, device=device)
    output = bags(ids[:-1], ids).detach().cpu().double()
    torch.testing.assert_close(output, decoded(bags.weights[0]), rtol=0, atol=0, equal_nan=True)


def test_rounding_to_nearest_takes_ties_to_even_and_saturates(device):
    ties, codes = (SIZES[:-1] + SIZES[1:]) / 2, torch.arange(126)
    beyond = torch.tensor([464, 1e9, torch.inf]).repeat(42)
    sizes = torch.stack([SIZES[1:], ties * 0.9999, ties * 1.0001, ties, beyond])
    expected = torch.stack([codes + 1, codes, codes + 1, codes + codes % 2, 0 * codes + 126])
    values = torch.cat([sizes, -sizes, torch.full((1, 126), torch.nan)])
    expected = torch.cat([SIZES[expected], -SIZES[expected], values[-1:]])
    got = decoded(stored(values, device, stochastic_rounding=False))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_rounding_at_random_picks_a_neighbour_without_bias(device):
    wanted = torch.tensor([1e-4, -0.003, 0.0151, 0.017, 1.0, -1.01, 1.99, 440, 470, -1e9]).double()
    got = decoded(stored(wanted.repeat_interleave(32)[:, None].expand(-1, 128), device))
    got, (below, above) = got.view(len(wanted), -1), neighbours(wanted)
    assert ((got.abs() == below[:, None]) | (got.abs() == above[:, None])).all()
    deviation = ((wanted.abs() - below) * (above - wanted.abs())).clamp(min=0).sqrt() / 64
    assert ((got.mean(1) - wanted.clamp(-448, 448)).abs() <= 4 * deviation).all()


def test_steps_follow_the_rule_with_states_in_fp32(device):
    tables = [Table(9, 5, dtype=FP8), Table(40, 64, dtype=FP8), Table(6, 300, dtype=FP8)]
    bags = EmbeddingBags(tables, "mean", device)
    optimizer = optim.RowwiseAdagrad(bags, lr=0.5)
    states = [{"momentum1": torch.zeros(table.rows).double()} for table in tables]
    for step in (1, 2):
        before = [decoded(table).requires_grad_() for table in bags.weights]
        ids, offsets = oracle.random_batch(bags, 6, 5)
        scales = torch.rand(len(ids), device=device, requires_grad=True)
        own_scales = oracle.as_float64(scales).requires_grad_()
        output = bags(ids, offsets, scales)
        expected, _ = oracle.lookup(bags, before, ids, offsets, own_scales)
        oracle.assert_stored_as(output, expected.detach())
        gradient = torch.randn(output.shape)
        output.backward(gradient.to(device))
        expected.backward(gradient.double())
        oracle.assert_stored_as(scales.grad, own_scales.grad)
        optimizer.step()
        optimizer.zero_grad()
        for index, (old, state) in enumerate(zip(before, states, strict=True)):
            exact = oracle.rowwise_adagrad(old.detach(), old.grad, state, step, lr=0.5)
            got, (below, above) = decoded(bags.weights[index]), neighbours(exact)
            assert ((got.abs() == below) | (got.abs() == above)).all() and (got * exact >= 0).all()
            oracle.assert_stored_as(optimizer.table_state(index)["momentum1"], state["momentum1"])


def test_a_sweep_reads_and_writes_them(device):
    bags = EmbeddingBags([Table(5, 22, dtype=FP8)], device=device)
    before = decoded(bags.weights[0])
    optimizer = optim.EMARowwiseAdagrad(bags, step_ema=1, step_ema_coef=1)
    bags(torch.tensor([0], device=device), torch.tensor([0, 1], device=device))
    assert torch.equal(decoded(bags.weights[0]), before[:, :11].repeat(1, 2))
    assert optimizer.step_count == 0


def train(bags, optimizer, steps):
    for step in steps:
        ids = torch.randint(30, (24,), generator=torch.Generator().manual_seed(step))
        bags(ids.view(8, 3).to(bags.device)).sin().sum().backward()
        torch.nn.utils.clip_grad_norm_(bags.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def all_rows(bags):
    with torch.no_grad():
        return bags(torch.arange(30, device=bags.device)[:, None])


@pytest.mark.parametrize(
    "table",
    [
        Table(30, 7, dtype=FP8),
        HostTable(30, 7, dtype=FP8, cache_rows=4),
        VirtualTable(7, dtype=FP8),
    ],
    ids=lambda table: type(table).__name__,
)
def test_a_resumed_run_has_the_same_bits(hardware, table):
    bags, resumed = (EmbeddingBags([table], device=hardware) for _ in range(2))
    optimizer, other = (optim.RowwiseAdagrad(each, lr=0.1) for each in (bags, resumed))
    first = all_rows(bags)
    assert 0.8 < first.std() < 1.2
    train(bags, optimizer, range(3))
    resumed.load_state_dict(copy.deepcopy(bags.state_dict()))
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(bags, optimizer, range(3, 6))
    train(resumed, other, range(3, 6))
    assert torch.equal(all_rows(resumed), all_rows(bags)) and not all_rows(bags).equal(first)
    for twin in (copy.deepcopy(bags), pickle.loads(pickle.dumps(bags))):
        assert torch.equal(all_rows(twin), all_rows(bags))


def test_a_module_converts_to_fp8_and_on_to_a_quantized_one():
    bags = EmbeddingBags([Table(30, 8)])
    expected = bags.weights[0].to(FP8).float()
    assert bags.to(FP8).tables[0].dtype is FP8
    assert torch.equal(all_rows(bags), expected)
    assert torch.equal(all_rows(quantize(bags, "fp16")).float(), expected)


def test_a_gradient_is_never_rounded_to_fp8():
    bags, ids = EmbeddingBags([Table(30, 8, "item", FP8)]), torch.tensor([[1]])
    with pytest.raises(RuntimeError, match=r"'item' is fp8.* only a fused optimizer"):
        bags(ids).sum().backward()
    optimizer = optim.SGD(bags)
    (1e-6 * bags(ids)).sum().backward()
    assert torch.equal(bags.weight.item.grad.to_dense()[1], torch.full((8,), 1e-6))
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match=r"'item' is fp8.* tied head"):
        (bags(ids) @ bags.weight.item.float().T).sum().backward()


def test_a_virtual_table_takes_initialisers():
    bags = EmbeddingBags([VirtualTable(64, "item", dtype=FP8)])
    torch.nn.init.uniform_(bags.weight.item, 1, 2)
    bags.weight.item.data.mul_(4)
    assert all_rows(bags).unique().tolist() == [4 + half / 2 for half in range(9)]
