"""Both libraries run random configurations, less those in which FBGEMM's CPU build is wrong."""

import dataclasses
import enum
import inspect
import random

import pytest
import torch

from kernelgen import fbgemm
from tests.fbgemm.peer import assert_close, batch, placed, real, twins

SPLIT = "SplitTableBatchedEmbeddingBagsCodegen"
DENSE = "DenseTableBatchedEmbeddingBagsCodegen"
QUANTIZED = "IntNBitTableBatchedEmbeddingBagsCodegen"

ON_CPU = ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "EMAINPLACE_ROWWISE_ADAGRAD"]
ON_CPU += ["L2", "DECOUPLE", "COUNTER", "COWCLIP"]
GPU_ONLY = ["ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD"]
GPU_ONLY += ["DECOUPLE_GLOBAL", "ROWWISE_BIAS", "MAX_NORM"]


def optimizer_options(kind, rng):
    options = {"learning_rate": rng.choice([0.05, 0.2]), "eps": 1e-3, "stochastic_rounding": False}
    options["optimizer"] = real.OptimType.__members__.get(
        kind, real.OptimType.EXACT_ROWWISE_ADAGRAD
    )
    options |= {"gradient_clipping": rng.random() < 0.3, "max_gradient": 0.5, "weight_decay": 0.1}
    if kind in real.WeightDecayMode.__members__:
        options["weight_decay_mode"] = real.WeightDecayMode[kind]
    extra = {
        "COUNTER": lambda: {
            "counter_based_regularization": real.CounterBasedRegularizationDefinition(
                rng.choice(list(real.CounterWeightDecayMode)),
                counter_halflife=rng.choice([2, 20]),
                adjustment_iter=rng.choice([-1, 2]),
                adjustment_ub=0.7,
                learning_rate_mode=rng.choice(list(real.LearningRateMode)),
                tail_id_threshold=real.TailIdThreshold(1.5),
            )
        },
        "COWCLIP": lambda: {
            "cowclip_regularization": real.CowClipDefinition(
                real.CounterWeightDecayMode(rng.randrange(3)), rng.choice([-1, 3]), 0.2, 0.01
            )
        },
        "EMAINPLACE_ROWWISE_ADAGRAD": lambda: {
            "emainplace_mode": real.EmainplaceModeDefinition(2, 0, 0.3)
        },
        "DECOUPLE_GLOBAL": lambda: {"global_weight_decay": real.GlobalWeightDecayDefinition()},
        "MAX_NORM": lambda: {"max_norm": 1.5},
        "ROWWISE_BIAS": lambda: {
            "optimizer": real.OptimType.ADAM,
            "extra_optimizer_config": real.UserEnabledConfigDefinition(True),
        },
    }
    return options | extra.get(kind, dict)()


def train_both(modules, id_counts, rng, device, weighted=False, variable=False):
    sizes = [[rng.randint(1, 4) for _ in range(2)] for _ in id_counts] if variable else None
    bag_counts = list(map(sum, sizes)) if variable else [rng.randint(2, 9)] * len(id_counts)
    indices, offsets = batch(id_counts, bag_counts, device)
    weights = torch.randn(len(indices), device=device)
    mask = torch.randint(2, (len(id_counts),), dtype=torch.int32, device=device)
    results, gradient = [], None
    for module in modules:
        extra = [weights.clone().requires_grad_(), mask] if weighted else []
        output = module(indices.clone(), offsets, *extra, batch_size_per_feature_per_rank=sizes)
        gradient = torch.randn_like(output) if gradient is None else gradient
        output.backward(gradient.clone())
        results.append([output, *(each.grad for each in extra[:1])])
    assert_close(*results)


def assert_same_state(ours, theirs):
    ours.flush()
    theirs.flush()
    assert_close(ours.split_embedding_weights(), theirs.split_embedding_weights())
    assert_close(ours.split_optimizer_states(), theirs.split_optimizer_states())
    if theirs.optimizer.name != "LARS_SGD":
        assert_close(ours.get_optimizer_state(), theirs.get_optimizer_state())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ON_CPU + GPU_ONLY)
