"""The bytes that a C++ launcher passes, read as the lowered kernel would read them."""

import ast
import os
import re
import runpy
import struct
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
from click.testing import CliRunner

from kernelgen import cli, operators
from kernelgen.build.ascend import compile_ahead, object_code
from kernelgen.build.request import Request
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.ascend.launchers import launchers_of
from kernelgen.genscript.ascend.steps import SCRATCH_BYTES
from kernelgen.genscript.backends import ASCEND
from kernelgen.genscript.dtypes import FP16, FP32
from kernelgen.genscript.operators.embedding import Lookup, SampleGradient, Sort
from kernelgen.genscript.output import write_files
from kernelgen.genscript.render import render_launcher, render_variant
from tests.ascend import hosts, lowering, recording
from tests.ascend.hosts import CORES
from tests.ascend.recording import FIRST_KERNEL, STREAM, SYNC_ADDRESS, WORKSPACE

INVALID = 100000  # ACL_ERROR_INVALID_PARAM
TRITON_CODES = {"i64": "q", "i32": "i", "fp32": "f"}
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


def one_variant_of_each_template():
    found = {}
    for operator, variants in Request(weights_dtypes=["bf16"]).variants().items():
        for variant in variants if ASCEND in operator.backends else ():
            found.setdefault(variant.source_template(ASCEND), variant)
    return [each for each in found.values() if not isinstance(each, Sort)]


class Rendered:
    def __init__(self, layout, folder, without="", variants=()):
        self.layout, self.target = layout, LaunchTarget.parse(layout.chip, layout.mode, without)
        self.sources, self.launchers, files = {}, {}, {}
        for variant in variants or one_variant_of_each_template():
            files |= render_variant(variant, ASCEND) | render_launcher(variant, ASCEND, self.target)
            name = f"{variant.folder(ASCEND)}/{variant.source_name(ASCEND)}"
            self.sources[variant] = folder / name
            found = launchers_of(variant, files[name], self.target)
            self.launchers[variant] = [each for each in found if not each.obstacle]
            assert without or variants or found == self.launchers[variant]
        write_files(files, folder)
        callable_ = {v: (self.cpp_of(v), own) for v, own in self.launchers.items() if own}
        self.recorder = recording.Recorder(callable_, folder)

    def cpp_of(self, variant):
        return self.sources[variant].with_name(f"{variant.name}_launcher.cpp")


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda each: f"{each.chip}-{each.mode}")
def rendered(request, tmp_path_factory):
    return Rendered(request.param, tmp_path_factory.mktemp("launchers"))


def distinct_values(launcher):
    """Every other optional tensor is absent."""
    values = {name: 101 + at for at, name in enumerate(recording.names(launcher))}
    entry = launcher.entry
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
    halves = re.findall(rf"^define dso_local void @{kernel}(?:_mix_ai.)?\((.*)\) ", ir, re.M)
    (form,) = {"".join(CODES[x.split()[0]] for x in each.split(", ")) for each in halves}
    return f"@{form}"


def arguments_in(call, form, layout):
    """The kernel's own, once the rest of the block is seen to be right."""
    form += "P"  # the debug slot
    assert (call.size, call.stream) == (struct.calcsize(form), STREAM)
    assert call.dynamic_buffer == layout.dynamic_buffer
    fields, first, last = struct.unpack_from(form, call.block), len(layout.before), -4
    last -= layout.pointers_after
    assert fields[last:] == (call.programs, 1, 1, *[0] * (layout.pointers_after + 1))
    return dict(zip(layout.before, fields, strict=False)), fields[first:last]


def test_a_pipelines_block_matches_the_lowered_kernel(rendered):
    layout, target = rendered.layout, rendered.target
    for variant, source in rendered.sources.items():
        if not variant.pipeline:
            continue
        lowering.in_worker(compile_ahead, variant, source, target, print)
        (launcher,) = rendered.launchers[variant]
        values, kernels = distinct_values(launcher), variant.pipeline.kernels
        status, calls = rendered.recorder.launch(variant, launcher, values, CORES)
        assert status == 0

        values |= {f"has_{name}": int(value != 0) for name, value in values.items()}
        values |= {"workspace": WORKSPACE, "cores": CORES}
        pairs = zip(kernels, [each for each in calls if each.kernel], strict=True)
        for index, (kernel, call) in enumerate(pairs):
            ir = source.with_name(target.object_name(variant.name, kernel.name)).read_text()
            own = tuple(values[name] for name in python_parameters(source, kernel.name))
            assert arguments_in(call, entry_format(ir, kernel.name), layout) == (layout.before, own)
            programs = CORES if kernel.on_every_core else 1
            assert (call.kernel, call.programs) == (FIRST_KERNEL + index, programs)


