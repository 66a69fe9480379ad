"""What the Ascend embedding kernels do their own way. tests/embedding covers the rest."""

import math
from unittest.mock import patch

import pytest
import torch

from kernelgen import EmbeddingBags, Table, optim, spec
from kernelgen.runtime import ascend
from tests.ascend import interpreter, lowering, simulated
from tests.embedding import oracle

pytestmark = pytest.mark.parametrize("device", simulated.DEVICES, indirect=True)


def uniform_terms(m, a, b, n, t):
    """Each loses most of its digits, or all of them, if it is computed in fp32."""
    return [
        1 - a,
        1 - a**t,
        (a * b - 1) / (a - 1),
        1 - m.sqrt(a),
        m.log(a),
        m.exp(a - 1) - 1,
        1 / b - a,
        m.floor(a * n) % 7,
        (n + t) // 3 % 5,
        (a - 1) // 1e-3,
        m.where((a < 1) & (b != 1) & (a <= b) | (a == 1), m.abs(a - b), -1),
        m.maximum(a, b) - m.minimum(a, 1),
        (-a - 1) ** t,
        m.where(m.minimum(math.inf * a, 1e300 * b) > 1e38, 2, 3),
    ]


class Exact:
    sqrt, log, exp, floor, abs, minimum, maximum = (
        *(math.sqrt, math.log, math.exp, math.floor),
        *(abs, min, max),
    )

    @staticmethod
    def where(condition, if_true, if_false):
        return if_true if condition else if_false


@spec.optimizer
class Uniforms:
    """Writes into each row the term that its `which` names."""

    a: float = 1 - 3e-8
    b: float = 1 + 7e-7
    n: int = 2**33 + 5
    which: spec.PerRow = spec.stored_as("int64")

    def update(self, w, g):
        terms = uniform_terms(spec, self.a, self.b, self.n, spec.step)
        for index, term in enumerate(terms):
            w = spec.where(self.which == index, term, w)
        return w


def test_uniform_values_keep_their_digits_without_fp64(device):
    count = len(uniform_terms(Exact, 0.5, 0.5, 1, 1))
    bags = EmbeddingBags([Table(count, 1)], device=device)
    optimizer = optim.from_spec(Uniforms)(bags)
    offsets = torch.arange(count + 1, device=device)
    optimizer.table_state(0)["which"].copy_(offsets[:-1])
    for step in (1, 2, 3):
        bags(offsets[:-1], offsets).sum().backward()
        optimizer.step()
        expected = uniform_terms(Exact, 1 - 3e-8, 1 + 7e-7, 2**33 + 5, step)
        assert bags.weights[0].flatten().tolist() == pytest.approx(expected, rel=2e-6, abs=0)
    for launch in {each for each in interpreter.launches if each.kernel == "plan_update"}:
        for chip in lowering.CHIPS:
            lowering.lower(launch, chip)


def trained(device, ids, gradient):
    """Every id is a bag of its own."""
    bags = EmbeddingBags([Table(400, 20, dtype=torch.float16)], device=device)
    bags.weights[0].fill_(0.5)
    optimizer = optim.RowwiseAdagrad(bags, lr=0.1, seed=3)
    bags(ids.to(device), torch.arange(len(ids) + 1, device=device)).backward(gradient.to(device))
    optimizer.step()
    return torch.cat([bags.weights[0], optimizer.table_state(0)["momentum1"][:, None]], 1).cpu()


def test_a_rows_bits_depend_on_neither_the_cores_nor_other_rows(device):
    ids = torch.tensor([200, 201, 202]).repeat_interleave(torch.tensor([7, 29, 300]))
    gradient = torch.randn(len(ids), 20)
    alone = trained(device, ids, gradient)[200:203]
    assert (alone[:, :20] != 0.5).any(1).all()
    others = torch.randint(200, (245,))  # they shift those runs across windows and tasks
    crowded = torch.cat([others, ids]), torch.cat([torch.randn(245, 20), gradient])
    everyone = trained(device, *crowded)
    assert torch.equal(everyone[200:203], alone)
    with patch.object(ascend, "core_count", lambda device: 1):
        assert torch.equal(trained(device, *crowded), everyone)


def test_an_infinite_row_reaches_only_its_own_bags(device):
    bags = EmbeddingBags([Table(5, 3, padding_id=4)], device=device)
    bags.weights[0].copy_(torch.tensor([[math.inf], [1.0], [2.0], [math.nan], [5.0]]))
    indices, offsets = torch.tensor([1, 2, 3, 4, 2, 0, 1]), torch.tensor([0, 2, 3, 5, 7, 7])
    output = bags(indices.to(device), offsets.to(device))[:, 0].cpu()
    expected = torch.tensor([3, math.nan, 2, math.inf, 0])
    torch.testing.assert_close(output.detach(), expected, equal_nan=True)


def test_more_tables_than_fit_in_a_tile(device):
    bags = EmbeddingBags([Table(3, 1 + index % 3) for index in range(35)], device=device)
    batches = [oracle.random_batch(bags, 1, 2)]
    oracle.check_step(bags, optim.SGD(bags, lr=0.25), oracle.RULES["SGD"], 1, batches, lr=0.25)
