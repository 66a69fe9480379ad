"""Backends and implementations are data, and the spec hash covers what a library depends on."""

import re
from dataclasses import dataclass, replace

import pytest
import torch

from kernelgen.build.request import Request
from kernelgen.genscript.backends import ASCEND, BACKENDS, CPU, CUDA, HIP, cuda_targets_for
from kernelgen.genscript.dtypes import BF16, FP32
from kernelgen.genscript.errors import SpecError, UnsupportedToolchain
from kernelgen.genscript.operators import delta_rule
from kernelgen.genscript.operators.delta_rule import Chunked, Recurrent, StatePass
from kernelgen.genscript.operators.embedding import Sort
from kernelgen.genscript.render import render_variant
from kernelgen.runtime import loader
from kernelgen.runtime.devices import RUNTIMES


def one_variant_of_each_template(backend):
    operators = Request().variants().items()
    served = (each for operator, all_ in operators if backend in operator.backends for each in all_)
    return {variant.source_template(backend): variant for variant in served}.values()


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=str)
def test_a_backend_under_another_name_gets_the_same_kernels(backend, monkeypatch):
    twin = replace(backend, name="twin")
    adopted = [
        replace(each, backends=(*each.backends, twin)) if backend in each.backends else each
        for each in delta_rule.WithHopperKernel.implementations
    ]
    monkeypatch.setattr(delta_rule.WithHopperKernel, "implementations", adopted)

    def sources(variant, on):
        files = render_variant(variant, on)
        del files[f"{variant.folder(on)}/{variant.name}.py"]
        texts = (text.replace(variant.symbol_prefix(on), "") for text in files.values())
        return [text.split("\n", 2)[2] for text in texts]  # without the banner

    for variant in one_variant_of_each_template(backend):
        assert sources(variant, twin) == sources(variant, backend)


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=str)
def test_rendered_source_does_not_import_the_generator(backend):
    for variant in one_variant_of_each_template(backend):
        for text in render_variant(variant, backend).values():
            assert not re.search(r"^\s*(from|import) kernelgen\.genscript", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("variant", "backend", "folder"),
    [
        (Chunked(BF16, 128, 128), CUDA, "hopper"),
        (Chunked(BF16, 128, 128).fallback(), CUDA, "triton"),
        (Chunked(BF16, 100, 128), CUDA, "triton"),
        (Chunked(FP32, 128, 128), CUDA, "triton"),
        (StatePass(BF16, 128, 128, chunk_size=32), CUDA, "triton"),
        (Chunked(BF16, 128, 128), HIP, "triton"),
        (Chunked(BF16, 128, 128), CPU, "cpu"),
        (Recurrent(BF16, 128, 128), CUDA, "simt"),
        (Recurrent(BF16, 128, 128), ASCEND, "triton"),
    ],
)
def test_the_first_implementation_that_fits_is_chosen(variant, backend, folder):
    assert variant.source_template(backend).startswith(f"{folder}/")
    assert variant.is_compiled(backend) == (folder != "triton")


@pytest.mark.parametrize(
    ("capability", "has_library", "is_tuned"),
    [(90, True, True), (90, False, False), (80, True, False), (100, True, False)],
)
def test_a_device_falls_back_from_what_it_cannot_run(
    monkeypatch, capability, has_library, is_tuned
):
    class Binding:
        class library:
            def path(device):
                if not has_library:
                    raise UnsupportedToolchain("no nvcc")

    targets = cuda_targets_for(capability)
    monkeypatch.setattr(RUNTIMES["cuda"], "targets", lambda device: targets)
    monkeypatch.setattr(loader, "backend_for", lambda device: CUDA)
    monkeypatch.setattr(loader, "load", lambda variant, device: Binding)
    chosen = loader.runnable(Chunked(BF16, 128, 128), torch.device("cuda:0"))
    assert (chosen.implementation(CUDA) is delta_rule.HOPPER) == is_tuned


@dataclass(frozen=True)
class Edited(Sort):
    choice: object = None

    def __repr__(self):
        return "always the same"


def test_the_spec_hash_follows_choices_and_arguments_but_not_documentation(monkeypatch):
    choices = (None, 1, "1", FP32, BF16, (1, 2), frozenset("ab"), frozenset("ac"))
    assert len({Edited(each).spec_hash for each in choices}) == len(choices)
    with pytest.raises(SpecError, match="cannot hold a function"):
        Edited(lambda: None).spec_hash  # noqa: B018

    (entry,), before = Sort().entries, Sort().spec_hash
    first, *rest = entry.arguments
    for change, is_same in (({"doc": "new"}, True), ({"dtype": FP32}, False)):
        edited = replace(entry, arguments=(replace(first, **change), *rest))
        monkeypatch.setattr(Sort, "entries", (edited,))
        assert (Sort().spec_hash == before) == is_same
