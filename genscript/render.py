"""Turns variants into files. The result is a mapping from relative path to text."""

import traceback
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import jinja2

from kernelgen.genscript import cpp
from kernelgen.genscript.ascend.chips import LaunchTarget
from kernelgen.genscript.ascend.launchers import launchers_of
from kernelgen.genscript.ascend.steps import SCRATCH_BYTES
from kernelgen.genscript.ascend.symbols import grouped
from kernelgen.genscript.backends import Backend
from kernelgen.genscript.c_header import TYPE_CODES, Header
from kernelgen.genscript.errors import TemplateError
from kernelgen.genscript.faults import FAULT
from kernelgen.genscript.operators import operator_names
from kernelgen.genscript.output import BANNER_START, Files, included_headers
from kernelgen.genscript.pipeline import REPORT_WORDS, c_type
from kernelgen.genscript.rules import spell
from kernelgen.genscript.rules.spell_triton import ROW_TRITON, TritonSpeller
from kernelgen.genscript.variant import Operator, Variant

TEMPLATES = Path(__file__).parent.parent / "templates"
_BACKENDS = "kernelgen.genscript.backends"


@cache
def _environment(*folders: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=len(folders) > 1,  # only a user's templates change while a process runs
    )
    environment.globals.update(fault=FAULT, REPORT_WORDS=REPORT_WORDS, TYPE_CODES=TYPE_CODES)
    environment.globals.update(spelling=spell, TritonSpeller=TritonSpeller, ROW_TRITON=ROW_TRITON)
    environment.filters["member"] = spell.member
    environment.filters["repr"] = repr
    return environment


def _text_of(template: str, context: Mapping[str, object], own: Path | None = None) -> str:
    """`own` is a user's folder of templates."""
    folders = [own, TEMPLATES] if own else [TEMPLATES]
    try:
        return _environment(*folders).get_template(template).render(context)
    except (jinja2.TemplateError, TypeError, ArithmeticError, UnicodeError) as error:
        # Jinja rewrites tracebacks so that they pass through the template's own lines.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"{each.filename}:{each.lineno}" for each in frames if each.filename[-3:] == ".j2"]
        place = lines[-1] if lines else folders[0] / template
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
    parts, own = [template], variant.template_folder
    if own and not any((folder / template).is_file() for folder in (own, TEMPLATES)):
        raise TemplateError(
            f"{variant.operator} has no template {own / template}. Write it, or leave "
            f"{backend.name.upper()} out of its backends"
        )
    if variant.is_compiled(backend):
        parts = ["common/namespace.h.j2", template, "common/exports.h.j2"]
    texts = (_text_of(each, context, own if each == template else None) for each in parts)
    return _banner(template, variant.origin) + "".join(texts)


def _add_headers(files: Files, source: str, backend: Backend, own: Path | None) -> None:
    """Copy or render what `source` includes, so that a backend's folder compiles on its own."""
    for header in included_headers(source):
        path, home = f"{backend.name}/include/{header}", _home_of(header, own)
        if path not in files:
            files[path] = _header_text(header, backend, home)
            _add_headers(files, files[path], backend, home)
        elif home and files[path] != _header_text(header, backend, home):
            raise TemplateError(f"two folders of templates have a {header}; rename {home / header}")


def _home_of(header: str, own: Path | None) -> Path | None:
    """`own` if the header is a user's. All of a backend's variants share one folder of headers."""
    if own is None:
        return None
    is_users, is_generators = (
        any((folder / name).is_file() for name in (header, f"{header}.j2"))
        for folder in (own, TEMPLATES)
    )
    if header.startswith("/") or ".." in header.split("/") or not (is_users or is_generators):
        raise TemplateError(
            f'#include "{header}" names nothing inside {own}. A system header takes <brackets>'
        )
    if is_users and is_generators:
        raise TemplateError(f"kernelgen has a {header} of its own; rename {own / header}")
    return own if is_users else None


def _header_text(header: str, backend: Backend, own: Path | None) -> str:
    if (plain := (own or TEMPLATES) / header).exists():
        text = plain.read_text(encoding="utf-8")
        return f"// {BANNER_START} templates/{header}, unchanged.\n{text}"
    template, origin = f"{header}.j2", f"{_BACKENDS}.{backend.name.upper()}"
    return _banner(template, origin) + _text_of(template, {"backend": backend}, own)


def render_variant(variant: Variant, backend: Backend, files: Files | None = None) -> Files:
    """A variant's source, binding and headers, added to `files`."""
    files = {} if files is None else files
    folder = variant.folder(backend)
    source = _render_source(variant, backend)
    files[f"{folder}/{variant.source_name(backend)}"] = source
    files[f"{folder}/{variant.name}.py"] = render_template(
        "python/binding.py.j2", variant.origin, variant=variant, backend=backend
    )
    _add_headers(files, source, backend, variant.template_folder)
    return files


def render_launcher(variant: Variant, backend: Backend, target: LaunchTarget) -> Files:
    """C++ that starts the variant's Ascend kernels. If none can, a header that says why."""
    launchers = launchers_of(variant, _render_source(variant, backend), target)
    context = {"variant": variant, "launchers": launchers, "target": target, "cpp": cpp}
    context |= {"c_type": c_type, "grouped": grouped, "SCRATCH_BYTES": SCRATCH_BYTES}
    has_source = not all(each.obstacle for each in launchers)
    return {
        f"{variant.folder(backend)}/{variant.name}_{name}": render_template(
            f"ascend/{name}.j2", variant.origin, **context
        )
        for name in ["launcher.h", *["launcher.cpp"] * has_source]
    }


def header_path(variant: Variant, backend: Backend) -> str | None:
    """Only a variant that is compiled into a library has a header."""
    return f"{variant.folder(backend)}/{variant.name}.h" if variant.is_compiled(backend) else None


def render_header(variant: Variant, backend: Backend) -> Files:
    """What a C or C++ program includes."""
    if (path := header_path(variant, backend)) is None:
        return {}
    header = Header(variant, backend)
    text = render_template("c/header.h.j2", variant.origin, header=header, backend=backend)
    return {path: text}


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
        is_built_in = operator.name in operator_names()
        files[f"{backend.name}/{operator.name}/__init__.py"] = render_template(
            "python/operator.py.j2",
            ("kernelgen.genscript.operators." if is_built_in else "the operator ") + operator.name,
            backend=backend,
            operator=operator,
            names=sorted(names),
        )
    return files
