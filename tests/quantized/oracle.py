"""The row layouts and the pooling, stated plainly in float64."""

import itertools
import struct

import torch

PLAIN = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def codes_of(data, bits, dim):
    number = int.from_bytes(data, "little")
    return [number >> column * bits & (1 << bits) - 1 for column in range(dim)]


def minifloat(code, bits, exponent_bits, bias):
    sign, size = divmod(code, 2 ** (bits - 1))
    unit = 2 ** (bits - 1 - exponent_bits)
    exponent, fraction = divmod(size, unit)
    return (-1) ** sign * 2.0 ** (max(exponent, 1) - bias) * (fraction / unit + (exponent > 0))


def row_values(data, name, dim):
    if name in PLAIN:
        return torch.frombuffer(bytearray(data), dtype=PLAIN[name]).tolist()
    if name.startswith("int"):
        scale, bias = struct.unpack("<ee", data[:4])
        return [scale * code + bias for code in codes_of(data[4:], int(name[3:]), dim)]
    bits, exponent_bits, bias = (int(part.lstrip("fpeb")) for part in name.split("_"))
    return [minifloat(code, bits, exponent_bits, bias) for code in codes_of(data, bits, dim)]


def tables_of(module):
    parts = zip(module.weights, module.formats, module.tables, strict=True)
    return [
        torch.tensor(
            [row_values(bytes(row), each.name, table.dim) for row in rows.tolist()],
            dtype=torch.float64,
        )
        for rows, each, table in parts
    ]


def fill(module):
    """Every code at random, under headers and plain values of ordinary size."""
    for rows, each, table in zip(module.weights, module.formats, module.tables, strict=True):
        rows.copy_(torch.randint(256, rows.shape, dtype=torch.uint8))
        if each.name in PLAIN:
            rows.copy_(torch.randn(table.rows, table.dim).to(PLAIN[each.name]).view(torch.uint8))
        elif each.header_bytes:
            header = torch.randn(table.rows, 2) * torch.tensor([2.0**-each.bits, 1])
            rows[:, :4] = header.half().view(torch.uint8)
    return module


def lookup(module, indices, offsets, sample_weights=None):
    """Ids that are out of range are left out."""
    tables, options = tables_of(module), module.options
    features, ids = options.feature_tables, indices.tolist()
    scales = [1.0] * len(ids) if sample_weights is None else sample_weights.tolist()
    batch = (len(offsets) - 1) // len(features)
    pooled, unpooled = [[] for _ in features], []
    for bag, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        values, table = tables[features[bag // batch]], module.tables[features[bag // batch]]
        remapping = module.remappings.get(table.name, torch.arange(table.rows)).tolist()
        zeros, size = torch.zeros(table.dim, dtype=torch.float64), 0
        for at in range(start, end):
            counts = 0 <= ids[at] < len(remapping) and ids[at] != table.padding_id
            row = remapping[ids[at]] if counts else -1
            unpooled.append(zeros if row < 0 else values[row] * scales[at])
            size += counts
        divisor = max(size, 1) if options.pooling == "mean" else 1
        pooled[bag // batch].append(sum(unpooled[start:end], zeros) / divisor)
    if options.pooling == "none":
        return torch.stack(unpooled)
    return torch.cat([torch.stack(bags) for bags in pooled], dim=1)


def sample(id_counts, batch, device, longest=7, low=0):
    lengths = torch.randint(longest + 1, (len(id_counts), batch))
    ids = [
        torch.randint(low, n, (int(own.sum()),)) for n, own in zip(id_counts, lengths, strict=True)
    ]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.flatten().cumsum(0)])
    return torch.cat(ids).to(device), offsets.to(device)


def assert_matches(module, *inputs):
    output, expected = module(*inputs), lookup(module, *inputs)
    module.check()
    assert output.dtype == module.options.output_dtype
    rounding, noise = torch.finfo(output.dtype).eps, 1e-6 * float(expected.abs().max())
    torch.testing.assert_close(output.cpu().double(), expected, rtol=rounding, atol=noise)