def lowered_format(source, build, target):
    kernel = runpy.run_path(str(source))[build.kernel]
    return entry_format(object_code(kernel, build, target, source.name).decode(), build.kernel)


def declared_format(build, layout):
    own = (TRITON_CODES.get(each, "Q") for _, each in build.types if each != "constexpr")
    before = ("q" if name == "ffts_addr" else "Q" for name in layout.before)  # that one is an i64
    return f"@{''.join((*before, *own))}iii{'Q' * layout.pointers_after}"


def traced(rendered):
    pairs = ((v, each) for v, own in rendered.launchers.items() for each in own)
    return [(variant, launcher) for variant, launcher in pairs if not variant.pipeline]


def test_a_traced_launchers_kernels_lower_to_the_declared_block(rendered):
    """Unless KERNELGEN_LOWER=all, the layouts take turns at each template's longest kernel."""
    builds = [(v, build) for v, launcher in traced(rendered) for build in launcher.handles]
    if os.environ.get("KERNELGEN_LOWER") != "all":
        builds = [*dict(sorted(builds, key=lambda pair: len(pair[1].types))).items()]
        builds = builds[LAYOUTS.index(rendered.layout) :: len(LAYOUTS)]
    assert builds
    for variant, build in builds:
        found = lowering.in_worker(
            lowered_format, rendered.sources[variant], build, rendered.target
        )
        assert found == declared_format(build, rendered.layout), (variant, build.kernel)


def test_a_traced_launcher_does_what_its_host_function_does(rendered):
    for variant, launcher in traced(rendered):
        assert_follows_host(rendered, variant, launcher)


def test_launchers_can_leave_out_every_optional_tensor(tmp_path):
    entries = [entry for variant in one_variant_of_each_template() for entry in variant.entries]
    optional = {each.name for entry in entries for each in entry.tensors if each.optional}
    rendered = Rendered(LAYOUTS[0], tmp_path, " ".join(optional))
    assert len(traced(rendered)) > 12
    for variant, launcher in traced(rendered):
        assert_follows_host(rendered, variant, launcher)
        if variant.operator == "sampling":
            assert "top_k" not in recording.names(launcher)
            assert ".form" in launcher.object_stem(next(iter(launcher.handles)))


def assert_follows_host(rendered, variant, launcher):
    cases = [hosts.random_arguments(launcher, seed) for seed in range(12)]
    source, recorder, launched = rendered.sources[variant], rendered.recorder, 0
    expected = lowering.in_worker(hosts.launches_of, source, launcher.entry, cases)
    for values, started in zip(cases, expected, strict=True):
        status, calls = recorder.launch(variant, launcher, values, CORES)
        numbers = [x for each in started or () for x in each.values.items()]
        is_wide = any(type(x) is int and n not in values and x >= 2**31 for n, x in numbers)
        if started is None or (status and is_wide):
            assert (status, calls) == (INVALID, [])
            continue
        assert status == 0, (variant, launcher.name, values)
        assert_same_launches(calls, started, launcher, rendered)
        launched += bool(started)
    assert launched


def assert_same_launches(calls, started, launcher, rendered):
    layout, places, scratch = rendered.layout, {}, []
    for call, wanted in zip([each for each in calls if each.kernel], started, strict=True):
        build = [*launcher.handles][call.kernel - FIRST_KERNEL]
        assert (build.kernel, call.programs, dict(build.constants)) == wanted[:3]
        assert {name: x for name, x in build.types if x[0] == "*"} == wanted.pointer_types
        before, own = arguments_in(call, declared_format(build, layout), layout)
        if build.has_scratch and before:
            scratch.append((before["workspace_addr"], call.programs * SCRATCH_BYTES))
            before["workspace_addr"] = 0
        assert before == layout.before
        for found, (name, value) in zip(own, wanted.values.items(), strict=True):
            if isinstance(value, hosts.Buffer):
                value = places.setdefault(value, found)
            assert found == value, (build.kernel, name)
        earlier = {(x.target, x.size, x.source) for x in calls[: calls.index(call)]}
        assert {(at, x.size, 0) for x, at in places.items() if x.is_zeroed and x.size} <= earlier
    end = WORKSPACE
    for first, size in sorted([*scratch, *((at, each.size) for each, at in places.items())]):
        assert first >= end and first % 512 == 0
        end = first + size
    assert end <= WORKSPACE + rendered.recorder.workspace_bytes.value