def test_training_and_checkpoints(hardware, kind, seed):
    on_cpu, rng = hardware.type == "cpu", random.Random(f"{kind}{seed}")
    if on_cpu and kind in GPU_ONLY:
        pytest.skip("FBGEMM has this optimizer on a GPU only")
    pooling = ["SUM", "MEAN", "SUM" if kind == "DECOUPLE_GLOBAL" else "NONE"][seed]
    dims = [8] * 3 if pooling == "NONE" else [4 * rng.randint(1, 9) for _ in range(3)]
    shapes = [(rng.randint(3, 30), dim) for dim in dims]
    # On the CPU, FBGEMM drops the decay of a table that has a single feature.
    features = [0, 0, 1, 1, 2, 2] if kind in ("L2", "DECOUPLE") else [0, 1, 1, 2]
    options = optimizer_options(kind, rng) | {
        "embedding_specs": placed(real, shapes, hardware),
        "feature_table_map": features,
        "pooling_mode": real.PoolingMode[pooling],
    }
    ours, theirs = twins(SPLIT, options)
    theirs.init_embedding_weights_uniform(-1, 1)
    ours.load_state_dict(theirs.state_dict())
    id_counts, modules = [shapes[index][0] for index in features], [ours, theirs]
    for step in range(5):
        for module in modules:
            module.set_learning_rate(0.1 + 0.02 * step)
        train_both(modules, id_counts, rng, hardware, weighted=pooling == "SUM" and step % 2)
    assert_same_state(ours, theirs)

    resumed, handed_back = twins(SPLIT, options)
    resumed.load_state_dict(theirs.state_dict())
    missing, unexpected = handed_back.load_state_dict(ours.state_dict(), strict=False)
    assert set(unexpected) <= {"iter", "last_sweep", "largest_counter"}  # FBGEMM loses these
    assert all(key.startswith("res_") for key in missing)  # buffers of 1.6.0
    assert_close(handed_back.split_embedding_weights(), theirs.split_embedding_weights())
    assert_close(handed_back.split_optimizer_states(), theirs.split_optimizer_states())
    resumed.set_learning_rate(theirs.get_learning_rate())
    train_both([resumed, theirs], id_counts, rng, hardware)
    assert_same_state(resumed, theirs)


