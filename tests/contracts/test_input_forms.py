"""Every form of a batch gives what flat ids and offsets give, in every embedding module."""

import copy
import pickle
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.nested import nested_tensor_from_jagged

from kernelgen import EmbeddingBags, HostTable, Table, VirtualTable, fbgemm, optim
from kernelgen.quantized import QuantizedEmbeddingBags, ServingBags, quantize
from kernelgen.tables import offsets as offset_tools

FEATURES = {"history": "item", "user": "user", "target": "item"}
BAGS = {
    "history": [[1, 2, 3], [], [4, 1]],
    "user": [[5], [6], [5]],
    "target": [[7, 8], [9, 0], [2, 2]],
}
UNEVEN = BAGS | {"user": [[5]], "target": [[7, 8], [9, 0]]}
kinds = pytest.mark.parametrize("kind", ["trained", "quantized", "serving"])
poolings = pytest.mark.parametrize("pooling", ["sum", "none"])


def new(kind="trained", pooling="sum", device="cpu", features=FEATURES, **options):
    """Its rows are small whole numbers, so that every sum is exact."""
    item = VirtualTable(8, "item") if kind == "serving" else Table(10, 8, "item")
    tables = [Table(10, 8 if pooling == "none" else 4, "user"), item]
    tables = [each for each in tables if each.name in features.values()]
    bags = EmbeddingBags(tables, pooling, device, feature_tables=features, **options)
    for table in tables:
        if isinstance(table, Table):
            bags.weights[table.name].copy_(rows_of(table.name, table.dim))
        else:
            bags.virtual_table(table.name).write(torch.arange(10), rows_of(table.name, table.dim))
    return bags if kind == "trained" else quantize(bags, "fp32")


def rows_of(table, dim):
    return torch.arange(10.0 * dim).view(10, dim) * (1 if table == "item" else -1)


def expected(name, bags, pooling="sum"):
    rows = rows_of(FEATURES[name], 4 if (name, pooling) == ("user", "sum") else 8)
    return torch.cat([rows[bag].sum(0, True) if pooling == "sum" else rows[bag] for bag in bags])


def joined(batch, pooling="sum"):
    parts = [expected(name, batch[name], pooling) for name in FEATURES]
    return torch.cat(parts, int(pooling == "sum"))


def flat(bags, device="cpu"):
    ids = torch.tensor([each for bag in bags for each in bag], dtype=torch.int64, device=device)
    return ids, torch.tensor([0, *map(len, bags)], device=device).cumsum(0)


def all_flat(batch, device="cpu"):
    return flat([bag for bags in batch.values() for bag in bags], device)


def by_name(batch, device="cpu"):
    """A nested tensor, [B] of int32 and [B, L], in another order than the module's."""
    return {
        "label": torch.zeros(3),
        "target": torch.tensor(batch["target"], device=device),
        "user": torch.tensor(batch["user"], dtype=torch.int32, device=device)[:, 0],
        "history": nested_tensor_from_jagged(*flat(batch["history"], device)),
    }


def keyed(batch, keys, device="cpu", **options):
    torchrec = pytest.importorskip("torchrec")
    ids, offsets = all_flat(
        {at: batch.get(key, [[3], [], [3, 3]]) for at, key in enumerate(keys)}, device
    )
    return torchrec.KeyedJaggedTensor(list(keys), ids, lengths=offsets.diff().int(), **options)


def assert_same(actual, wanted):
    actual = actual.values() if actual.is_nested else actual
    torch.testing.assert_close(actual.detach().cpu(), wanted, rtol=0, atol=0)


def assert_named(outputs, batch, pooling="sum"):
    assert list(outputs) == list(FEATURES)
    for name, output in outputs.items():
        rows = output if output.is_nested or pooling == "sum" else output.flatten(0, -2)
        assert_same(rows, expected(name, batch[name], pooling))


