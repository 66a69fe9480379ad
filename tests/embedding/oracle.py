"""The mathematics in plain float64, written without any of the package's code."""

import torch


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


def sgd(w, g, state, t, lr=0.01):
    return w - lr * g


def adagrad(w, g, state, t, lr=0.01, eps=1e-8):
    state["momentum1"] = state["momentum1"] + g**2
    return w - lr * g / (state["momentum1"].sqrt() + eps)


def rowwise_adagrad(w, g, state, t, lr=0.01, eps=1e-8):
    state["momentum1"] = state["momentum1"] + (g**2).mean(1)
    return w - lr * g / (state["momentum1"].sqrt()[:, None] + eps)


def adam(w, g, state, t, lr=0.01, eps=1e-8, beta1=0.9, beta2=0.999, weight_decay=0.0):
    state["momentum1"] = beta1 * state["momentum1"] + (1 - beta1) * g
    state["momentum2"] = beta2 * state["momentum2"] + (1 - beta2) * g**2
    first, second = state["momentum1"] / (1 - beta1**t), state["momentum2"] / (1 - beta2**t)
    return w - lr * (first / (second.sqrt() + eps) + weight_decay * w)


RULES = {"SGD": sgd, "Adagrad": adagrad, "RowwiseAdagrad": rowwise_adagrad, "Adam": adam}


def as_float64(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def assert_stored_as(actual, expected, tolerance=2e-5):
    """Equal but for fp32 arithmetic, and one unit in the last place of a 16-bit type."""
    unit = torch.finfo(actual.dtype).eps if actual.element_size() == 2 else 0
    torch.testing.assert_close(as_float64(actual), expected, rtol=unit + tolerance, atol=tolerance)


def check_step(bags, optimizer, rule, step, batches, tolerance=2e-5, **settings):
    """Train on `batches`, and compare outputs, weights and states with one step of `rule`."""
    weights = [as_float64(table).requires_grad_() for table in bags.weights]
    states = [
        {name: as_float64(values) for name, values in optimizer.table_state(index).items()}
        for index in range(len(weights))
    ]
    touched = [torch.zeros(len(table), dtype=torch.bool) for table in weights]
    for batch in batches:
        output = bags(*batch)
        expected, rows = lookup(bags, weights, *batch)
        assert_stored_as(output, expected.detach(), tolerance)
        gradient = torch.randn(output.shape).to(output.dtype)
        output.backward(gradient.to(output.device))
        expected.backward(gradient.double())
        touched = [old | new for old, new in zip(touched, rows, strict=True)]
    optimizer.step()
    optimizer.zero_grad()
    for index, (table, state, rows) in enumerate(zip(weights, states, touched, strict=True)):
        expected, part = table.detach().clone(), {name: each[rows] for name, each in state.items()}
        expected[rows] = rule(expected[rows], table.grad[rows], part, step, **settings)
        assert_stored_as(bags.weights[index], expected, tolerance)
        assert torch.equal(as_float64(bags.weights[index])[~rows], expected[~rows])
        for name, actual in optimizer.table_state(index).items():
            state[name][rows] = part[name]
            assert_stored_as(actual, state[name], tolerance)
