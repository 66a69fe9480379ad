"""What `kernelgen list` and `kernelgen doctor` show, as data for JSON and as lines of text."""

import math
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import Any

from kernelgen.build import GENERATED
from kernelgen.build.cache import cache_folder, holds_libraries
from kernelgen.build.request import Request
from kernelgen.build.toolchains import TOOLCHAINS, Toolchain
from kernelgen.genscript.dtypes import FLOATS
from kernelgen.genscript.errors import KernelgenError
from kernelgen.genscript.operators import find_operator, operator_names
from kernelgen.genscript.rules.model import Optimizer
from kernelgen.genscript.variant import Operator, Selection
from kernelgen.runtime.gate import require

Report = dict[str, Any]


def specs(request: Request) -> Report:
    own = request.own_specs
    optimizers = own.optimizers if request.spec_files else request.chosen_optimizers()
    selection = Selection(optimizers)
    operators = {
        each.name: {"doc": each.doc, "backends": [backend.name for backend in each.backends]}
        for each in map(find_operator, operator_names())
    }
    return {
        "operators": operators,
        "optimizers": {each.name: _optimizer(each) for each in optimizers},
        "specs": {
            name: {
                "operator": each.name,
                "backends": [backend.name for backend in each.backends],
                "variants": [
                    f"{each.name}.{variant.name}"
                    for variant in dict.fromkeys(each.variants(selection))
                ],
            }
            for name, each in own.operators
        },
    }


def _optimizer(optimizer: Optimizer) -> Report:
    defaults: Report = {each.name: each.default for each in optimizer.hyper_parameters}
    defaults |= {each.name: each.value for each in optimizer.switches}
    states = {
        state.name: {
            "per": state.rank.name.lower(),
            "dtypes": {str(table): str(state.dtype(table)) for table in FLOATS},
        }
        for state in optimizer.states
    }
    return {"defaults": {name: _plain(each) for name, each in defaults.items()}, "states": states}


def _plain(value: object) -> object:
    """JSON has neither enums nor infinities."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.name.lower() if isinstance(value, Enum) else value


def specs_text(report: Report) -> Iterator[str]:
    yield "Operators"
    for name, operator in report["operators"].items():
        yield f"  {name}: {operator['doc']}"
    if report["optimizers"]:
        yield "\nOptimizers"
    for name, optimizer in report["optimizers"].items():
        fields = (f"{field}={value!r}" for field, value in optimizer["defaults"].items())
        yield f"  {name}({', '.join(fields)})"
        for state, storage in optimizer["states"].items():
            types = (f"{dtype} for {table}" for table, dtype in storage["dtypes"].items())
            yield f"    {state}: per {storage['per']}; {', '.join(types)} tables"
    if report["specs"]:
        yield "\nYour other specs, with their variants"
    for name, own in report["specs"].items():
        yield f"  {name}, for {', '.join(own['backends'])}"
        yield from (f"    {variant}" for variant in own["variants"])


def machine() -> Report:
    cached = len(list(cache_folder().glob("libraries/*.so")))
    return {
        "torch": _torch(),
        "cache": {"folder": str(cache_folder()), "libraries": cached},
        "backends": {name: _backend(toolchain) for name, toolchain in TOOLCHAINS.items()},
    }


def _torch() -> Report | None:
    try:
        import torch
    except ImportError:
        return None
    return {"version": torch.__version__, "gpus": torch.cuda.device_count()}


def _backend(toolchain: Toolchain) -> Report:
    """It is on if all the operators that have kernels for it are."""
    try:
        version, compiler_version = toolchain.version(), toolchain.compiler_version()
        found = {
            "compiler": toolchain.compiler(),
            "is_present": toolchain.is_present(),
            "compiler_version": compiler_version and compiler_version[0],
            "driver_version": toolchain.driver_version(),
            "version": version and version[0],
            "version_from": version and version[1],
        }
    except KernelgenError as error:  # a bad variable, which does not concern other backends
        return {"on": False, "error": str(error), "toolchain": None, "operators": {}}
    operators = {
        each.name: _operator(toolchain, each)
        for each in map(find_operator, operator_names())
        if toolchain.backend in each.backends
    }
    is_on = all(each["on"] for each in operators.values())
    return {"on": is_on, "error": None, "toolchain": found, "operators": operators}


def _operator(toolchain: Toolchain, operator: Operator) -> Report:
    """`problem` says why it is off, or else why it has only the variants that are built."""
    backend = toolchain.backend
    folder = GENERATED / backend.name / operator.name
    prebuilt = len(list(folder.glob("*.so")))
    is_on, problem = False, None
    try:
        require(backend.name, operator.name, folder / "__init__.py")
        is_on = bool(prebuilt) or holds_libraries(backend.name, operator.name)
        subject = f"{backend.name}.{operator.name}"
        toolchain.check_compiler(operator.requirements_on(backend), subject)
        toolchain.check_driver()
        toolchain.check_gpus()
        is_on = True
    except KernelgenError as error:
        problem = str(error)
    return {"on": is_on, "prebuilt_libraries": prebuilt, "problem": problem}


def machine_text(report: Report) -> Iterator[str]:
    if torch := report["torch"]:
        yield f"torch: {torch['version']}, {torch['gpus']} GPUs"
    else:
        yield "torch: not installed; rendering and building still work"
    yield f"cache: {report['cache']['folder']} ({report['cache']['libraries']} libraries)"
    for name, backend in report["backends"].items():
        if backend["error"]:
            yield f"{name}: off: {backend['error']}"
        else:
            yield f"{name}: {', '.join(_toolchain_text(backend['toolchain']))}"
            yield from _operators_text(backend["operators"])


def _toolchain_text(found: Report) -> Iterator[str]:
    otherwise = "Triton-Ascend" if found["is_present"] else "no compiler"
    yield " ".join(filter(None, [*(found["compiler"] or [otherwise]), found["compiler_version"]]))
    if found["version"] and found["version_from"] not in (found["compiler"] or ()):
        yield f"{found['version']} (from {found['version_from']})"
    if found["driver_version"]:
        yield f"a driver for {found['driver_version']}"


def _operators_text(operators: Report) -> Iterator[str]:
    """Operators that have one problem share a line."""
    problems = defaultdict(list)
    for name, operator in operators.items():
        if operator["on"]:
            yield f"  {name}: on, {operator['prebuilt_libraries']} prebuilt libraries"
        if operator["problem"]:
            state = "cannot compile more" if operator["on"] else "off"
            problems[f"{state}: {operator['problem']}"].append(name)
    for problem, names in problems.items():
        yield f"  {', '.join(names)}: {problem}"