@contextmanager
def without_waiting(device):
    """On a CPU, it takes the paths of a GPU, where the host reads no offsets."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("offsets", "inputs"):
            patch.setattr(f"kernelgen.tables.{module}.can_read", lambda _: False)
        try:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("pooling", ["sum", "mean", "max", "none"])
@pytest.mark.parametrize("form", ["grid", "strided", "nested", "no samples", "no ids"])
def test_one_feature_answers_and_learns_as_torch_does(hardware, pooling, form):
    twin = nn.Embedding(10, 8) if pooling == "none" else nn.EmbeddingBag(10, 8, mode=pooling)
    bags, ids = (
        EmbeddingBags.from_modules([twin.to(hardware)]),
        torch.randint(10, (4, 6)).to(hardware),
    )
    nested = nested_tensor_from_jagged(*flat([[1, 2, 3], [4], [4, 1]], hardware))
    forms = {
        "strided": ids[:, ::2].T,
        "nested": nested,
        "no samples": ids[:0],
        "no ids": ids[:, :0],
    }
    ids = forms.get(form, ids)
    output = bags(ids)
    if form.startswith("no "):
        shape = (*ids.shape, 8) if pooling == "none" else (len(ids), 8)
        return assert_same(output, torch.zeros(shape))
    wanted = twin(ids)
    assert output.shape == wanted.shape
    output, wanted = (each.values() if each.is_nested else each for each in (output, wanted))
    torch.testing.assert_close(output, wanted)
    (output.sin().sum() + wanted.sin().sum()).backward()
    torch.testing.assert_close(bags.weight.table0.grad, twin.weight.grad)


@kinds
def test_unpooled_ids_may_have_any_shape(hardware, kind):
    module = new(kind, "none", hardware, {"target": "item"})
    for shape in ((), (5,), (2, 3, 4)):
        ids = torch.randint(10, shape)
        assert_same(module(ids.to(hardware)), rows_of("item", 8)[ids])


@kinds
@poolings
def test_nested_tensors_of_the_older_layout(hardware, kind, pooling):
    parts = [torch.tensor(bag, dtype=torch.int64) for bag in BAGS["history"]]
    ids = torch.nested.nested_tensor(parts, device=hardware)
    output = new(kind, pooling, hardware, {"history": "item"})(ids)
    assert_same(output, expected("history", BAGS["history"], pooling))


@poolings
def test_a_dict_is_matched_by_name(device, pooling):
    bags = new("trained", pooling, device)
    assert_same(bags(by_name(BAGS, device)), joined(BAGS, pooling))
    assert_named(bags(by_name(UNEVEN, device), by_name=True), UNEVEN, pooling)


@kinds
@poolings
def test_each_form_gives_the_same_and_does_not_wait(hardware, kind, pooling):
    module, (ids, offsets) = new(kind, pooling, hardware), all_flat(BAGS, hardware)
    named, (history, bounds) = by_name(BAGS, hardware), flat(BAGS["history"], hardware)
    calls = [
        partial(module, ids, lengths=offsets.diff().int()),
        partial(module, named),
        partial(module, named | {"history": history}, {"history": bounds}),
        partial(module, named | {"history": history}, lengths={"history": bounds.diff()}),
    ]
    uneven = partial(module, by_name(UNEVEN, hardware), by_name=True)
    assert_named(module(ids, offsets, by_name=True), BAGS, pooling)
    assert_named(uneven(), UNEVEN, pooling)
    with without_waiting(hardware):
        outputs, parts = [call() for call in calls], module(named, by_name=True)
        uneven_parts = uneven()
    for output in outputs:
        assert_same(output, joined(BAGS, pooling))
    assert_named(parts, BAGS, pooling)
    assert_named(uneven_parts, UNEVEN, pooling)
    if pooling == "none":
        assert [each.shape[:-1] for each in parts.values()] == [named[x].shape for x in FEATURES]


def test_variable_batches_by_name_join_the_ranks(hardware):
    bags, (ids, offsets) = new(device=hardware), all_flat(UNEVEN, hardware)
    sizes = [[2, 1], [0, 1], [1, 1]]
    assert_named(bags(ids, lengths=offsets.diff(), batch_sizes=sizes, by_name=True), UNEVEN)
    wanted = bags(ids, offsets, batch_sizes=sizes)
    assert torch.equal(bags(ids, lengths=offsets.diff(), batch_sizes=sizes), wanted)


@pytest.mark.parametrize("compiles", [False, True])
def test_weights_by_name_scale_train_and_get_gradients(hardware, compiles):
    bags, twin = new(device=hardware), new(device=hardware)
    optimizers = [optim.SGD(each, lr=1.0) for each in (bags, twin)]
    named, own = by_name(BAGS, hardware), torch.arange(11.0, device=hardware).requires_grad_()
    history = nested_tensor_from_jagged(own[:5], named["history"].offsets())
    call = torch.compile(bags, fullgraph=True, backend="aot_eager") if compiles else bags
    output = call(named, per_sample_weights={"target": own[5:].view(3, 2), "history": history})
    other = own.detach().requires_grad_()
    wanted = twin(*all_flat(BAGS, hardware), torch.cat([other[:5], other.new_ones(3), other[5:]]))
    (output.square().sum() + wanted.square().sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(
        [output, own.grad, *bags.weights], [wanted, other.grad, *twin.weights]
    )
    assert own.grad.all()


@poolings
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("batch", [BAGS, UNEVEN], ids=["even", "uneven"])
def test_parts_can_be_changed_in_place(hardware, pooling, compiles, batch):
    """As when positions are added. It must not spoil what backward needs of another part."""

    def loss(bags, named, add):
        parts = bags(named, by_name=True)
        return parts["user"].square().sum() + add(parts["target"], -40).relu_().square().sum()

    bags, twin = new("trained", pooling, hardware), new("trained", pooling, hardware)
    named = by_name(batch, hardware)
    torch.compiler.reset()
    call = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiles else loss
    (call(bags, named, torch.Tensor.add_) + loss(twin, named, torch.add)).backward()
    for own, wanted in zip(bags.parameters(), twin.parameters(), strict=True):
        assert_same(own.grad, wanted.grad.cpu())


ORDERS = [list(FEATURES), ["target", "history", "user"], ["user", "other", "target", "history"]]


@pytest.mark.libraries
@kinds
@poolings
@pytest.mark.parametrize("keys", ORDERS, ids=" ".join)
def test_a_keyed_jagged_tensor_is_matched_by_name(hardware, kind, pooling, keys):
    module, batch = new(kind, pooling, hardware), keyed(BAGS, keys, hardware)
    assert_same(module(batch), joined(BAGS, pooling))
    parts = module(batch, by_name=True)
    assert_named(parts, BAGS, pooling)
    if pooling == "none":
        assert parts["history"].offsets().tolist() == [0, 3, 3, 5]
        assert parts["target"].offsets().tolist() == [0, 2, 4, 6]
    if "other" in keys:  # the one case in which the host needs each key's number of ids
        batch = keyed(BAGS, keys, hardware, length_per_key=[3, 3, 6, 5])
    with without_waiting(hardware):
        output = module(batch)
    assert_same(output, joined(BAGS, pooling))
    jagged = {key: x.to(hardware) for key, x in keyed(BAGS, keys).to_dict().items()}
    assert_same(module(jagged), joined(BAGS, pooling))


@pytest.mark.libraries
@pytest.mark.parametrize("keys", ORDERS, ids=" ".join)
@pytest.mark.parametrize("compiles", [False, True])
def test_a_keyed_jagged_tensors_weights_follow_their_ids(hardware, keys, compiles):
    ids = keyed(BAGS, keys, hardware).values()
    weights, bags = ids.float().requires_grad_(), new(device=hardware)
    torch.compiler.reset()
    call = torch.compile(bags, fullgraph=True, backend="aot_eager") if compiles else bags
    output = call(keyed(BAGS, keys, hardware, weights=weights))
    own, offsets = all_flat(BAGS, hardware)
    assert torch.equal(output, bags(own, offsets, own.float()))
    output.sum().backward()
    sums = {name: expected(name, [[x] for bag in BAGS[name] for x in bag]) for name in BAGS}
    assert_same(weights.grad, torch.cat([sums.get(key, torch.zeros(3, 1)).sum(1) for key in keys]))


@pytest.mark.libraries
@kinds
def test_a_keyed_jagged_tensor_of_variable_batches(hardware, kind):
    keys, module = ORDERS[1], new(kind, device=hardware)
    batch = partial(keyed, UNEVEN, keys, hardware, stride_per_key_per_rank=[[1, 1], [2, 1], [0, 1]])
    assert_named(module(batch(), by_name=True), UNEVEN)
    assert_named(new(kind, "none", hardware)(batch(), by_name=True), UNEVEN, "none")
    inverse = {"user": [0, 0, 0, 0], "target": [1, 0, 0, 1], "history": [2, 1, 0, 2]}
    expanded = {name: [UNEVEN[name][at] for at in inverse[name]] for name in inverse}
    indices = list(inverse), torch.tensor(list(inverse.values()), device=hardware)
    assert_same(module(batch(inverse_indices=indices)), joined(expanded))
    if kind == "trained":
        wanted = module(*all_flat(UNEVEN, hardware), batch_sizes=[[2, 1], [0, 1], [1, 1]])
        assert torch.equal(module(batch()), wanted)
    else:
        with pytest.raises(ValueError, match="variable batch sizes only with by_name=True"):
            module(batch())


@pytest.mark.libraries
def test_a_keyed_jagged_tensor_with_a_wrong_key_or_length_is_refused(hardware):
    bags = new(device=hardware)
    with pytest.raises(ValueError, match=r"no feature 'user' \(is 'users' meant"):
        bags(keyed(BAGS, ["history", "users", "target"], hardware))
    with pytest.raises(ValueError, match="'user' is ambiguous"):
        bags(keyed(BAGS, [*FEATURES, "user"], hardware))
    for change in (-9, -1, 1):
        batch = keyed(BAGS, ORDERS[1], hardware)
        batch.lengths()[4] += change
        with pytest.raises(ValueError, match="offsets must start at 0"):
            bags(batch), bags.check()
        with pytest.raises(ValueError, match="offsets must start at 0"):
            with without_waiting(torch.device("cpu")):
                bags(batch)
            bags.check()


@pytest.mark.parametrize("kind", ["trained", "quantized"])
@poolings
def test_forms_compile_whole_for_any_size(hardware, kind, pooling):
    module, single = new(kind, pooling, hardware), new(kind, pooling, hardware, {"user": "user"})

    def run(named, ids, lengths):
        parts = module(named, by_name=True)
        return (
            parts,
            module(ids, lengths=lengths),
            single(named["target"]),
            single(named["history"]),
        )

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager", dynamic=True)
    for times, stance in ((2, "default"), (3, "fail_on_recompile")):
        batch = {name: bags * times for name, bags in BAGS.items()}
        ids, offsets = all_flat(batch, hardware)
        with torch.compiler.set_stance(stance):
            parts, whole, grid, nested = compiled(by_name(batch, hardware), ids, offsets.diff())
        assert_named(parts, batch, pooling)
        assert_same(whole, joined(batch, pooling))
        assert_same(grid.flatten(0, -2), expected("user", batch["target"], pooling))
        assert_same(nested, expected("user", batch["history"], pooling))


@pytest.mark.parametrize("kind", ["trained", "quantized"])
def test_a_dict_exports(kind):
    def batch(size):
        return {name: torch.randint(10, (size, 2 + at)) for at, name in enumerate(FEATURES)}

    module, other = new(kind), batch(7)
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in FEATURES}
    program = torch.export.export(module, (batch(5),), dynamic_shapes=(shapes,))
    assert torch.equal(program.module()(other), module(other))


def test_a_cuda_graph_holds_its_own_offsets(hardware):
    if hardware.type != "cuda":
        pytest.skip("needs CUDA graphs")
    bags, graph = new(device=hardware).requires_grad_(False), torch.cuda.CUDAGraph()
    named = by_name(BAGS, hardware)
    bags(named)
    with torch.cuda.graph(graph):
        output = bags(named)
    offset_tools._remembered.cache_clear()
    litter = [torch.full((4,), -1, device=hardware) for _ in range(100)]
    graph.replay()
    bags.check()
    assert_same(output, joined(BAGS))
    del litter


def test_prefetch_takes_every_form(hardware):
    ids, offsets = all_flat(BAGS, hardware)
    for form, options in (
        (by_name(BAGS, hardware), {}),
        (by_name(UNEVEN, hardware), {"by_name": True}),
        (ids, {"lengths": offsets.diff()}),
    ):
        tables = [HostTable(10, 4, "user", cache_rows=10), HostTable(10, 8, "item", cache_rows=10)]
        bags = EmbeddingBags(tables, device=hardware, feature_tables=FEATURES)
        bags.prefetch(form, lengths=options.get("lengths"))
        before = {name: each.misses for name, each in bags.statistics().items()}
        bags(form, **options)
        after = bags.statistics()
        assert {name: each.misses for name, each in after.items()} == before
        assert all(each.hits for each in after.values())


IDS, GRID = torch.tensor([1, 2, 3]), torch.ones(3, 2, dtype=torch.int64)
NAMED = dict.fromkeys(FEATURES, IDS)
MISTAKES = [
    (r"no feature 'target'\. It has \['history', 'user'\]", {"history": IDS, "user": IDS}, {}),
    (r"no feature 'user' \(is ' User' meant", {"history": IDS, " User": IDS, "target": IDS}, {}),
    (r"'usr', which has no ids \(is 'user'", NAMED, {"per_sample_weights": {"usr": IDS.float()}}),
    ("lengths has feature 'histories'", NAMED, {"lengths": {"histories": IDS}}),
    ("'history' has 3 bags, and 'user' has 2", NAMED | {"user": IDS[:2]}, {}),
    ("'user' must be int32 or int64, got torch.bool", NAMED | {"user": IDS.bool()}, {}),
    ("'user' must be a tensor, got tuple", NAMED | {"user": (IDS, IDS)}, {}),
    (r"'user' must be \[B\] or \[B, L\]", NAMED | {"user": GRID[None]}, {}),
    (
        r"'user' must have the shape of its ids, \[3, 2\]",
        NAMED | {"user": GRID},
        {"per_sample_weights": {"user": GRID.T.float()}},
    ),
    ("must be a dict by name too", NAMED, {"per_sample_weights": torch.ones(9)}),
    ("'user' has 3 ids, but its bags run from 0 to 6", NAMED, {"lengths": {"user": IDS}}),
    ("holes", NAMED | {"user": nested_tensor_from_jagged(IDS, torch.arange(4), IDS % 2)}, {}),
    ("Pass a dict by name", GRID, {}),
    ("not both", IDS, {"offsets": torch.arange(4), "lengths": IDS}),
    ("lengths must be int32 or int64", IDS, {"lengths": torch.ones(3)}),
    ("lengths must have features x batch entries", IDS, {"lengths": IDS[:2]}),
    ("end at the number of ids", IDS, {"lengths": IDS}),
    ("give their table a padding_id", GRID, {"lengths": IDS}),
    ("'user' must be 1-D.*a padding_id", NAMED | {"user": GRID}, {"lengths": {"user": IDS}}),
]


@kinds
def test_mistakes_are_named(kind):
    module = new(kind)
    for message, ids, options in MISTAKES:
        with pytest.raises((TypeError, ValueError), match=message):
            module(ids, **options)
    with pytest.raises(ValueError, match="flat ids need offsets or lengths"):
        new(kind, features={"target": "item"})(IDS)


@pytest.mark.parametrize("user", [[0, 1, 2, 2], [1, 1, 2, 3], [0, 2]])
def test_no_feature_takes_ids_from_its_neighbour(hardware, user):
    """The wrong counts add up to the right total."""
    bags, named = new(device=hardware), {name: IDS.to(hardware) for name in FEATURES}
    offsets = {"user": torch.tensor(user), "target": torch.tensor([0, 1, 2, 4])}
    offsets = {name: each.to(hardware) for name, each in offsets.items()}
    with pytest.raises(ValueError, match=r"= -1, in a bag of table"):
        with without_waiting(torch.device("cpu")):
            bags(named, offsets, by_name=True)
        bags.check()


def test_features_that_share_a_table_need_names():
    bags = EmbeddingBags([Table(10, 4, "item")], feature_tables=["item", "item"])
    for module in (bags, quantize(bags)):
        assert module(IDS[:2], torch.arange(3)).shape == (1, 8)
        with pytest.raises(ValueError, match="'item' is ambiguous"):
            module({"item": IDS})
        with pytest.raises(ValueError, match="'item' is ambiguous"):
            module(IDS[:2], torch.arange(3), by_name=True)


def test_weights_by_name():
    bags = new()
    served = quantize(bags)
    for views in (bags.weights, served.weights, served.padded_weights):
        assert views["item"] is views[1]
        assert type(pickle.loads(pickle.dumps(views))) is list
        with pytest.raises(ValueError, match="no table 'items'"):
            views["items"]
    with pytest.raises(TypeError, match="virtual_table"):
        EmbeddingBags([VirtualTable(4, "item")]).weights["item"]


@kinds
def test_a_conversion_reaches_the_output_and_lasts_with_the_names(hardware, kind):
    module, named = new(kind, device=hardware), by_name(BAGS, hardware)
    module(named)
    model = nn.Sequential(module, nn.Linear(20, 1)).to(hardware, torch.bfloat16)
    assert model(named).dtype == torch.bfloat16
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same(each.to(hardware)(named), joined(BAGS).bfloat16())
    assert_same(copy.deepcopy(module).float()(named), joined(BAGS))
    with pytest.raises(TypeError, match="float64"):
        module.double()
    assert_same(module(named), joined(BAGS).bfloat16())


@kinds
def test_an_output_type_that_was_chosen_stays(kind):
    module = copy.deepcopy(new(kind, output_dtype=torch.float32)).half()
    assert_same(module(by_name(BAGS)), joined(BAGS))


def test_a_virtual_table_keeps_its_rows_in_a_converted_model(hardware):
    bags = EmbeddingBags([VirtualTable(8, "item")], "none", hardware)
    optimizer, rows = optim.SGD(bags, lr=1.0), rows_of("item", 8)[IDS] / 7
    bags.virtual_table("item").write(IDS, rows)
    output = bags.bfloat16()(IDS.to(hardware))
    assert_same(output, rows.bfloat16())
    output.sum().backward()
    optimizer.step()
    with pytest.raises(TypeError, match="float64"):
        bags.double()
    assert_same(bags.float()(IDS.to(hardware)), rows - 1)


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_the_output_has_the_default_type_that_a_model_was_made_under(request, default):
    """That is how `from_pretrained` gives a model its type."""
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(default)
    for kind in (EmbeddingBags, QuantizedEmbeddingBags):
        wanted = torch.float32 if default is torch.float64 else default
        assert kind([Table(4, 2)])(GRID).dtype == wanted
        assert kind([Table(4, 2)], output_dtype=torch.float16)(GRID).dtype == torch.float16


def test_fbgemms_modules_keep_their_output_type():
    shape, host = (10, 4), fbgemm.EmbeddingLocation.HOST
    training = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, host, fbgemm.ComputeDevice.CPU)]
    )
    tables = [("t", *shape, fbgemm.SparseType.INT8, host)]
    inference = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(tables, device="cpu")
    assert training.bfloat16()(IDS, torch.arange(4)).dtype == torch.float32
    assert inference.float()(IDS, torch.arange(4)).dtype == torch.float16
    assert type(training.split_embedding_weights()) is list


def test_modules_made_from_others_follow_conversions(tmp_path):
    assert (
        EmbeddingBags.from_modules([nn.Embedding(4, 2).half()]).float()(IDS).dtype == torch.float32
    )
    assert QuantizedEmbeddingBags([Table(4, 2)]).half()(GRID).dtype == torch.float16
    bags = new().half()
    quantize(bags, "fp16", path=tmp_path / "file")
    for served in (quantize(bags, "fp16"), ServingBags(tmp_path / "file")):
        assert_same(served(by_name(BAGS)), joined(BAGS).half())
        assert_same(served.float()(by_name(BAGS)), joined(BAGS))


def test_a_conversion_reaches_compiled_programs_but_not_exported_ones():
    served, batch = new("quantized"), all_flat(BAGS)
    torch.compiler.reset()
    compiled = torch.compile(served, fullgraph=True, backend="aot_eager")
    program = torch.export.export(served, batch).module()
    assert_same(compiled(*batch), joined(BAGS))
    served.half()
    assert_same(compiled(*batch), joined(BAGS).half())
    assert_same(program(*batch), joined(BAGS))
