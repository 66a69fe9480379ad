"""One small model, with fused tables or with torch's own, so that a habit can be run on both."""

import torch
from torch import nn

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, fbgemm, optim
from tests.contracts.subjects import generator_for, training_adapter

ROWS, DIM, SAMPLES, BAG, NAMES, LR = 24, 8, 4, 3, ("a", "b"), 0.25

TABLES = {
    "plain": lambda name: Table(ROWS, DIM, name),
    "host": lambda name: HostTable(ROWS, DIM, name, cache_rows=4),
    "virtual": lambda name: VirtualTable(DIM, name, cache_rows=4),
}
# An update by SGD shows any wrong factor. One by Adagrad shows a gradient that came in two parts.
RULES = {"SGD": {"lr": LR}, "Adagrad": {"lr": LR, "eps": 0.1}}


class Run:
    """`fused` trains the tables, and `dense` the head."""

    def __init__(self, device, rule="SGD", **options):
        generator = generator_for(0)
        self.device, self.first_rows = device, torch.randn(2, ROWS, DIM, generator=generator)
        self.head = nn.Linear(2 * DIM, 3, bias=False, device=device)
        self.head.weight.detach().copy_(torch.randn(3, 2 * DIM, generator=generator) / 4)
        self.bags, self.fused = self.build(rule, **options)
        self.model = nn.ModuleDict({"bags": self.bags, "head": self.head})
        self.dense = torch.optim.SGD(self.head.parameters(), lr=LR / 8)

    @property
    def tables(self):
        return list(self.bags.parameters())

    def ids(self, seed):
        """They repeat within a batch and between batches, and never name the last rows."""
        ids = torch.randint(ROWS - 8, (2, SAMPLES, BAG), generator=generator_for(seed))
        return ids.to(self.device)

    def look_up(self, ids, weights=None):
        offsets = torch.arange(0, ids.numel() + 1, BAG, device=self.device)
        return self.bags(ids.flatten(), offsets, None if weights is None else weights.flatten())

    def loss(self, seed, weights=None):
        return self.head(self.look_up(self.ids(seed), weights)).sin().sum()

    def step(self):
        for optimizer in self.fused, self.dense:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, seeds):
        for seed in seeds:
            self.loss(seed).backward()
            self.step()

    def optimizer_of_everything(self, rule=torch.optim.SGD):
        """It is given the fused tables too, and must pass over them."""
        return rule(self.model.parameters(), lr=LR / 8)

    def combined(self):
        return optim.Combined(self.fused, self.dense)

    @torch.no_grad()
    def rows(self):
        """As a lookup reads them, which is the same call for every kind of table."""
        ids = torch.arange(ROWS, device=self.device).repeat(2)
        rows = self.bags(ids, torch.arange(2 * ROWS + 1, device=self.device))
        return rows.view(ROWS, 2, DIM).transpose(0, 1).cpu()

    def assert_no_row_changed(self):
        assert torch.equal(self.rows(), self.first_rows)


class Ours(Run):
    def build(self, rule, table="plain", **options):
        bags = EmbeddingBags([TABLES[table](name) for name in NAMES], device=self.device)
        fused = getattr(optim, rule)(bags, **RULES[rule], **options)
        for index, rows in enumerate(self.first_rows):
            if table == "virtual":
                bags.virtual_table(index).write(torch.arange(ROWS), rows)
            else:
                bags.weights[index].copy_(rows)
        return bags, fused


class Adapter(Run):
    def build(self, rule, **options):
        options |= {"optimizer": fbgemm.OptimType.EXACT_SGD, "learning_rate": LR}
        adapter = training_adapter(self.device, [(ROWS, DIM)] * 2, **options)
        for weights, rows in zip(adapter.split_embedding_weights(), self.first_rows, strict=True):
            weights.copy_(rows)
        return adapter, adapter.fused


class Twin(Run):
    def build(self, rule):
        new = nn.EmbeddingBag.from_pretrained
        bags = nn.ModuleList(new(rows.clone(), False, mode="sum") for rows in self.first_rows)
        return bags.to(self.device), getattr(torch.optim, rule)(bags.parameters(), **RULES[rule])

    def look_up(self, ids, weights=None):
        parts = zip(self.bags, ids, [None, None] if weights is None else weights, strict=True)
        return torch.cat([bag(own, per_sample_weights=each) for bag, own, each in parts], dim=1)

    def optimizer_of_everything(self, rule=torch.optim.SGD):
        return rule(self.head.parameters(), lr=LR / 8)

    def combined(self):
        return torch.optim.SGD([*self.fused.param_groups, *self.dense.param_groups])

    def rows(self):
        return torch.stack(self.tables).detach().cpu()


def assert_close(found, expected):
    """For each element. The smallest updates in these tests are a hundred times as large."""
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, check_device=False)


def assert_alike(ours, twin):
    assert not torch.equal(twin.rows(), twin.first_rows), "the habit trained nothing"
    assert_close(ours.rows(), twin.rows())
    assert_close(ours.head.weight, twin.head.weight)


def assert_like_torch(habit, device, table="plain", rule="SGD"):
    """The habit leaves the same weights, and returns the same values."""
    ours, twin = Ours(device, rule, table=table), Twin(device, rule)
    expected = habit(twin)
    assert_close(habit(ours), expected)
    assert_alike(ours, twin)
