"""Each kind of lookup as the launches that a package holds, run here without a compiler."""

import subprocess

import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, Table, delta_rule, fbgemm, optim, rowwise, shipping
from kernelgen.build.toolchains import TOOLCHAINS
from kernelgen.genscript import cpp
from kernelgen.genscript.backends import CPU
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.native.library import Case, NativeLibrary
from kernelgen.genscript.native.render import render_native
from kernelgen.genscript.output import write_files
from kernelgen.quantized import quantize
from kernelgen.runtime.operators import SIGNATURES
from kernelgen.shipping.library import COMPILE_FLAGS
from kernelgen.shipping.lowering import lowered


def bags(device, pooling="sum", second=torch.float32, **options):
    tables = [Table(9, 8, "user"), Table(7, 8, "item", padding_id=0, dtype=second)]
    return EmbeddingBags(tables, pooling, device, feature_tables=[1, 0], **options)


def fused(device):
    module = bags(device)
    optim.SGD(module)
    return module


def apart(device):
    module = bags(device)
    module.weight.user.data = torch.randn(9, 8, device=device)
    return module


def pruned(device):
    module = quantize(bags(device), "int8")
    module.set_remappings({"item": torch.tensor([2, -1, 0, 1, 6, 5, -1], device=device)})
    return module


def dense_adapter(device):
    module = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(
        [(7, 8), (9, 12)], use_cpu=device.type == "cpu"
    )
    nn.init.normal_(module.weights)
    return module


MODULES = {
    "max": lambda device: bags(device, "max"),
    "none": lambda device: bags(device, "none"),
    "two types": lambda device: bags(device, "mean", torch.float16),
    "fused": fused,
    "apart": apart,
    "dense adapter": dense_adapter,
    "two formats": lambda device: quantize(bags(device), {"user": "int8", "item": "int4"}),
    "quantized none": lambda device: quantize(bags(device, "none"), "int8"),
    "int8 output": lambda device: quantize(bags(device), "int8", output_dtype=torch.uint8),
    "pruned": pruned,
}


def batch(samples, device):
    offsets = torch.arange(0, 4 * samples + 1, 2, device=device)
    return torch.randint(7, (4 * samples,), device=device), offsets


def lowered_for_any_batch(module, inputs):
    shapes = [{0: torch.export.Dim.AUTO}] * len(inputs)
    launches = lowered(torch.export.export(module, inputs, dynamic_shapes=shapes))
    assert "shipped_" in launches.code and "embedding_bags" not in launches.code
    texts = [x for node in launches.graph.nodes for x in node.args if isinstance(x, str)]
    assert "\n" not in "".join(texts)  # on a GPU, Inductor copies them into comments
    return launches


@pytest.mark.parametrize("name", MODULES)
def test_launches_give_what_the_module_does(hardware, name):
    module = MODULES[name](hardware)
    launches, inputs = lowered_for_any_batch(module, batch(3, hardware)), batch(5, hardware)
    assert torch.equal(launches(*inputs), module(*inputs))


def test_stored_rows_are_as_wide_as_their_bytes():
    module = quantize(bags("cpu", "none"), "int8", output_dtype="stored")
    launches, inputs = lowered_for_any_batch(module, batch(3, "cpu")), batch(5, "cpu")
    assert torch.equal(launches(*inputs), module(*inputs))


def test_weights_and_variable_batches_are_kept(hardware):
    module, (indices, offsets) = bags(hardware), batch(3, hardware)
    inputs = indices, offsets, torch.randn(len(indices), device=hardware).half()
    sizes = {"batch_sizes": [[1, 3], [2, 0]]}
    launches = lowered(torch.export.export(module, inputs, sizes))
    assert torch.equal(launches(*inputs, **sizes), module(*inputs, **sizes))


def test_offsets_that_fit_no_batch_are_refused(hardware):
    launches = lowered_for_any_batch(bags(hardware), batch(3, hardware))
    indices, offsets = batch(5, hardware)
    with pytest.raises(ValueError, match="got 10 entries for 2 features"):
        launches(indices, offsets[:-1])


class Calling(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.own = function, nn.ModuleDict(modules)

    def forward(self, *inputs):
        return self.function(*inputs)


def test_what_cannot_be_packaged_is_refused_and_nothing_is_written(tmp_path):
    module, vectors = bags("cpu"), torch.ones(1, 2, 1, 16)

    def with_table(table, *inputs):
        return torch.func.functional_call(module, {"weight.user": table}, inputs)

    def state_pass(k):
        return delta_rule.chunk_gated_delta_rule_fwd_h(k, k, k)[0]

    def program(function, *inputs):
        return torch.export.export(Calling(function, bags=module), inputs)

    cases = {
        "takes the result of torch.export.export, got EmbeddingBags": module,
        "must be that of a file": {"a/b": program(torch.sin, vectors)},
        "none of kernelgen's operators": program(torch.sin, vectors),
        "delta_rule_state_pass cannot be packaged": program(state_pass, vectors),
        "depend on the program's inputs": program(with_table, torch.ones(9, 8), *batch(2, "cpu")),
    }
    for message, programs in cases.items():
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
            shipping.package(programs, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_every_built_in_signature_compiles_as_cpp(tmp_path):
    """A new limit or default may use Python that has no spelling there."""
    cases = [Case(each, each.example_choices, CPU) for each in dict.fromkeys(SIGNATURES.values())]
    built_in = tuple(case for case in cases if case.variant.is_built_in)
    assert len(built_in) > 20
    write_files(render_native(NativeLibrary(built_in)), tmp_path / "source")
    checks = ("-fsyntax-only", "-DUSE_CUDA", "-Wall", "-Werror", "source/kernelgen_operators.cpp")
    compiler = TOOLCHAINS[CPU.name].required_compiler()
    subprocess.run([*compiler, *COMPILE_FLAGS, *checks], cwd=tmp_path, check=True)


def test_a_row_operator_keeps_the_name_that_programs_store():
    """The name ends in a digest of its interface, which a change to the generator could alter."""
    program = torch.export.export(Calling(rowwise.rms_norm), (torch.ones(2, 8), torch.ones(8)))
    assert "kernelgen.rowwise_rms_norm_e66149a4.default" in program.graph_module.code


def test_python_that_cpp_lacks_is_named():
    with pytest.raises(SpecError, match=r"'sum\(sizes\)' has no spelling in C\+\+"):
        cpp.expression("1 + sum(sizes)")