def test_header_fields_are_those_of_the_mode(rendered):
    for variant in rendered.sources:
        text = rendered.cpp_of(variant).read_text()
        named = re.findall(r"ffts_addr|sync_block_lock|workspace_addr", text)
        assert list(dict.fromkeys(named)) == list(rendered.layout.before)


def test_workspace_is_zeroed_first_and_errors_stop_the_launch(rendered):
    variant = next(each for each in rendered.sources if isinstance(each, Lookup))
    recorder, (launcher,) = rendered.recorder, rendered.launchers[variant]
    launch = partial(recorder.launch, variant, launcher, distinct_values(launcher))
    _, (first, *_) = launch(CORES)
    assert (first.target, first.size, first.source) == (WORKSPACE, CORES * 128, 0)
    for cores, workspace in ((0, WORKSPACE), (CORES, None)):
        assert launch(cores, workspace) == (INVALID, [])
    recorder.launch_status.value = 507
    status, calls = launch(CORES)
    recorder.launch_status.value = 0
    assert (status, len(calls)) == (507, 2)


def test_a_broken_limit_or_a_tensor_that_needs_a_copy_enqueues_nothing(rendered):
    variant, launcher = next(x for x in traced(rendered) if x[1].name == "delta_rule_update")
    good = hosts.random_arguments(launcher, 0)
    assert rendered.recorder.launch(variant, launcher, good, CORES)[0] == 0
    for bad in ({"key_heads": 0}, {"tokens": -1}, {"q_stride3": 2}, {"state_pool_stride0": 2**31}):
        assert rendered.recorder.launch(variant, launcher, good | bad, CORES) == (INVALID, [])


def test_addresses_in_host_memory_are_copied_first(rendered):
    variant, launcher = next(each for each in traced(rendered) if each[0].operator == "dense")
    values = hosts.random_arguments(launcher, 0) | {"gradients": 0x5000}
    _, (first, *_) = rendered.recorder.launch(variant, launcher, values, CORES)
    copied = WORKSPACE, 0x5000, 8 * values["parameter_count"]
    assert (first.target, first.source, first.size) == copied


@operators.define(backends=[ASCEND])
def awkward():
    x, d_y = (operators.Tensor(name, FP32, ("rows", "width")) for name in ("x", "d_y"))
    y, d_x = (replace(x, name=name, access=operators.Access.OUTPUT) for name in ("y", "d_x"))
    return (
        operators.Entry("forward", "Notes some numbers.", (x, operators.Scalar("step"), y)),
        operators.Entry("backward", "Has a mistake.", (x, d_y, d_x)),
    )


def test_an_own_operators_launcher_computes_and_refuses_as_python_does(tmp_path):
    variant = awkward.__hand_written__.variant()
    rendered = Rendered(LAYOUTS[0], tmp_path, variants=[variant])
    (launcher,) = rendered.launchers[variant]
    good = {"x": 8, "y": 16, "rows": 7, "width": 65, "step": -2}
    status, (call,) = rendered.recorder.launch(variant, launcher, good, CORES)
    form = declared_format(*launcher.handles, rendered.layout)
    assert status == 0 and form.endswith("ffiiii")
    assert arguments_in(call, form, rendered.layout)[1] == (16, 2, 63, 5, 0.875, 7, -33)
    for bad in ({"rows": 2}, {"width": 3}, {"step": 0}):
        assert rendered.recorder.launch(variant, launcher, good | bad, CORES) == (INVALID, [])
    header = rendered.cpp_of(variant).with_suffix(".h").read_text()
    assert (
        "backward has no launcher, since it cannot run on symbols (KeyError('columns'))" in header
    )


def test_the_header_of_what_needs_torch_says_so():
    files = render_launcher(Sort(), ASCEND, LaunchTarget.parse("910B"))
    (header,) = files.values()
    assert '#error "sort has no launcher, since it computes with torch"' in header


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


def test_a_later_rendering_keeps_what_the_launchers_leave_out(tmp_path):
    request = ("render", "--variant", "sampling.sampler_fp32", "--out", tmp_path)
    assert run(*request, "--arch", "910B", "--without", "Top_K, min_p").exit_code == 0
    assert run(*request, "--backend", "ascend").exit_code == 0
    header = (tmp_path / "ascend/sampling/sampler_fp32_launcher.h").read_text()
    assert "* top_p;" in header and "* top_k;" not in header
    assert run(*request, "--arch", "910B", "--check").exit_code == 1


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
        ("--without top_k", "--without needs an Ascend chip"),
        ("--arch 910B4 --without topq", "there is no optional tensor 'topq'"),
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
