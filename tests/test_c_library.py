"""Rendered folders as C and C++ programs use them, through their headers and CMake."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from kernelgen import EmbeddingBags, Table, VirtualTable, sampling
from kernelgen.build.package import render
from kernelgen.build.request import Request
from kernelgen.build.toolchains import TOOLCHAINS, output_of
from kernelgen.genscript.backends import BACKENDS, CPU
from kernelgen.quantized import quantize
from kernelgen.runtime.devices import RUNTIMES
from tests.hip.code_objects import ASSEMBLED, amd_compiler
from tests.processes import ROOT, run_python
from tests.serving.rig import changes
from tests.test_docs import blocks_of

PAGE, EXAMPLE = ROOT / "docs/c-library.md", ROOT / "examples/serve_in_cpp"
CPU_ARCH = RUNTIMES["cpu"].targets(torch.device("cpu"))[0].name  # so both give the same bits

KEYWORDS = """from kernelgen import spec
@spec.optimizer
class Odd:
    default: float = 0.5
    new: float = float("inf")
    def update(self, w, g):
        return w - self.default * g / self.new
"""


def run(*command, status=0, **options):
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    assert result.returncode == status, result.stdout.decode()
    return result.stdout.decode()


def rendered(folder, **request):
    render(Request(**request), folder, print)


def test_all_headers_compile_together_with_the_bindings_layout(tmp_path):
    (tmp_path / "odd.py").write_text(KEYWORDS)
    lines = ["#include <stddef.h>"]
    for request in (Request(), Request(spec_files=[tmp_path / "odd.py"])):
        render(request, tmp_path / "out", print)
        for operator, variants in request.variants().items():
            for backend, variant in ((at, each) for at in operator.backends for each in variants):
                if variant.is_compiled(backend):
                    lines += layout_checks(variant, backend)
    lines.append(
        "kernelgen_cpu_embedding_update_odd_fp32_settings odd = {.default_ = 1, .new_ = 2};"
    )
    for compiler, standard, name in (("gcc", "c11", "all.c"), ("g++", "c++20", "all.cpp")):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        strict = ("-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only")
        run(compiler, f"-std={standard}", *strict, "-Iout", name, cwd=tmp_path)


def layout_checks(variant, backend):
    yield f'#include "{variant.folder(backend)}/{variant.name}.h"'
    for entry in variant.entries:
        struct = f"{variant.symbol_prefix(backend)}_{entry.name}_args"
        for name, offset in entry.offsets.items():
            yield f'static_assert(offsetof({struct}, {name}) == {offset}, "");'


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The manual's project, with more variants and a second program."""
    folder = tmp_path_factory.mktemp("my project")
    names = ("lookup_fp32", "lookup_fp16", "update_adagrad_fp32")
    rendered(folder / "kernels", backends=["cpu"], selectors=[f"embedding.{x}" for x in names])
    (folder / "pool.c").write_text(*blocks_of(PAGE, "c"))
    (cmake,) = blocks_of(PAGE, "cmake")
    cmake += f'add_executable(calls "{Path(__file__).with_name("c_library_calls.cpp")}")\n'
    cmake += "target_link_libraries(calls PRIVATE kernels)\n"
    (folder / "CMakeLists.txt").write_text(cmake.replace("avx2", CPU_ARCH))
    run("cmake", "-B", "build", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    return folder / "build"


def test_the_manuals_program(project):
    assert run(project / "pool") == "6 8\n"


def test_each_variant_of_one_entry_is_the_one_that_runs(project):
    assert run(project / "calls", "variants") == "3 2\n"


def test_a_zeroed_fault_record_reports_a_bad_id(project):
    assert run(project / "calls", "fault") == "1 99\n"


def test_named_settings_are_those_that_the_kernel_reads(project):
    # Adagrad's first step is lr * g / (|g| + eps): 0.01 by default, and then 0.5 * 3 / (3 + 1).
    assert run(project / "calls", "settings") == "-0.01 -0.375\n"


def test_every_symbol_carries_its_variants_name(project):
    listing = run("nm", "-AC", "--defined-only", "--extern-only", project / "libkernels.a")
    symbols = re.findall(r"libkernels\.a:(\w+)\.cpp\.o:\w+ \w (.*)", listing)
    assert len({variant for variant, _ in symbols}) == 3
    for variant, symbol in symbols:
        if not re.search(r"std::|__gxx_", symbol):
            assert f"kernelgen_cpu_embedding_{variant}" in symbol


def configure(folder, call, *options, languages="CXX", status=0):
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.21)\nproject(p LANGUAGES {languages})\n"
        f"include(kernels/kernelgen.cmake)\nkernelgen_add_library(kernels {call})\n"
    )
    return " ".join(run("cmake", "-B", "build", *options, cwd=folder, status=status).split())


