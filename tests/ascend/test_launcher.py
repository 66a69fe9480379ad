"""The bytes that a C++ launcher passes, read as the lowered kernel would read them."""

import ast
import re
import struct
from typing import NamedTuple

import pytest
from click.testing import CliRunner

from kernelgen import cli
from kernelgen.build.ascend import compile_ahead
from kernelgen.build.request import Request
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.backends import ASCEND
from kernelgen.genscript.dtypes import FP16
from kernelgen.genscript.operators.embedding import Lookup, SampleGradient
from kernelgen.genscript.output import write_files
from kernelgen.genscript.render import render_launcher, render_variant
from tests.ascend import lowering, recording
from tests.ascend.recording import FIRST_KERNEL, STREAM, SYNC_ADDRESS, WORKSPACE

CORES = 40
CODES = {"ptr": "Q", "i64": "q", "i32": "i", "float": "f"}


class Layout(NamedTuple):
    chip: str
    mode: str
    before: dict[str, int]
    pointers_after: int
    dynamic_buffer: int


LOCK_AND_WORKSPACE = {"sync_block_lock": 0, "workspace_addr": 0}
LAYOUTS = [
    Layout("Ascend910B4", "simd", {"ffts_addr": SYNC_ADDRESS, **LOCK_AND_WORKSPACE}, 0, 0),
    Layout("Ascend910_9391", "simd", {"ffts_addr": SYNC_ADDRESS, **LOCK_AND_WORKSPACE}, 0, 0),
    Layout("Ascend950PR_9579", "simd", LOCK_AND_WORKSPACE, 0, 0),
    Layout("Ascend950PR_9579", "mixed", LOCK_AND_WORKSPACE, 0, 221184),
    Layout("Ascend950PR_9579", "simt-only", {}, 2, 122880),
]


def run(*arguments):
    return CliRunner().invoke(cli.main, list(map(str, arguments)))


def one_variant_of_each_pipeline():
    found = {}
    for operator, variants in Request().variants().items():
        for variant in variants if ASCEND in operator.backends else ():
            found.setdefault(variant.source_template(ASCEND), variant)
    return [variant for variant in found.values() if variant.pipeline]


class Rendered(NamedTuple):
    layout: Layout
    sources: dict
    recorder: recording.Recorder


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda each: f"{each.chip}-{each.mode}")
def rendered(request, tmp_path_factory):
    layout, folder = request.param, tmp_path_factory.mktemp("launchers")
    target = LaunchTarget.parse(layout.chip, layout.mode)
    variants = one_variant_of_each_pipeline()
    files = {}
    for variant in variants:
        files |= render_variant(variant, ASCEND) | render_launcher(variant, ASCEND, target)
    write_files(files, folder)
    sources = {v: folder / "ascend" / v.operator / v.source_name(ASCEND) for v in variants}
    launchers = {v: path.with_name(f"{v.name}_launcher.cpp") for v, path in sources.items()}
    return Rendered(layout, sources, recording.Recorder(launchers, folder))


def distinct_values(variant):
    """Every other optional tensor is absent."""
    values = {name: 101 + at for at, name in enumerate(recording.names(variant))}
    (entry,) = variant.entries
    values |= {each.name: values[each.name] << 36 for each in entry.tensors}
    values |= {each.name: 0 for each in [each for each in entry.tensors if each.optional][::2]}
    return values | {each.name: 1 for each in entry.scalars if each.python_type == "bool"}


def python_parameters(source, kernel):
    (function,) = (
        node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == kernel
    )
    return [each.arg for each in function.args.args if not each.arg.isupper()]


def entry_format(ir, kernel):
    """The lowered function's parameters as a `struct` format, each aligned to its size."""
    (parameters,) = re.findall(rf"^define dso_local void @{kernel}\((.*)\) ", ir, re.MULTILINE)
    return "@" + "".join(CODES[each.split()[0]] for each in parameters.split(", "))


def test_block_matches_the_lowered_kernel(rendered):
    layout = rendered.layout
    target = LaunchTarget.parse(layout.chip, layout.mode)
    for variant, source in rendered.sources.items():
        lowering.in_worker(compile_ahead, variant, source, target, print)
        values = distinct_values(variant)
        status, calls = rendered.recorder.launch(variant, values, CORES)
        kernels = variant.pipeline.kernels
        assert (status, len(calls)) == (0, len(kernels))

        values |= {f"has_{name}": int(value != 0) for name, value in values.items()}
        values |= {"workspace": WORKSPACE, "cores": CORES}
        for index, (kernel, call) in enumerate(zip(kernels, calls, strict=True)):
            ir = source.with_name(target.object_name(variant.name, kernel.name)).read_text()
            form = entry_format(ir, kernel.name) + "P"  # and the debug slot
            programs = CORES if kernel.on_every_core else 1
            assert call.size == struct.calcsize(form)
            assert struct.unpack_from(form, call.block) == (
                *layout.before.values(),
                *(values[name] for name in python_parameters(source, kernel.name)),
                *(programs, 1, 1),
                *[0] * (layout.pointers_after + 1),
            )
            launched = (call.kernel, call.programs, call.stream, call.dynamic_buffer)
            assert launched == (FIRST_KERNEL + index, programs, STREAM, layout.dynamic_buffer)


