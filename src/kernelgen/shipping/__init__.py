"""Makes exported programs into AOTInductor packages that run with or without Python.

Importing this registers every built-in operator, so it also serves to load a program or a package.
"""

import tempfile
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from kernelgen import delta_rule, rowwise, sampling  # noqa: F401
from kernelgen.build.compile import write_whole
from kernelgen.runtime.faults import check_every_record
from kernelgen.runtime.operators import last_failure
from kernelgen.shipping.inputs import METADATA_KEY, conformed, described_inputs, read_inputs
from kernelgen.shipping.library import build_library, cases_in
from kernelgen.shipping.lowering import lowered
from kernelgen.torch_compat.packaging import Package, compile_package

__all__ = ["check", "load", "package"]

_METADATA = "aot_inductor.metadata"


def package(
    programs: ExportedProgram | Mapping[str, ExportedProgram],
    folder: str | PathLike[str],
    inductor_configs: Mapping[str, Any] | None = None,
) -> None:
    """Write `<name>.pt2` for each program, and the libraries that run them without Python.

    A program that comes alone is called "model". Nothing is written unless all can be compiled.
    """
    named = dict(programs) if isinstance(programs, Mapping) else {"model": programs}
    for name, program in named.items():
        if not isinstance(program, ExportedProgram):
            kind = type(program).__name__
            raise TypeError(f"package takes the result of torch.export.export, got {kind}")
        if not name or "/" in name:
            raise ValueError(f"a program's name must be that of a file, got {name!r}")
        if program.example_inputs is None:
            raise ValueError(f"the program {name!r} has no example_inputs, which compiling needs")
    modules = {name: lowered(program) for name, program in named.items()}
    options = dict(inductor_configs or {})
    cases = dict(pair for module in modules.values() for pair in cases_in(module))
    with tempfile.TemporaryDirectory(prefix="kernelgen-") as temporary:
        draft = Path(temporary)
        files = build_library(cases, draft)
        for index, (name, module) in enumerate(modules.items()):
            path = files[f"{name}.pt2"] = draft / f"{index}.pt2"
            metadata = {**options.get(_METADATA, {}), METADATA_KEY: described_inputs(module)}
            compile_package(module, named[name], path, options | {_METADATA: metadata})
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, path in files.items():
            write_whole(Path(folder, name), path.read_bytes())


def load(path: str | PathLike[str]) -> Callable[..., Any]:
    """What `package` wrote, as a function that checks its inputs and raises as the modules do."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is no file; load takes a .pt2 that package wrote")
    model = Package(path)
    if METADATA_KEY not in model.metadata:
        raise ValueError(f"{path} was not written by kernelgen.shipping.package; torch can load it")
    expected = read_inputs(model.metadata[METADATA_KEY])

    def run(*inputs: object, **named_inputs: object) -> Any:
        tensors = conformed(expected, model.flattened(inputs, named_inputs))
        last_failure.take()
        try:
            return model.run(tensors)
        except RuntimeError:
            if (cause := last_failure.take()) is not None:
                raise cause from None
            raise

    return run


def check() -> None:
    """Wait for the devices, and raise if a kernel found bad data in one of this thread's calls."""
    check_every_record()
