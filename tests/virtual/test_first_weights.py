"""First weights against their definition."""

import torch

from kernelgen import EmbeddingBags, HostTable
from kernelgen.genscript.backends import CPU
from kernelgen.genscript.operators.virtual import OPERATOR, Caching
from kernelgen.runtime.loader import load, load_for

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, -(2**32)]


def split_mix(seed, value):
    x = (seed + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_first_weights_have_the_same_bits_on_every_backend(device, backend):
    if backend not in OPERATOR.backends:  # its cache is kept on the host
        backend, device = CPU, "cpu"
    draw, ids = load_for(Caching(), backend).draw, torch.tensor(EXTREMES, device=device)
    bits = [[split_mix(split_mix(-5, id_), column) for column in range(19)] for id_ in EXTREMES]
    bell = [[sum(b >> s & 0xFFFF for s in (0, 16, 32, 48)) - 131070 for b in row] for row in bits]
    flat = [[(b >> 40 | 1) / 2**23 - 1 for b in row] for row in bits]
    expected = torch.tensor(bell).float() * torch.tensor(3**0.5 / 65536)
    assert torch.equal(draw(ids, 19, -5, 0.0, 1.0, False).cpu(), expected)
    expected = (torch.tensor(flat, dtype=torch.float64) * 0.75 + 2).float()
    assert torch.equal(draw(ids, 19, -5, 2.0, 0.75, True).cpu(), expected)


def test_first_weights_of_consecutive_ids_are_standard_and_unrelated(hardware):
    rows = load(Caching(), hardware).draw(
        torch.arange(40000, device=hardware), 8, 1, 0.0, 1.0, False
    )
    neighbours = torch.cat([rows[1:], rows[:-1]], dim=1).cpu()
    assert rows.mean().abs() < 0.01
    torch.testing.assert_close(neighbours.T.cov(), torch.eye(16), atol=0.03, rtol=0)


def test_a_large_host_table_is_normal_and_follows_the_seed(hardware, monkeypatch):
    monkeypatch.setattr("kernelgen.virtual.normal._PIECE", 1024)

    def weights(seed):
        torch.manual_seed(seed)
        return EmbeddingBags([HostTable(100_003, 13)], device=hardware).weights[0].view(-1)

    values = weights(1)
    assert torch.equal(values, weights(1)) and (values != weights(2)).float().mean() > 0.999
    quantiles = torch.special.ndtr(values.double().sort().values)
    assert (quantiles - torch.linspace(0, 1, len(values))).abs().max() < 0.002
    for lag in (1, 512, 1024):
        assert (values[lag:] * values[:-lag]).mean().abs() < 0.005