def test_cmake_names_a_mistake(tmp_path):
    rendered(tmp_path / "kernels", backends=["cpu", "cuda"], selectors=["embedding.sort"])
    for call, message in {
        "VARIANTS embedding.sort": "usage: kernelgen_add_library",
        "ARCH sm_75": "has no target sm_75, only avx2, avx512, generic, portable, sm_80, sm_90",
        "ARCH avx2 avx512": "one target for the cpu backend",
        "ARCH SM_90": "sm_90 needs enable_language(CUDA)",
        "ARCH avx2 VARIANTS Embedding.Sort embedding.srot": "no C++ source of embedding.srot for",
    }.items():
        assert message in configure(tmp_path, call, status=1)


def cuda_options():
    return [f"-DCMAKE_CUDA_COMPILER={TOOLCHAINS['cuda'].required_compiler()[0]}"]


def hip_options():
    """CMake takes clang, and no wrapper. The assembled ROCm lacks clang's own runtime library."""
    with amd_compiler() as compiler:
        if not Path(compiler[0]).is_relative_to(ASSEMBLED):
            return []
        clang = output_of(*compiler, "-print-prog-name=clang++").strip()
    paths = f"--rocm-path={ASSEMBLED} --rocm-device-lib-path={ASSEMBLED}/lib/amdgcn/bitcode"
    return [
        f"-DCMAKE_HIP_COMPILER={clang}",
        f"-DCMAKE_HIP_COMPILER_ROCM_ROOT={ASSEMBLED}",
        f"-DCMAKE_HIP_FLAGS=--hip-version=7.1.0 {paths}",
        "-DCMAKE_HIP_STANDARD_LIBRARIES=--rtlib=libgcc -Wl,--allow-shlib-undefined",
        "-DCMAKE_TRY_COMPILE_PLATFORM_VARIABLES=CMAKE_HIP_STANDARD_LIBRARIES",
    ]


GPU_OPTIONS = {"cuda": cuda_options, "hip": hip_options}


