"""Keyed lookups against the module that they were made from, on every backend."""

import copy

import pytest
import torch

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable
from kernelgen.quantized import FORMATS, Minifloat, Scaled, ServingBags, quantize
from kernelgen.quantized.encoding import decode, encode
from kernelgen.quantized.serving import engine
from tests.serving.rig import EDGE_IDS, Model, changes, on_cpu, one_each, random_ids


def exact_in(row_format, rows, dim):
    """Rows that quantizing hardly changes, so that an error in a lookup stands out."""
    weights = decode(encode(torch.randn(rows, dim), row_format), row_format, dim)
    return weights, decode(encode(weights, row_format), row_format, dim)


def assert_serves(device, row_format, dims, pooling, longest=7, batch=9, **table_options):
    """Half of the ids have no row, and some of the rows are in the log."""
    row_format, rows = FORMATS.get(row_format, row_format), 40
    ids = torch.cat([torch.tensor(EDGE_IDS), random_ids(2 * rows - len(EDGE_IDS))])
    ids = ids[torch.randperm(len(ids))]
    lengths = torch.randint(longest + 1, (len(dims) * batch,))
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    indices = ids[torch.randint(len(ids), (int(offsets[-1]),))]
    inputs = [indices, offsets, torch.rand(len(indices))]
    with on_cpu():
        dtype = getattr(torch, row_format.dtype.torch_name) if row_format.kind == "plain" else None
        tables = [VirtualTable(dim, dtype=dtype or torch.float32, **table_options) for dim in dims]
        bags, base, later = EmbeddingBags(tables, pooling).eval(), {}, {}
        served = quantize(bags, row_format, device)
        for index, dim in enumerate(dims):
            given, stored = exact_in(row_format, rows + 20, dim)
            base[index] = changes(ids[:rows], given[:rows])
            later[index] = changes(ids[rows - 10 : rows + 10], given[rows:], deleted=ids[:5])
            bags.virtual_table(index).write(ids[:rows], stored[:rows])
            later[index].stored = stored[rows:]
        expected = [bags(*inputs).detach()]
        for index, change in later.items():
            bags.virtual_table(index).write(change.written.ids, change.stored)
            bags.virtual_table(index).erase(change.deleted)
        expected.append(bags(*inputs).detach())
    for change, since, wanted in zip((base, later), (None, "a"), expected, strict=True):
        served.apply(change, since=since, until="a")
        found = served(*(each.to(device) for each in inputs))
        served.check()
        torch.testing.assert_close(found.cpu(), wanted, rtol=1e-5, atol=2e-6 * (longest + 3))


@pytest.mark.parametrize("name", ["int8", "int4", "fp16"])
def test_it_answers_as_its_source_does(device, name):
    assert_serves(device, name, [13, 64, 1], "mean", padding_id=-(2**63))


@pytest.mark.parametrize(
    "row_format", ["int2", "fp8", "bf16", "fp32", Scaled(1), Minifloat(4, 2, 1)], ids=str
)
def test_every_other_format(hardware, row_format):
    assert_serves(hardware, row_format, [13, 200], "sum", init_range=(-0.5, 2))


def test_a_row_for_each_id(device):
    assert_serves(device, "int8", [24, 24], "none", padding_id=0, init_range=(0, 1))


@pytest.mark.parametrize("dim", [700, 701])
def test_wide_rows(device, dim):
    assert_serves(device, "int8", [dim], "sum", batch=3)


@pytest.mark.parametrize("dim", [16, 130])
@pytest.mark.parametrize("longest, batch", [(20_000, 3), (20, 20_000)])
def test_long_bags_and_large_batches(hardware, dim, longest, batch):
    assert_serves(hardware, "int8", [dim], "mean", longest, batch, padding_id=-1)


def test_a_module_sees_only_its_own_commit(device, tmp_path):
    model = Model(120, device=device, path=tmp_path / "rows")
    readers = []
    for _ in range(4):
        readers.append((ServingBags(tmp_path / "rows", device), dict(model.rows)))
        model.step(new=10)
    assert model.served.engine.image.state.chained[0] > 40
    assert all(model.is_served_by(reader, rows) for reader, rows in readers)
    assert all(each.refresh() == "4" and model.is_served_by(each) for each, _ in readers[1:3])


@pytest.mark.parametrize("mirrored", [False, True])
def test_dense_host_and_virtual_tables_together(hardware, monkeypatch, mirrored):
    if mirrored:
        monkeypatch.setattr(engine, "needs_mirror", lambda device: True)
    tables = [Table(30, 13, "a", padding_id=2), VirtualTable(8, "b"), HostTable(20, 8, "c")]
    bags = EmbeddingBags(tables, "mean", feature_tables=[1, 0, 2, 1]).eval()
    bags.virtual_table("b").write([3, 4], torch.randn(2, 8))
    keep = torch.arange(30) % 3 > 0
    served = quantize(bags, {}, hardware, keep={"a": keep}, row_alignment=24)
    bags.weights[0][~keep] = 0
    inputs = torch.randint(20, (60,), dtype=torch.int32), torch.arange(21, dtype=torch.int32) * 3
    for since in (None, "x", "x"):
        change = changes([3, 4, 5])
        served.apply({"b": change}, since=since, until="x")
        bags.virtual_table("b").write(change.written.ids, change.written.weights)
        for each in (served, copy.deepcopy(served).cpu().to(hardware)):
            found = each(*(x.to(hardware) for x in inputs))
            torch.testing.assert_close(found.cpu(), bags(*inputs).detach())
    with pytest.raises(IndexError, match="'a'"):
        served(*one_each([7, 30, 0, 7], hardware))
        served.check()


def test_a_device_copies_only_what_has_changed(hardware, monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "needs_mirror", lambda device: True)
    model = Model(path=tmp_path / "rows")
    reader = ServingBags(tmp_path / "rows", hardware)
    mirror = reader.engine.view.mirror
    for steps in (1, 3, 0):
        for _ in range(steps):
            model.step()
        reader.refresh()
        assert model.is_served_by(reader) and reader.engine.view.mirror is mirror


def test_it_compiles_as_one_graph_and_refuses_export(hardware):
    model = Model(device=hardware)
    compiled = torch.compile(model.served, fullgraph=True, backend="aot_eager")
    inputs = one_each(sorted(model.seen), hardware)
    compiled(*inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        model.step()
        assert torch.equal(compiled(*inputs), model.served(*inputs))
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(model.served, inputs)


def test_a_cuda_graph_keeps_the_rows_that_it_was_captured_with(hardware):
    if hardware.type != "cuda":
        pytest.skip("needs CUDA graphs")
    model, graph = Model(device=hardware), torch.cuda.CUDAGraph()
    inputs = one_each(sorted(model.seen), hardware)
    expected = model.served(*inputs)
    with torch.cuda.graph(graph):
        output = model.served(*inputs)
    for new in (5, 1000, 5):
        model.step(new=new)
        graph.replay()
        assert torch.equal(output, expected)
