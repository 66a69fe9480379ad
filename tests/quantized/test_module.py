import copy
import gc
import io
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable
from kernelgen.quantized import FORMATS, Minifloat, QuantizedEmbeddingBags, convert, quantize
from tests.quantized.oracle import lookup, minifloat, sample, tables_of

TABLES = [Table(50, 13, "user"), Table(30, 32, "item", torch.float16, padding_id=3)]


@pytest.mark.parametrize("name", ["int8", "int4", "int2"])
@pytest.mark.parametrize(("spread", "centre"), [(1, 0), (1e-6, 0), (0.01, 1000), (0, 0.3), (0, 0)])
def test_scaled_rows_err_by_half_a_step(hardware, name, spread, centre):
    bags = EmbeddingBags(TABLES[:1], device=hardware)
    weights = bags.weights[0].mul_(spread).add_(centre).cpu().double()
    low, high = weights.aminmax(dim=1, keepdim=True)
    header_rounding = 2**-10 * (low.abs() + high - low)
    step = (high - low + header_rounding) / (2 ** int(name[3:]) - 1) + 2**-23
    error = (tables_of(quantize(bags, name))[0] - weights).abs()
    assert (error <= 0.501 * step).all()


def test_fp8_takes_the_nearest_code(hardware):
    bags = EmbeddingBags(TABLES[:1], device=hardware)
    weights = bags.weights[0].mul_(torch.logspace(-4, 2, 13, device=hardware)).cpu().double()
    values = torch.tensor([minifloat(code, 8, 4, 7) for code in range(256)])
    nearest = (weights[..., None] - values).abs().amin(dim=-1)
    assert torch.equal((tables_of(quantize(bags, "fp8"))[0] - weights).abs(), nearest)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantize_reads_the_layout(name):
    served = quantize(EmbeddingBags(TABLES), name, row_alignment=1)
    for index, expected in enumerate(tables_of(served)):
        torch.testing.assert_close(served.dequantize(index), expected.float())


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_the_quantized_module_answers_as_the_trained_one(hardware, pooling):
    bags = EmbeddingBags(TABLES, pooling, hardware, feature_tables=["item", "user", "item"])
    keep = torch.rand(50) < 0.5
    served = quantize(bags, {"user": " INT8"}, keep={"user": keep})
    assert [each.name for each in served.formats] == ["int8", "fp16"]
    assert len(served.weights[0]) == keep.sum()
    bags.weights[0][~keep] = 0
    inputs = sample([30, 50, 30], 20, hardware)
    expected = bags(*inputs).detach()
    errors = served(*inputs) - expected
    assert errors.norm() < 0.005 * expected.norm()
    assert (errors.norm(dim=1) <= 0.015 * expected.norm(dim=1)).all()


def test_conversion_works_in_slices(monkeypatch):
    bags, sizes = EmbeddingBags([Table(1000, 64)]), []
    whole = quantize(bags, "int4", keep={0: torch.arange(1000) > 40})

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                sizes.append(result.nbytes)
            return result

    monkeypatch.setattr(convert, "VALUES_AT_ONCE", 1024)
    with Watch():
        sliced = quantize(bags, "int4", keep={0: torch.arange(1000) > 40})
    assert torch.equal(sliced.weights[0], whole.weights[0])
    assert max(size for size in sizes if size < whole.weights[0].numel()) <= 8000
    assert max(sizes) <= whole.nbytes


@pytest.mark.parametrize(
    ("name", "value"),
    [("int8", "nan"), ("int4", "inf"), ("int8", "-70000"), ("fp8", "500"), ("fp16", "70000")],
)
def test_a_value_that_does_not_fit_is_refused(name, value):
    bags = EmbeddingBags(TABLES)
    bags.weights[0][7, 5] = float(value)
    with pytest.raises(ValueError, match=f"'user'.* cannot hold the value {value}"):
        quantize(bags, name)


@pytest.fixture
def served(hardware):
    return quantize(
        EmbeddingBags(TABLES), ["int4", "int8"], hardware, keep={1: torch.rand(30) < 0.5}
    )


