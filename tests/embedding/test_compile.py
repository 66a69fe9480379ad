import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from kernelgen import EmbeddingBags, Table, optim
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.operators.embedding import Lookup, SampleGradient, Sort, Sweep, Update
from kernelgen.runtime.loader import load
from tests.embedding import oracle
from tests.processes import run_python


class Model(nn.Module):
    def __init__(self, device, pooling="sum", **options):
        super().__init__()
        tables = [Table(9, 8, "user"), Table(9, 8, "item", padding_id=0)]
        self.bags = EmbeddingBags(tables, pooling, device, **options)

    def forward(self, *batch, **sizes):
        return self.bags(*batch, **sizes).sin()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def weighted_batch(bags, size):
    indices, offsets = oracle.random_batch(bags, size, 4)
    return indices, offsets, torch.randn(len(indices), device=bags.device, requires_grad=True)


def assert_trains_alike(model, make_optimizer, weighted=False, sizes=None, **compiling):
    """Compiled and eager, with two forwards a step and a batch size that changes."""
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, **{"fullgraph": True, "backend": "aot_eager"} | compiling)
    optimizers = [make_optimizer(each.bags) for each in (model, twin)]
    addresses = [table.data_ptr() for table in model.bags.weights]
    for size in (4, 4, 7, 5, 6, 3):
        batch = weighted_batch(model.bags, size)[: 2 + weighted]
        options = {"batch_sizes": sizes(size)} if sizes else {}
        results = []
        for each, optimizer in zip((compiled, twin), optimizers, strict=True):
            output = each(*batch, **options)
            output.square().sum().backward()
            results.append([output.clone(), batch[2].grad.clone() if weighted else None])
            batch[-1].grad = None
            if size in (7, 3):
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(*results)
    torch.testing.assert_close(model.bags.weights, twin.bags.weights)
    assert [table.data_ptr() for table in model.bags.weights] == addresses


@pytest.mark.parametrize("graphs", [False, True])
def test_inductor_trains_as_eager_does(hardware, graphs):
    if graphs and hardware.type != "cuda":
        pytest.skip("needs CUDA graphs")
    options = {"triton.cudagraphs": graphs}
    model, sgd = Model(hardware), lambda bags: optim.SGD(bags, lr=0.1)
    assert_trains_alike(model, sgd, True, backend="inductor", options=options, dynamic=True)


@pytest.mark.parametrize("pooling", ["mean", "max", "none"])
@pytest.mark.parametrize("fused", [True, False])
def test_every_pooling_compiles_whole(hardware, pooling, fused):
    def make_optimizer(bags):
        return optim.SGD(bags, lr=0.1) if fused else torch.optim.SGD(bags.parameters(), lr=0.1)

    assert_trains_alike(Model(hardware, pooling), make_optimizer, weighted=pooling == "mean")


def test_hooks_and_updates_in_backward_and_variable_batches_compile(hardware):
    def make_optimizer(bags):
        return optim.GlobalDecayRowwiseAdagrad(bags, lr=0.1, weight_decay=0.5, in_backward=True)

    assert_trains_alike(Model(hardware), make_optimizer, True, lambda n: [[2, n - 1], [n - 1, 0]])


def test_sparse_gradients_fall_back_to_eager(hardware):
    model = Model(hardware, sparse=True)
    assert_trains_alike(model, lambda bags: torch.optim.SGD(bags.parameters()), fullgraph=False)