@pytest.mark.parametrize("kind", ON_CPU)
def test_members_that_describe_a_training_module(kind):
    options = optimizer_options(kind, random.Random(kind)) | {"feature_table_map": [1, 0, 1, 2]}
    options["embedding_specs"] = placed(real, [(9, 4), (7, 12), (0, 4)], torch.device("cpu"))
    ours, theirs = twins(SPLIT, options)
    for name in ("D_offsets", "feature_dims", "hash_size_cumsum", "rows_per_table", "max_counter"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    for name in ("total_hash_size", "total_hash_size_bits", "mixed_D", "is_nobag", "iter_cpu"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.weight_decay_mode == theirs.weight_decay_mode
    for module in (ours, theirs):
        module.update_hyper_parameters({"eps": 0.5})
    assert ours.optimizer_args._fields == theirs.optimizer_args._fields
    for name, value in ours.optimizer_args._asdict().items():
        if ours.fused.defaults.get(name) or type(value) is not float:  # those that have an effect
            assert value == pytest.approx(getattr(theirs.optimizer_args, name)), name


@pytest.mark.parametrize("kinds", [["INT8", "INT8"], ["INT4", "FP16"]])
def test_members_that_describe_a_quantized_module(kinds):
    shapes, host = zip((9, 5), (8, 16), kinds, strict=True), real.EmbeddingLocation.HOST
    specs = [("", rows, dim, real.SparseType[kind], host) for rows, dim, kind in shapes]
    options = {"embedding_specs": specs, "device": "cpu", "feature_table_map": [1, 0, 1]}
    ours, theirs = twins(QUANTIZED, options)
    for module in (ours, theirs):
        module.fill_random_weights()
    for name in ("D_offsets", "rows_per_table", "weights_tys", "weights_placements", "weights_dev"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    tables = ours.split_embedding_weights(split_scale_shifts=False)
    for start, index in zip(ours.weights_offsets, ours.feature_table_map, strict=True):
        rows = tables[index][0].flatten()
        assert torch.equal(ours.weights_host[start : start + len(rows)], rows)
    for _, _, dim, kind, _ in specs:
        sizes = [each.rounded_row_size_in_bytes(dim, kind, 16) for each in (fbgemm, real)]
        assert sizes[0] == sizes[1]
    assert fbgemm.FP8QuantizationConfig(4, 7).config == real.FP8QuantizationConfig(4, 7).config


@pytest.mark.parametrize("kind", ["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD"])
def test_variable_batch_sizes(hardware, kind):
    rng, specs = random.Random(0), placed(real, [(9, 4), (20, 12)], hardware)
    options = optimizer_options(kind, rng) | {"embedding_specs": specs}
    ours, theirs = twins(SPLIT, options | {"feature_table_map": [0, 0, 1]})
    for step in range(4):
        train_both([ours, theirs], [9, 9, 20], rng, hardware, weighted=step % 2, variable=True)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("location", ["MANAGED", "MANAGED_CACHING"])
def test_managed_tables_and_an_unflushed_checkpoint(hardware, location):
    if hardware.type == "cpu":
        pytest.skip("FBGEMM has these locations on a GPU only")
    rng = random.Random(0)
    specs = placed(real, [(300, 8)], hardware) + placed(real, [(500, 16)] * 2, hardware, location)
    options = optimizer_options("ADAM", rng) | {"embedding_specs": specs, "uvm_host_mapped": True}
    ours, theirs = twins(SPLIT, options)
    for _ in range(8):
        train_both([ours, theirs], [300, 500, 500], rng, hardware)
    resumed, _ = twins(SPLIT, options)
    resumed.load_state_dict(theirs.state_dict())
    assert_same_state(ours, theirs)
    assert_same_state(resumed, theirs)


@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
def test_dense_tables(hardware, pooling):
    on_cpu = hardware.type == "cpu"
    if on_cpu and pooling == "NONE":
        pytest.skip("on the CPU, FBGEMM's dense tables pool anyway")
    options = {
        "embedding_specs": [(7, 12), (5, 12 if pooling == "NONE" else 4), (11, 12)],
        "feature_table_map": [0, 1, 1, 2],
        "pooling_mode": real.PoolingMode[pooling],
        "use_cpu": hardware.type == "cpu",
    }
    (ours, theirs), rng = twins(DENSE, options), random.Random(0)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict())
    for variable in (False, pooling != "NONE" and not on_cpu):  # its CPU build ignores the sizes
        train_both([ours, theirs], [7, 5, 5, 11], rng, hardware, pooling == "SUM", variable)
        assert_close(ours.weights.grad, theirs.weights.grad)


@pytest.mark.parametrize("seed", range(9))
def test_quantized_tables(hardware, seed):
    rng, pooling = random.Random(seed), ["SUM", "MEAN", "NONE"][seed % 3]
    kinds = rng.sample(["INT8", "INT4", "INT2", "FP8", "FP16", "FP32"], 3)
    if hardware.type != "cpu":  # there, FBGEMM's INT2 disagrees with its own on the CPU
        kinds = ["INT4" if kind == "INT2" else kind for kind in kinds]
    if pooling == "NONE":  # so that few variants have to be compiled
        kinds = ["INT8", "INT4", "INT8"]
    dims = [32] * 3 if pooling == "NONE" else [16 * rng.randint(1, 9) for _ in kinds]
    places = ["HOST"] if hardware.type == "cpu" else ["DEVICE", "DEVICE", "MANAGED"]
    specs = [
        ("", 20, dim, real.SparseType[kind], real.EmbeddingLocation[rng.choice(places)])
        for kind, dim in zip(kinds, dims, strict=True)
    ]
    remappings = [torch.randint(-1, 20, (50,), dtype=torch.int32), None, None] if seed > 2 else None
    # FBGEMM looks an id of -1 up in the remapping, and on the CPU gives pruned FP8 ids a row.
    remappings = None if kinds[0] == "FP8" else remappings
    lowest = 0 if remappings or "FP8" in kinds else -1
    options = {
        "embedding_specs": specs,
        "index_remapping": remappings,
        "pooling_mode": real.PoolingMode[pooling],
        "output_dtype": real.SparseType.FP32,
        "row_alignment": rng.choice([None, 16]),
        "uvm_host_mapped": True,
        "device": hardware,
    }
    ours, theirs = twins(QUANTIZED, options)
    theirs.fill_random_weights()
    for (codes, header), kind in zip(theirs.split_embedding_weights(), kinds, strict=True):
        values = codes if header is None else header
        if kind != "FP8":
            dtype = torch.float32 if kind == "FP32" else torch.float16
            values.copy_(
                torch.randn(20, values.shape[1] // dtype.itemsize).to(dtype).view(torch.uint8)
            )
    ours.assign_embedding_weights(theirs.split_embedding_weights())
    ours.set_index_remappings([None] * 3)
    ours.load_state_dict(theirs.state_dict())
    views = (module.split_embedding_weights(False) for module in (ours, theirs))
    assert [[rows.shape for rows, _ in each] for each in views] == [
        [rows.shape for rows in ours.bags.padded_weights]
    ] * 2
    inputs = [
        each.int() for each in batch([50 if remappings else 20, 20, 20], [6] * 3, hardware, lowest)
    ]
    inputs += [torch.randn(len(inputs[0]), device=hardware)] * (pooling == "SUM")
    output, expected = ours(*inputs), theirs(*inputs)
    precision = 1e-6 if hardware.type == "cpu" else 1e-3  # on a GPU, FBGEMM decodes in fp16
    tables = dims[:1] if pooling == "NONE" else dims
    for found, wanted in zip(output.split(tables, 1), expected.split(tables, 1), strict=True):
        torch.testing.assert_close(
            found, wanted, rtol=1e-5, atol=precision * float(wanted.abs().max())
        )


@pytest.mark.parametrize("name", [name for name in fbgemm.__all__ if hasattr(real, name)])
def test_names_have_the_same_values_and_arguments(name):
    ours, theirs = getattr(fbgemm, name), getattr(real, name)
    if inspect.isroutine(ours):
        assert list(inspect.signature(ours).parameters) == [*inspect.signature(theirs).parameters]
    elif not inspect.isclass(ours):
        assert ours == theirs
    elif issubclass(ours, enum.Enum):
        for member in theirs:
            assert (ours(member).name, ours(member).value) == (member.name, member.value)
            assert ours(member) == member
    elif dataclasses.is_dataclass(ours):
        assert dataclasses.asdict(ours()).items() >= dataclasses.asdict(theirs()).items()
    elif issubclass(ours, torch.nn.Module):
        for method in ("__init__", "forward"):
            own, wanted = (
                [
                    (p.name, p.default)
                    for p in inspect.signature(getattr(each, method)).parameters.values()
                ]
                for each in (ours, theirs)
            )
            assert own[: len(wanted)] == wanted
    elif issubclass(ours, tuple):
        assert (ours._fields, ours._field_defaults) == (theirs._fields, theirs._field_defaults)


@pytest.mark.parametrize("method", ["as_int", "as_dtype", "bit_rate", "align_size"])
def test_sparse_types_answer_alike(method):
    for member in real.SparseType:
        assert getattr(fbgemm.SparseType(member), method)() == getattr(member, method)()