def test_a_checkpoint_loads_under_any_alignment(served):
    file, inputs = io.BytesIO(), sample([50, 30], 9, served.device)
    torch.save(torch.nn.Sequential(served).state_dict(), file)
    for device in (served.device, "meta"):
        fresh = QuantizedEmbeddingBags(
            served.tables, served.formats, "sum", device, row_alignment=16
        )
        saved = torch.load(io.BytesIO(file.getvalue()))
        torch.nn.Sequential(fresh).load_state_dict(saved, assign=device == "meta")
        assert torch.equal(fresh(*inputs), served(*inputs))


def test_a_checkpoint_of_other_tables_is_refused(served):
    with pytest.raises(RuntimeError, match=r"user\.int8 is missing"):
        QuantizedEmbeddingBags(served.tables, "int8").load_state_dict(served.state_dict())
    with pytest.raises(RuntimeError, match=r"item\.int8 must be \[30, 36\] bytes"):
        QuantizedEmbeddingBags(TABLES, served.formats).load_state_dict(served.state_dict())


def test_copies_and_moves(served):
    inputs = sample([50, 30], 9, served.device)
    expected = served(*inputs)
    copies = [copy.deepcopy(served), pickle.loads(pickle.dumps(served))]
    copies.append(copy.deepcopy(served).cpu().half().to(served.device, torch.float32))
    served.weights[0].zero_()
    assert all(torch.equal(each(*inputs), expected) for each in copies)


def test_a_host_table_stays_on_the_host(hardware):
    bags = EmbeddingBags([HostTable(50, 16, cache_rows=5), Table(30, 16)], device=hardware)
    served, inputs = quantize(bags), sample([50, 30], 9, hardware)
    assert [rows.device.type for rows in served.weights] == ["cpu", hardware.type]
    expected = lookup(served, *inputs).float()
    for each in (served, copy.deepcopy(served).cpu().to(hardware)):
        torch.testing.assert_close(each(*inputs).cpu(), expected)
    with pytest.raises(TypeError, match="'table0' has no fixed rows"):
        QuantizedEmbeddingBags([VirtualTable(4)])


def test_it_compiles_as_one_graph(served):
    inputs = sample([50, 30], 9, served.device)
    compiled = torch.compile(served, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), served(*inputs))
    for batch in range(2, 12):  # more new remappings than torch would recompile for
        served.set_remappings({"item": torch.randint(-1, 2, (30,))})
        inputs = sample([50, 30], batch, served.device)
        assert torch.equal(compiled(*inputs), served(*inputs))
    with pytest.raises(IndexError, match="out of range"):
        compiled(inputs[0] + 50, inputs[1])
        served.check()


def test_an_exported_program_holds_the_rows(served):
    inputs = sample([50, 30], 9, served.device)
    program = torch.export.export(copy.deepcopy(served), inputs).module()
    gc.collect()
    assert torch.equal(program(*inputs), served(*inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formats": "int3"}, "unknown row format 'int3'"),
        ({"formats": ["int8"]}, "1 formats for 2 tables"),
        ({"formats": {"shop": "int8"}}, "no table 'shop'"),
        ({"pooling": "max"}, "pooling must be one of"),
        ({"pooling": "none"}, "one dim"),
        ({"feature_tables": [0]}, "'item' no feature"),
        ({"row_alignment": 0}, "row_alignment"),
        ({"remappings": {"item": torch.tensor([0, 30])}}, "must hold -1 to 29, got 30"),
        ({"remappings": {"item": torch.tensor([0.0])}}, "int32 or int64"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        QuantizedEmbeddingBags(TABLES, **options)


def test_an_impossible_format_is_refused():
    with pytest.raises(Exception, match="exponent_bits must be from 1 to 7"):
        Minifloat(8, exponent_bits=8, exponent_bias=7)


def test_what_is_added_to_a_module_moves_with_its_tables(served):
    served.head, served.scale = torch.nn.Linear(4, 1), torch.nn.Buffer(torch.ones(4))
    served.to("meta", torch.float16)
    assert all(each.is_meta for each in served.state_dict().values())
    assert served.head.weight.dtype == served.scale.dtype == torch.float16
