"""Turns a library of native operators into files, which compile with only torch's C headers."""

from kernelgen.genscript import cpp
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.native.library import NativeLibrary, type_name, types_of
from kernelgen.genscript.output import BANNER_START, Files
from kernelgen.genscript.render import TEMPLATES, render_header, render_template


def render_native(library: NativeLibrary) -> Files:
    context = {"library": library, "cpp": cpp, "dtypes": list(DType)}
    context |= {"type_name": type_name, "types_of": types_of}
    files = {
        f"kernelgen_operators.{suffix}": render_template(
            f"torch/operators.{suffix}.j2", "the signatures of its programs", **context
        )
        for suffix in ("h", "cpp")
    }
    for path in sorted((TEMPLATES / "torch").glob("*.h")):
        banner = f"// {BANNER_START} templates/torch/{path.name}, unchanged.\n"
        files[f"torch/{path.name}"] = banner + path.read_text(encoding="utf-8")
    for header in library.headers:
        files |= render_header(header.variant, header.backend)
    return files
