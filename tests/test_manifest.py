"""Rendering into a folder that earlier renderings have filled."""

import json
import shutil

import pytest

from kernelgen.build import package
from kernelgen.build.request import Request
from kernelgen.genscript import render
from tests.test_cli import RULE, contents, kernelgen

SAMPLING = ("--backend=cpu", "--operator=sampling")
SORT = ("--backend=cpu", "--variant=embedding.sort")
UNLISTED = ("--backend=cpu", "--variant=sampling.Sampler(values=fp64)")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def rule(tmp_path):
    (tmp_path / "rule.py").write_text(f"{RULE}        return w\n")
    return "--backend=cpu", "--weights-dtype=fp32", f"--spec={tmp_path}/rule.py"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes a template, as an upgrade would."""

    def edit(name):
        templates = shutil.copytree(render.TEMPLATES, tmp_path / "templates")
        (templates / name).write_text((templates / name).read_text() + "// newer\n")
        monkeypatch.setattr(render, "TEMPLATES", templates)

    return edit


def render_to(out, *options, status=0):
    result = kernelgen("render", *options, "--out", out)
    assert result.exit_code == status, result.output
    return result.output


def listed(out, backend="cpu"):
    return json.loads((out / "kernelgen.json").read_text())["backends"][backend]["variants"]


def test_the_order_of_renderings_does_not_matter_and_each_stays_fresh(out, rule, tmp_path):
    requests = [
        SAMPLING,
        UNLISTED,
        rule,
        ("--backend=cpu", "--operator=embedding"),
        ("--arch=sm_75", "--variant=embedding.sort"),
        ("--arch=910b", "--variant=embedding.lookup_fp32"),
        ("--backend=cuda,ascend", "--variant=embedding.lookup_fp32"),
    ]
    for forward, backward in zip(requests, reversed(requests), strict=True):
        render_to(out, *forward)
        render_to(tmp_path / "other", *backward)
    files = contents(out)
    assert files == contents(tmp_path / "other")
    assert {"sampling.sampler_fp64", "embedding.update_rule_fp32"} <= listed(out).keys()
    assert "ascend/embedding/lookup_fp32_launcher.cpp" in files
    for request in requests:
        render_to(out, *request, "--check")

    named = {
        name
        for backend in ("cpu", "cuda", "ascend")
        for each in listed(out, backend).values()
        for name in (*each["files"], *each["includes"])
    }
    unnamed = {name.rpartition("/")[2] for name in files.keys() - named}
    assert named <= files.keys() and unnamed == {"__init__.py", "kernelgen.json", "kernelgen.cmake"}


def test_a_new_shared_header_renews_the_variants_that_were_not_asked_for(out, edit, tmp_path):
    render_to(out, *SAMPLING)
    render_to(out, *SORT)
    edit("common/base.h")
    source = out / "cpu/sampling/sampler_fp16.cpp"
    source.write_text(source.read_text() + "// as an older release had it\n")
    assert "sampler_fp16.cpp" in render_to(out, *SORT, "--check", status=1)
    render_to(out, *SORT)
    for request in (SAMPLING, SORT):
        render_to(tmp_path / "fresh", *request)
    assert contents(out) == contents(tmp_path / "fresh")


def test_check_passes_over_what_a_request_does_not_touch(out, edit):
    render_to(out, *SAMPLING)
    render_to(out, *SORT)
    edit("cpu/sampling/team.h")
    render_to(out, *SORT, "--check")
    stale = render_to(out, *SAMPLING, "--check", status=1).split()
    assert {name for name in stale if "." in name and str(out) not in name} == {
        "cpu/include/cpu/sampling/team.h",
        "kernelgen.json",
    }


def test_a_users_variant_that_falls_behind_is_kept_and_named(out, rule, edit):
    render_to(out, *rule)
    edit("common/base.h")
    message = "cpu/embedding/update_rule_fp32.cpp is out of date"
    assert message in render_to(out, *SORT)
    assert message in render_to(out, *SORT, "--check", status=1)
    render_to(out, *rule)
    render_to(out, *SORT, "--check")


def test_a_deleted_source_takes_its_files_and_unused_headers_along(out, tmp_path):
    render_to(out, *UNLISTED)
    (out / "cpu/sampling/sampler_fp64.cpp").unlink()
    for folder in (out, tmp_path / "fresh"):
        render_to(folder, *SORT)
    files = contents(out)
    assert "sampler" not in files.pop("cpu/sampling/__init__.py")
    assert files == contents(tmp_path / "fresh")


def test_a_folder_with_no_manifest_is_taken_over_whole(out, rule):
    for request in (SAMPLING, rule):
        render_to(out, *request)
    before = contents(out)
    for path in (out / "kernelgen.json", *out.glob("cpu/sampling/*.h")):
        path.unlink()
    assert "update_rule_fp32.cpp is out of date" in render_to(out, *SORT)
    render_to(out, *rule)
    assert contents(out) == before


def test_a_rendering_that_finishes_meanwhile_is_kept(out, monkeypatch):
    make_plan = package.make_plan

    def overtaken(request, folder):
        monkeypatch.undo()
        plan = make_plan(request, folder)
        package.render(Request(["cpu"], ["sampling"]), folder, print)
        return plan

    monkeypatch.setattr(package, "make_plan", overtaken)
    render_to(out, *SORT)
    assert {"embedding.sort", "sampling.sampler_fp32"} <= listed(out).keys()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"backends"', "<<<<<<< HEAD", "is damaged"),
        ('"cpu/embedding/sort.h"', '"../sort.h"', "../sort.h is outside its folder"),
        ('"format": 1', '"format": 2', "written by a newer kernelgen"),
        ("Generated", "Written", "was not written by kernelgen"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_named(out, old, new, message):
    render_to(out, *SORT)
    manifest = out / "kernelgen.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    before = contents(out)
    assert message in render_to(out, *SAMPLING, status=1)
    assert contents(out) == before