def test_a_compiled_function_may_hold_the_whole_step(hardware):
    def step(model, optimizer, batch):
        model(*batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = Model(hardware)
    twin, batch = copy.deepcopy(model), oracle.random_batch(model.bags, 4, 4)
    for each, call in ((model, torch.compile(step, backend="aot_eager")), (twin, step)):
        optimizer = optim.Adagrad(each.bags)
        for _ in range(2):
            call(each, optimizer, batch)
    torch.testing.assert_close(model.bags.weights, twin.bags.weights)


def test_a_compiled_functional_call_reads_the_tables_that_it_is_given(hardware):
    def doubled(table, *batch):
        return torch.func.functional_call(model, {"bags.weight.item": 2 * table}, batch)

    model, table = Model(hardware), torch.randn(9, 8, device=hardware, requires_grad=True)
    batch, results = weighted_batch(model.bags, 4), []
    own = model(*batch)
    for call in (torch.compile(doubled, fullgraph=True, backend="aot_eager"), doubled):
        output = call(table, *batch)
        results.append([output, *torch.autograd.grad(output.sum(), (table, batch[2]))])
        assert torch.equal(model(*batch), own)
    torch.testing.assert_close(*results)


def test_no_fused_table_enters_the_graph(hardware):
    model, sizes = Model(hardware), []
    optim.Adam(model.bags)

    def backend(graph, inputs):
        sizes.extend(each.numel() for each in inputs if isinstance(each, torch.Tensor))
        return graph

    torch.compile(model, fullgraph=True, backend=backend)(*oracle.random_batch(model.bags, 2, 2))
    assert 0 < max(sizes) < 9 * 8


def test_compiled_code_can_read_a_fused_table(hardware):
    bags = Model(hardware).bags
    optim.SGD(bags)

    def read():
        return bags.weight.item.data + next(bags.parameters())

    assert torch.equal(torch.compile(read, fullgraph=True, backend="eager")(), sum(bags.weights))


def test_a_compiled_backward_for_another_input_trains_no_table(hardware):
    model = Model(hardware)
    optimizer, batch = optim.SGD(model.bags), weighted_batch(model.bags, 4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.autograd.grad(compiled(*batch).sum(), batch[2])
    optimizer.step()
    assert optimizer.step_count == 0


def test_a_bad_id_is_named_under_compile(hardware):
    model = Model(hardware)
    ids, offsets = torch.tensor([3, 30], device=hardware), torch.arange(3, device=hardware)
    with pytest.raises(IndexError, match=r"id 30 at position 1 .* 'item'"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(ids, offsets)
        model.bags.check()


def exported(model, strict=False):
    dynamic = torch.export.Dim.AUTO
    shapes = {"batch": ({0: dynamic}, {0: dynamic})}
    batch = oracle.random_batch(model.bags, 4, 4)
    return torch.export.export(model, batch, dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_an_exported_program_takes_any_batch(hardware, fused, strict):
    model = Model(hardware, "mean")
    if fused:
        optim.Adam(model.bags)
    batch = oracle.random_batch(model.bags, 9, 6)
    assert torch.equal(exported(model, strict).module()(*batch), model(*batch))


def test_a_saved_program_runs_in_another_process(tmp_path):
    model = Model("cpu")
    optim.Adam(model.bags)
    batch = oracle.random_batch(model.bags, 9, 6)
    torch.export.save(exported(model), tmp_path / "model.pt2")
    torch.save([batch, model(*batch).detach()], tmp_path / "case.pt")
    script = (
        "import sys, torch; from kernelgen import EmbeddingBags\n"
        "batch, expected = torch.load(sys.argv[2])\n"
        "assert torch.equal(torch.export.load(sys.argv[1]).module()(*batch), expected)"
    )
    run_python("-c", script, tmp_path / "model.pt2", tmp_path / "case.pt")


def test_opcheck_of_the_modules_operators(hardware):
    bags = Model(hardware).bags
    batch = weighted_batch(bags, 4)
    result = [4, 16], torch.float32
    apart = [table.clone() for table in bags.weights]
    arguments = (apart, *batch[:2], None, [], bags.engine.description, *result)
    operators = torch.ops.kernelgen
    embedding_bags = operators.embedding_bags.default
    torch.library.opcheck(embedding_bags, arguments)
    assert torch.equal(embedding_bags(*arguments), bags(*batch[:2]))

    parts, tables = "entries routes", list(bags.parameters())
    rest = [], len(bags.feature_tables), bags.engine.handle, [True, True, True], parts, *result
    # Two calls differ in their numbers, so compiled and eager results are compared above instead.
    checks = ("test_schema", "test_faketensor")
    arguments = bags.weights, *(each.detach() for each in batch), *rest
    torch.library.opcheck(operators.look_up.default, arguments, test_utils=checks)
    torch.library.opcheck(operators.differentiable_look_up.default, (tables, None, *batch, *rest))
    output, *saved = operators.look_up.default(*arguments)
    operands, (rows, dim) = (output, saved, parts, bags.engine.handle), tables[0].shape
    torch.library.opcheck(operators.sample_weight_gradient.default, operands)
    torch.library.opcheck(
        operators.table_gradients.default, (*operands, [0], [rows, dim], "float32")
    )


@pytest.mark.parametrize("fused", [False, True])
def test_like_modules_share_one_compiled_graph(hardware, fused):
    """With a graph each, the ninth would pass torch's limit on recompiling."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    indices = torch.tensor([0, 1, 2], device=hardware)
    for _ in range(3):
        bags = EmbeddingBags([Table(5, 4)], device=hardware)
        optimizer = optim.SGD(bags, lr=1) if fused else torch.optim.SGD(bags.parameters(), lr=1)
        rows = bags.weights[0][:2].clone()
        output = torch.compile(bags, fullgraph=True, backend=counter)(indices[:2], indices)
        output.sum().backward()
        optimizer.step()
        assert torch.equal(output, rows)
        assert torch.equal(bags.weights[0][:2], rows - 1)
    assert counter.frame_count == 1


def test_opcheck_of_the_generated_operators(hardware, monkeypatch):
    rule = optim.EMARowwiseAdagrad.declared
    variants = [Lookup(FP32), Sort(), SampleGradient(FP32), Update(rule, FP32), Sweep(rule, FP32)]
    calls = {}
    for variant in variants:
        binding, name = load(variant, hardware), variant.entries[0].name
        operator, real = getattr(binding, f"_{name}_operator"), getattr(binding, f"_{name}")

        def spy(*arguments, operator=operator, real=real):
            calls[operator] = [
                each.detach() if torch.is_tensor(each) else each for each in arguments
            ]
            return real(*arguments)

        monkeypatch.setattr(binding, f"_{name}_operator", spy)
        monkeypatch.setattr(binding, "is_tracing", lambda: True)

    bags = Model(hardware).bags
    optimizer = optim.EMARowwiseAdagrad(bags, step_ema=1)
    bags(*weighted_batch(bags, 4)).sum().backward()
    optimizer.step()
    assert len(calls) == len(variants)
    for operator, arguments in calls.items():
        torch.library.opcheck(operator, tuple(arguments))
