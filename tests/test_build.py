"""The cache and the loader, under the faults that break other libraries' builds."""

import errno
import fcntl
import os
import shutil
import signal
import time
from dataclasses import replace

import pytest
import torch

from kernelgen import BuildError, UnsupportedToolchain
from kernelgen.build import toolchains
from kernelgen.build.cache import any_cached_library, cached_library, cached_sources
from kernelgen.build.package import build
from kernelgen.build.request import Request
from kernelgen.build.unit import Unit
from kernelgen.build.verify import open_library
from kernelgen.genscript import render
from kernelgen.genscript.backends import CPU, Target
from kernelgen.genscript.dtypes import FP32
from kernelgen.genscript.operators.delta_rule import Recurrent
from kernelgen.genscript.operators.embedding import OPERATOR, Sort
from kernelgen.genscript.output import write_files
from kernelgen.runtime.loader import load_for
from tests.processes import run_python, start_python

PREFIX = Sort().symbol_prefix(CPU)
SIZES = {"sort": Sort().entries[0].struct_size}
FIRST_USE = """
import sys
from pathlib import Path
from kernelgen.build.cache import cached_library
from kernelgen.build.unit import Unit
from kernelgen.build.verify import open_library
from kernelgen.genscript.backends import CPU
from kernelgen.genscript.operators.embedding import Sort
unit = Unit(CPU, Path(sys.argv[1]), CPU.targets["generic"])
open_library(cached_library(unit), Sort().symbol_prefix(CPU), Sort().spec_hash, {})
"""


class Compiler:
    """g++ behind a script that counts its runs, and stalls or fails when told to."""

    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "c++"
        folder.mkdir()
        self.path.write_text(
            '#!/bin/sh\nhere=$(dirname "$0")\n'
            '[ "$1" = --version ] && exec cat "$here/version"\n'
            'echo run >> "$here/runs"\n'
            '[ -e "$here/stall" ] && sleep 60\n'
            '[ -e "$here/fail" ] && cat "$here/fail" && exit 1\n'
            'exec g++ "$@" -O0\n'
        )
        self.path.chmod(0o755)
        (folder / "version").write_text("1")
        (folder / "runs").touch()

    @property
    def runs(self):
        return len((self.folder / "runs").read_text().split())


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    made = Compiler(tmp_path / "tool $box")
    monkeypatch.setenv("CXX", str(made.path))
    return made


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "my $cache; `x`"
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def unit(tmp_path):
    write_files(render.render_variant(Sort(), CPU), tmp_path / "out")
    return Unit(CPU, tmp_path / "out/cpu/embedding/sort.cpp", CPU.targets["generic"])