def test_cmake_compiles_a_variant_only_for_targets_that_it_serves(tmp_path):
    names = [
        "embedding.sort",
        "delta_rule.chunked_bf16_k128_v128",
        "delta_rule.chunked_fp32_k128_v128",
    ]
    rendered(tmp_path / "kernels", archs=["sm_86"], selectors=names)
    options = ("-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *cuda_options())
    for arch, expected in {
        "portable": {"sort": ["80", "90"], "chunked_bf16_k128_v128": ["90a"]},
        "sm_86": {"sort": ["86"]},
    }.items():
        configure(tmp_path, f"ARCH {arch}", *options, languages="CUDA")
        jobs = json.loads((tmp_path / "build/compile_commands.json").read_text())
        found = {
            Path(x["file"]).stem: re.findall(r"arch=compute_(\w+)", x["command"]) for x in jobs
        }
        assert found == expected


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Builds the example's program for a backend."""
    folder = tmp_path_factory.mktemp("my build")
    rendered(folder / "kernels", operators=["quantized", "sampling", "serving"])

    def build(backend, *options):
        run("cmake", "-S", EXAMPLE, "-B", folder, f"-DCPU_ARCH={CPU_ARCH}", *options)
        run("cmake", "--build", folder, "--target", f"serve_{backend}")
        return folder / f"serve_{backend}"

    return build


@pytest.fixture(scope="module")
def serve(example):
    return example("cpu")


def test_the_example_counts(serve, tmp_path):
    run_python(EXAMPLE / "write_tables.py", tmp_path / "counting.rows")
    assert run(serve, tmp_path / "counting.rows", 0, 7).endswith("token 8\n")
    assert not re.search("python|torch", run("ldd", serve).replace(os.fspath(serve), ""))


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_the_example_serves_as_the_modules_do(example, hardware, backend, tmp_path, pooling):
    options = ()
    if backend is not CPU:
        arch = RUNTIMES[backend.name].targets(hardware)[0].name
        options = f"-D{backend.language}_ARCH={arch}", *GPU_OPTIONS[backend.name]()
    assert_serves_as_modules(example(backend.name, *options), hardware, tmp_path, pooling)


def assert_serves_as_modules(serve, device, folder, pooling):
    torch.manual_seed(0)
    tables = [
        VirtualTable(24, "user", init_range=(-1, 2), padding_id=5),
        VirtualTable(10, "item", unknown_ids="zeros"),
    ]
    bags = EmbeddingBags(tables, pooling=pooling, feature_tables=[1, 0, 1])
    served = quantize(bags, "int8", path=folder / "my tables.rows")
    ids = [-7, 2**60, *range(38)]
    rows = {table.name: changes(ids, dim=table.dim) for table in tables}
    served.apply(rows, since=None, until="first")
    change = changes([3, 77], deleted=[4], dim=24)  # these go to the file's log
    served.apply({"user": change, "item": []}, since="first", until="next")

    request = [[-7, 3, 999], [2**60, 5, 3, 4, 77, -(2**63)], []]
    batch = [id for bag in request for id in bag], [0, 3, 9, 9]
    logits = served.to(device)(*(torch.tensor(each, device=device) for each in batch))
    tokens = set()
    for seed in range(8):
        printed = run(serve, served.path, seed, *(",".join(map(str, bag)) for bag in request))
        (_, *numbers), (_, token) = map(str.split, printed.splitlines())
        assert torch.equal(torch.tensor([list(map(float, numbers))]), logits.cpu())
        options = {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "seed": seed, "offset": 0}
        assert int(token) == sampling.sample(logits, **options).item()
        tokens.add(token)
    assert len(tokens) > 2


def test_the_example_refuses_what_it_cannot_serve(serve, tmp_path):
    path = tmp_path / "tables.rows"
    quantize(EmbeddingBags([VirtualTable(8, "a"), Table(4, 8, name="b")]), "int8", path=path)
    assert 'not virtual with int8 rows: "b"' in run(serve, path, 0, 1, 1, status=1)
    quantize(EmbeddingBags([VirtualTable(8, "a")]), "int8", path=path)
    assert "'1x' is not an int64" in run(serve, path, 0, "1x", status=1)
    assert "a bag for each of 1 features" in run(serve, path, 0, 1, 1, status=1)
    whole, damaged = path.read_bytes(), tmp_path / "damaged.rows"
    for message, contents in {
        "not a serving file": b"",
        "cut short": whole[:-1],
        "damaged header": whole[:40] + b"\xff" + whole[41:],
        "is damaged": whole[:300] + bytes([whole[300] ^ 1]) + whole[301:],
    }.items():
        damaged.write_bytes(contents)
        assert message in run(serve, damaged, 0, 1, status=1)


@pytest.mark.parametrize(("backend", "arch"), [("cuda", "sm_90"), ("hip", "gfx942")])
def test_the_example_compiles_and_links_for_gpus(example, backend, arch):
    chosen = f"-D{BACKENDS[backend].language}_ARCH={arch}", "-DCMAKE_HIP_ARCHITECTURES=gfx942"
    program = example(backend, *chosen, *GPU_OPTIONS[backend]())
    symbols = run("nm", "--defined-only", program)
    assert f"kernelgen_{backend}_sampling_sampler_fp32_strict_draw" in symbols
    assert f"kernelgen_{CPU.name}_serving_upkeep_checksum" in symbols
    assert arch.encode() in program.read_bytes()