def test_header_fields_are_those_of_the_mode(rendered):
    for variant, source in rendered.sources.items():
        text = source.with_name(f"{variant.name}_launcher.cpp").read_text()
        named = re.findall(r"ffts_addr|sync_block_lock|workspace_addr", text)
        assert list(dict.fromkeys(named)) == list(rendered.layout.before)


def test_workspace_is_zeroed_first_and_errors_stop_the_launch(rendered):
    variant = next(each for each in rendered.sources if isinstance(each, Lookup))
    recorder, values = rendered.recorder, distinct_values(variant)
    recorder.launch(variant, values, CORES)
    assert list(recorder.zeroed) == [WORKSPACE, CORES * 128, 0]
    for cores, workspace in ((0, WORKSPACE), (CORES, None)):
        assert recorder.launch(variant, values, cores, workspace) == (100000, [])
    recorder.launch_status.value = 507
    status, calls = recorder.launch(variant, values, CORES)
    recorder.launch_status.value = 0
    assert (status, len(calls)) == (507, 1)


def test_a_kernel_that_takes_the_compilers_lock_is_refused(tmp_path):
    variant = SampleGradient(FP16)
    text = render_variant(variant, ASCEND)[f"ascend/embedding/{variant.source_name(ASCEND)}"]
    source = tmp_path / "scattered.py"
    source.write_text(text.replace("results, lanes < count)", "results, results > 0)"))
    with pytest.raises(lowering.LoweringError, match="sync_block_lock_layout, which its launcher"):
        lowering.in_worker(compile_ahead, variant, source, LaunchTarget.parse("910B"), print)


def test_render_adds_launchers_and_check_knows_their_mode(tmp_path):
    request = ("render", "--optimizer", "sgd", "--weights-dtype", "fp16", "--out", tmp_path)
    mixed = ("--arch", " ascend950pr_9579", "--launch-mode", "MIXED")
    result = run(*request, *mixed)
    assert "launchers for Ascend950PR_9579 in mixed mode" in result.output
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["ascend"]
    for name in (Lookup(FP16).name, "update_sgd_fp16"):
        assert "workspace_addr" in (tmp_path / f"ascend/embedding/{name}_launcher.cpp").read_text()
    assert run(*request, *mixed, "--check").exit_code == 0
    assert run(*request, *mixed[:3], "simt-only", "--check").exit_code == 1


def build_for(folder):
    request = ("--optimizer", "sgd", "--weights-dtype", "fp32", "--arch", "910b", "--out", folder)
    result = run("build", *request)
    return result.exit_code, result.output


def test_build_writes_the_object_files_that_the_header_names(tmp_path):
    status, output = lowering.in_worker(build_for, tmp_path)
    assert status == 0, output
    folder = tmp_path / "ascend/embedding"
    named = re.findall(r"\S+\.o$", (folder / "update_sgd_fp32_launcher.h").read_text(), re.M)
    assert len(named) == 2
    assert all("define dso_local void" in (folder / name).read_text() for name in named)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch Ascend910B4 --launch-mode mixed", "Ascend910B4 has no mixed launch mode"),
        ("--arch 910_93 --launch-mode simt-only", "Ascend910_9391 has no simt-only launch mode"),
        ("--arch Ascend123", "no Ascend chip 'Ascend123'"),
        ("--arch z80", "no arch 'z80'"),
        ("--arch 910B4,950", "910B4 and 950 each need an --out of their own"),
        ("--launch-mode simd", "--launch-mode needs an Ascend chip"),
        ("--arch gfx942 --launch-mode simd", "--launch-mode needs an Ascend chip"),
        ("--backend cpu --arch Ascend910B4", "needs --backend ascend"),
    ],
)
def test_impossible_targets_are_refused_by_name(tmp_path, options, message):
    result = run("render", *options.split(), "--out", tmp_path / "out")
    assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "out").exists()


def test_arch_narrows_another_backend_to_one_target():
    request = Request(archs=["AVX2"])
    (backend,) = request.chosen_backends()
    targets = request.targets(backend, print)
    assert (backend.name, [each.name for each in targets]) == ("cpu", ["avx2"])
