import torch

from kernelgen import EmbeddingBags, Table, optim, spec
from tests.embedding import oracle
from tests.embedding.test_run_kernels import MIXED, Recorded
from tests.embedding.test_sort import check_sort, check_sort_with_cuts
from tests.embedding.test_uneven_bags import check_lengths


@spec.optimizer
class CountVisits:
    """Its row state needs no sum over the row, so nothing else makes a row's lanes meet."""

    lr: float = 0.25
    visits: spec.PerRow

    def update(self, w, g):
        self.visits += 1
        return w - self.lr * g / self.visits


def count_visits(w, g, state, t):
    state["visits"] = state["visits"] + 1
    return w - 0.25 * g / state["visits"][:, None]


def check_steps(bags, optimizer, rule, batch, length):
    for step in (1, 2):
        batches = [oracle.random_batch(bags, batch, length)]
        oracle.check_step(bags, optimizer, rule, step, batches, 2e-4)
    assert optimizer.step_count == 2


def exercise(device):
    check_sort(device, 4200, 20)
    check_sort_with_cuts(device, (8200, 30), (400, 1000))
    check_lengths(device, "mean", (8,), [[1030, 2, 1100] + [3] * 100])
    check_lengths(device, "none", (64,), [[90, 2]])
    Recorded([*MIXED, (3, 301, 90)], "scaled").check_squares(device)

    for dims in ((8, 4), (64, 136), (3, 301)):  # a wide row of odd width ends the gradient
        tables = [Table(rows, dim, dtype=torch.float16) for rows in (3, 200) for dim in dims]
        bags = EmbeddingBags(tables, "mean", device)
        check_steps(bags, optim.RowwiseAdagrad(bags), oracle.rowwise_adagrad, 12, 40)

    bags = EmbeddingBags([Table(2, 8), Table(9, 16)], device=device)
    check_steps(bags, optim.from_spec(CountVisits)(bags), count_visits, 16, 350)

    bags = EmbeddingBags([Table(4, 4), Table(4, 8)], device=device)  # Adam reads the step count
    check_steps(bags, optim.Adam(bags), oracle.adam, 2, 4)
