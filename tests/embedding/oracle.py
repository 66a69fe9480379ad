"""The mathematics in plain float64, written without any of the package's code."""

import torch

from tests.embedding.rules import RULES as RULES
from tests.embedding.rules import adagrad as adagrad
from tests.embedding.rules import adam as adam
from tests.embedding.rules import rowwise_adagrad as rowwise_adagrad
from tests.embedding.rules import sgd as sgd


def random_batch(bags, batch, max_length, dtype=torch.int64):
    """Ids drawn towards the low rows, so that many repeat. Some bags are empty."""
    lengths = torch.randint(0, max_length + 1, (len(bags.feature_tables), batch))
    ids = [
        (torch.rand(int(count)) ** 3 * bags.tables[table].rows).long()
        for table, count in zip(bags.feature_tables, lengths.sum(1), strict=True)
    ]
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    return torch.cat(ids).to(bags.device, dtype), offsets.to(bags.device, dtype)


def lookup(bags, weights, indices, offsets, sample_weights=None):
    """The output, differentiable in `weights`, and the rows of each table that it touched."""
    indices, offsets = indices.cpu().long(), offsets.tolist()
    batch = (len(offsets) - 1) // len(bags.feature_tables)
    scales = torch.ones(len(indices)) if sample_weights is None else sample_weights.cpu()
    touched = [torch.zeros(len(table), dtype=torch.bool) for table in weights]
    features = []
    for feature, table in enumerate(bags.feature_tables):
        pooled = []
        for bag in range(feature * batch, (feature + 1) * batch):
            part = slice(offsets[bag], offsets[bag + 1])
            ids, padding = indices[part], bags.tables[table].padding_id
            present = (ids >= 0) & (ids < len(weights[table]))
            present &= padding is None or ids != padding
            touched[table][ids[present]] = True
            rows = weights[table][ids * present] * (scales[part].double() * present)[:, None]
            pooled.append(rows if bags.pooling == "none" else _pool(rows[present], bags.pooling))
        features.append(torch.cat(pooled))
    return torch.cat(features, dim=0 if bags.pooling == "none" else 1), touched


def _pool(rows, pooling):
    if pooling == "max" and len(rows):
        return rows.max(0, keepdim=True).values
    return rows.sum(0, keepdim=True) / (max(len(rows), 1) if pooling == "mean" else 1)


def as_float64(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def assert_stored_as(actual, expected, tolerance=2e-5):
    """Equal but for fp32 arithmetic, and one unit in the last place of a 16-bit type."""
    unit = torch.finfo(actual.dtype).eps if actual.element_size() == 2 else 0
    torch.testing.assert_close(as_float64(actual), expected, rtol=unit + tolerance, atol=tolerance)


def check_step(
    bags,
    optimizer,
    rule,
    step,
    batches,
    tolerance=2e-5,
    max_gradient=None,
    per_table=(),
    **settings,
):
    """Train on `batches`, and compare outputs, weights and states with one step of `rule`."""
    stored = [as_float64(table) for table in bags.weights]
    states = [
        {name: as_float64(values) for name, values in optimizer.table_state(index).items()}
        for index in range(len(stored))
    ]
    numbers = [settings | dict(per_table).get(index, {}) for index in range(len(stored))]
    read = []
    for table, state, own in zip(stored, states, numbers, strict=True):
        if hasattr(rule, "sweep"):
            rule.sweep(table, state, step, **own)
        scale = rule.read_scale(state, step, **own)[:, None] if hasattr(rule, "read_scale") else 1
        read.append((table * scale).requires_grad_())

    touched = [torch.zeros(len(table), dtype=torch.bool) for table in stored]
    for batch in batches:
        output = bags(*batch)
        expected, rows = lookup(bags, read, *batch)
        assert_stored_as(output, expected.detach(), tolerance)
        gradient = torch.randn(output.shape).to(output.dtype)
        output.backward(gradient.to(output.device))
        limit = max_gradient or torch.inf
        expected.backward(gradient.double().clamp(-limit, limit))
        touched = [old | new for old, new in zip(touched, rows, strict=True)]
    optimizer.step()
    optimizer.zero_grad()

    for index, (table, state, rows) in enumerate(zip(stored, states, touched, strict=True)):
        part = {name: each[rows] if each.ndim else each for name, each in state.items()}
        table[rows] = rule(table[rows], read[index].grad[rows], part, step, **numbers[index])
        assert_stored_as(bags.weights[index], table, tolerance)
        if not hasattr(rule, "sweep"):
            assert torch.equal(as_float64(bags.weights[index])[~rows], table[~rows])
        for name, actual in optimizer.table_state(index).items():
            if actual.ndim:
                state[name][rows] = part[name]
            assert_stored_as(actual, state[name], tolerance)