def test_eight_processes_share_one_compile(unit, compiler):
    processes = [start_python("-c", FIRST_USE, unit.source) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == [""] * 8
    assert compiler.runs == 1


def test_build_that_was_killed_leaves_nothing_in_the_way(unit, compiler, cache, tmp_path):
    (compiler.folder / "stall").touch()
    with start_python("-c", FIRST_USE, unit.source, TMPDIR=tmp_path) as process:
        while compiler.runs == 0 and process.poll() is None:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    assert not list(cache.rglob("*.so"))
    (compiler.folder / "stall").unlink()
    run_python("-c", FIRST_USE, unit.source)
    assert sorted(path.suffix for path in (cache / "libraries").iterdir()) == [".lock", ".so"]


DAMAGE = {
    "cut short": lambda code: code[: len(code) // 2],
    "empty": lambda code: b"",
    "zeros": lambda code: bytes(len(code)),
    "one bit": lambda code: code[:5000] + bytes([code[5000] ^ 1]) + code[5001:],
}


def test_damaged_library_is_compiled_again(unit, compiler):
    library = cached_library(unit)
    whole = library.read_bytes()
    for damage in DAMAGE.values():
        library.write_bytes(damage(whole))
        assert any_cached_library([unit]) is None
    assert cached_library(unit).read_bytes() == whole
    assert compiler.runs == 2


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_source_is_written_again(damage):
    files = {"cpu/source.cpp": "// text\n" * 1000}
    path = cached_sources(files) / "cpu/source.cpp"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    cached_sources(files)
    assert path.read_text() == files["cpu/source.cpp"]


def test_library_is_on_disk_before_it_has_its_name(unit, compiler, cache, monkeypatch):
    synced = []

    def fsync(handle):
        synced.append((os.fstat(handle).st_size, list(cache.rglob("*.so"))))

    monkeypatch.setattr(os, "fsync", fsync)
    size = cached_library(unit).stat().st_size
    assert synced == [(size, [])]


def test_file_system_without_locks(unit, compiler, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    open_library(cached_library(unit), PREFIX, Sort().spec_hash, SIZES)


def test_other_spellings_of_a_compiler_are_the_same_one(tmp_path, monkeypatch):
    def identity(command):
        monkeypatch.setenv("CXX", command)
        return toolchains.TOOLCHAINS["cpu"].identity()

    (tmp_path / "c++").symlink_to(shutil.which("g++"))
    assert identity("g++") == identity(str(tmp_path / "c++")) == identity("env g++")
    assert identity("g++") != identity("g++ -ffast-math")


def test_cache_serves_a_machine_with_no_compiler_until_it_is_damaged(compiler, cache, monkeypatch):
    variant, device = Recurrent(FP32, 8, 24), torch.device("cpu")
    library = load_for.__wrapped__(variant, CPU).library.path(device)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert load_for.__wrapped__(variant, CPU).library.path(device) == library
    os.truncate(library, 5000)
    with pytest.raises(UnsupportedToolchain, match="recurrent_fp32_k8_v24 has not been built"):
        load_for.__wrapped__(variant, CPU).library.path(device)


def test_header_flag_or_compiler_change_rebuilds(unit, compiler):
    libraries = {cached_library(unit), cached_library(replace(unit))}
    assert compiler.runs == 1
    header = unit.source.parent.parent / "include/common/base.h"
    header.write_text(header.read_text() + "// changed\n")
    libraries.add(cached_library(replace(unit)))
    libraries.add(cached_library(replace(unit, target=Target("generic", ("-DCHANGED",)))))
    (compiler.folder / "version").write_text("2")
    toolchains.output_of.cache_clear()
    libraries.add(cached_library(replace(unit)))
    assert compiler.runs == len(libraries) == 4


def test_library_of_another_spec_is_refused(unit, compiler, tmp_path):
    library = cached_library(unit)
    open_library(library, PREFIX, Sort().spec_hash, SIZES)
    with pytest.raises(BuildError, match="spec hash"):
        open_library(library, PREFIX, "0" * 16, SIZES)
    with pytest.raises(BuildError, match="struct sizes"):
        open_library(library, PREFIX, Sort().spec_hash, {"sort": SIZES["sort"] + 8})
    (tmp_path / "damaged.so").write_bytes(b"not a library")
    with pytest.raises(BuildError, match=r"cannot load .*damaged\.so"):
        open_library(tmp_path / "damaged.so", PREFIX, Sort().spec_hash, SIZES)


def test_missing_compiler_is_named_with_the_fix(unit, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UnsupportedToolchain, match=r"install g\+\+"):
        cached_library(unit)


def test_unwritable_cache_is_named_with_the_fix(unit, cache):
    cache.write_text("a file where the folder should be")
    for use in (lambda: cached_library(unit), lambda: cached_sources({"a.py": ""})):
        with pytest.raises(BuildError, match=r"cannot write to the cache .* KERNELGEN_CACHE_DIR"):
            use()


def test_full_disk_is_named_with_the_fix(unit, compiler):
    (compiler.folder / "fail").write_text("ld: final link failed: No space left on device\n")
    with pytest.raises(BuildError, match=r"is full\. Set TMPDIR"):
        cached_library(unit)


def test_build_fails_when_a_library_does_not_match_its_spec(compiler, tmp_path, monkeypatch):
    templates = shutil.copytree(render.TEMPLATES, tmp_path / "templates")
    abi = templates / "common/abi.h.j2"
    abi.write_text(abi.read_text().replace("char* workspace;", "char *workspace, *extra;"))
    monkeypatch.setattr(render, "TEMPLATES", templates)
    monkeypatch.setattr(Request, "variants", only_sort)
    with pytest.raises(BuildError, match="struct sizes"):
        build(Request(backends=["cpu"]), tmp_path / "out", print)


def only_sort(request):
    return {OPERATOR: [Sort()]}
