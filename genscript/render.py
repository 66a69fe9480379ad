"""Turns variants into files. The result is a mapping from relative path to text."""

import traceback
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import jinja2

from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.ascend.pipeline import REPORT_WORDS
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.c_header import TYPE_CODES, Header
from kernelgen.genscript.errors import TemplateError
from kernelgen.genscript.faults import FAULT
from kernelgen.genscript.output import BANNER_START, Files, included_headers
from kernelgen.genscript.rules import spell
from kernelgen.genscript.rules.spell_triton import ROW_TRITON, TritonSpeller
from kernelgen.genscript.variant import Operator, Variant

TEMPLATES = Path(__file__).parent.parent / "templates"
_BACKENDS = "kernelgen.genscript.backends"


@cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(fault=FAULT, REPORT_WORDS=REPORT_WORDS, TYPE_CODES=TYPE_CODES)
    environment.globals.update(spelling=spell, TritonSpeller=TritonSpeller, ROW_TRITON=ROW_TRITON)
    environment.filters["member"] = spell.member
    environment.filters["repr"] = repr
    return environment


def _text_of(template: str, context: Mapping[str, object]) -> str:
    try:
        return _environment(TEMPLATES).get_template(template).render(context)
    except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
        # Jinja rewrites tracebacks so that they pass through the template's own lines.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"{each.filename}:{each.lineno}" for each in frames if each.filename[-3:] == ".j2"]
        place = lines[-1] if lines else TEMPLATES / template
        raise TemplateError(f"{place}: {type(error).__name__}: {error}") from None


def _banner(template: str, origin: str) -> str:
    comment = "#" if template.endswith((".py.j2", ".ninja.j2", ".cmake.j2")) else "//"
    return f"{comment} {BANNER_START} templates/{template}\n{comment} and {origin}.\n"


def render_template(template: str, origin: str, **context: object) -> str:
    """The template's text under a banner that names it and `origin`, its spec."""
    return _banner(template, origin) + _text_of(template, context)


def _render_source(variant: Variant, backend: Backend) -> str:
    """Names are settled around the variant's template, so that no template has to spell them."""
    template, context = variant.source_template(backend), {"variant": variant, "backend": backend}
    parts = [template]
    if variant.is_compiled(backend):
        parts = ["common/namespace.h.j2", template, "common/exports.h.j2"]
    return _banner(template, variant.origin) + "".join(_text_of(each, context) for each in parts)


def _add_headers(files: Files, source: str, backend: Backend) -> None:
    """Copy or render what `source` includes, so that a backend's folder compiles on its own."""
    for header in included_headers(source):
        path = f"{backend.name}/include/{header}"
        if path in files:
            continue
        if (TEMPLATES / header).exists():
            text = (TEMPLATES / header).read_text(encoding="utf-8")
            files[path] = f"// {BANNER_START} templates/{header}, unchanged.\n{text}"
        else:
            origin = f"{_BACKENDS}.{backend.name.upper()}"
            files[path] = render_template(f"{header}.j2", origin, backend=backend)
        _add_headers(files, files[path], backend)


def render_variant(variant: Variant, backend: Backend, files: Files | None = None) -> Files:
    """A variant's source, binding and headers, added to `files`."""
    files = {} if files is None else files
    folder = variant.folder(backend)
    source = _render_source(variant, backend)
    files[f"{folder}/{variant.source_name(backend)}"] = source
    files[f"{folder}/{variant.name}.py"] = render_template(
        "python/binding.py.j2", variant.origin, variant=variant, backend=backend
    )
    _add_headers(files, source, backend)
    return files


def render_launcher(variant: Variant, backend: Backend, target: LaunchTarget) -> Files:
    """C++ that starts the variant's Ascend kernels, if they form a pipeline."""
    if (pipeline := variant.pipeline) is None:
        return {}
    context = {"variant": variant, "pipeline": pipeline, "target": target}
    return {
        f"{variant.folder(backend)}/{variant.name}_{name}": render_template(
            f"ascend/{name}.j2", variant.origin, **context
        )
        for name in ("launcher.h", "launcher.cpp")
    }


def render_header(variant: Variant, backend: Backend) -> Files:
    """What a C or C++ program includes, if the variant is compiled into a library."""
    if not variant.is_compiled(backend):
        return {}
    header = Header(variant, backend)
    text = render_template("c/header.h.j2", variant.origin, header=header, backend=backend)
    return {f"{variant.folder(backend)}/{variant.name}.h": text}


def render_root() -> Files:
    """What makes a folder a Python package, and part of a CMake project."""
    return {
        "__init__.py": render_template("python/package.py.j2", _BACKENDS, doc="Every backend."),
        "kernelgen.cmake": render_template("build/kernelgen.cmake.j2", __name__),
    }


def render_indexes(backend: Backend, variants: Mapping[Operator, Iterable[str]]) -> Files:
    """What lets these variants be imported as `<backend>.<operator>.<variant>`."""
    files = {
        f"{backend.name}/__init__.py": render_template(
            "python/package.py.j2", _BACKENDS, doc=f"The {backend.name} backend."
        )
    }
    for operator, names in variants.items():
        files[f"{backend.name}/{operator.name}/__init__.py"] = render_template(
            "python/operator.py.j2",
            f"kernelgen.genscript.operators.{operator.name}",
            backend=backend,
            operator=operator,
            names=sorted(names),
        )
    return files
