"""Reads exported graphs, and compiles them with AOTInductor."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

_UNCHECKED = re.compile(r"\A(aoti_torch_proxy_executor_call_function\(.*\));\Z", re.DOTALL)


def inlined_module(program: ExportedProgram) -> GraphModule:
    """A new graph, with none of the subgraphs that `no_grad` and `autocast` leave."""
    module: GraphModule = program.run_decompositions({}).module(check_guards=False)
    return module


def operator_of(node: Node) -> str:
    """As `namespace::name`, or nothing if the node calls none."""
    called = node.args[0] if _is_functionalized(node) else node.target
    return called._schema.name if isinstance(called, torch._ops.OpOverload) else ""


def arguments_of(node: Node) -> dict[str, Any]:
    """Those of an operator that writes to none of them, by name."""
    called: Any = node.target
    names = (each.name for each in called._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def example_arguments(node: Node) -> dict[str, Any]:
    """Any operator's, by name, as the fake tensors and numbers that it was traced with."""
    from torch._higher_order_ops import auto_functionalize

    given = node.kwargs if _is_functionalized(node) else arguments_of(node)
    arguments: dict[str, Any] = dict(map_arg(given, lambda each: each.meta.get("val")))
    if bases := arguments.pop("_all_bases", None):  # what it writes to is given as views of these
        operator: Any = node.args[0]
        written = auto_functionalize.get_mutable_args(operator)
        views = auto_functionalize.read_view_information_from_args(*written, arguments, bases)
        arguments |= {name: view and view.regenerate_view(bases) for name, view in views.items()}
    return arguments


def _is_functionalized(node: Node) -> bool:
    wrappers = torch.ops.higher_order
    return node.target in (wrappers.auto_functionalized, wrappers.auto_functionalized_v2)


def compile_package(
    module: GraphModule, program: ExportedProgram, path: Path, options: Mapping[str, Any]
) -> None:
    """As `aoti_compile_and_package`, but the package stops at an operator that has failed.

    That of torch 2.11 ignores the failure, and goes on with results that do not exist. `module`
    stands in for `program`.
    """
    from torch._inductor import aot_compile
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.package.package import package_aoti

    write: Any = CppWrapperCpu.writeline
    inputs, named_inputs = program.example_inputs

    def write_checked(wrapper: Any, line: Any) -> None:
        if isinstance(line, str):
            line = _UNCHECKED.sub(r"AOTI_TORCH_ERROR_CODE_CHECK(\1);", line)
        write(wrapper, line)

    with patch.object(CppWrapperCpu, "writeline", write_checked):
        files: Any = aot_compile(
            module, inputs, named_inputs, options={**options, "aot_inductor.package": True}
        )
    package_aoti(str(path), files)


class Package:
    """The steps of a call to a loaded package, so that its inputs can be checked between them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from torch._inductor import aoti_load_package

        model: Any = aoti_load_package(os.fspath(path))
        self._loader = model.loader
        self._inputs, self._results = map(pytree.treespec_loads, model.loader.get_call_spec())
        self.metadata: dict[str, str] = model.get_metadata()

    def flattened(self, inputs: Sequence[object], named_inputs: Mapping[str, object]) -> list[Any]:
        """A dict's values go by their keys. torch's own call takes them in the caller's order."""
        try:
            return self._inputs.flatten_up_to((inputs, named_inputs))
        except ValueError as error:
            raise TypeError(f"the inputs are not arranged as they were exported: {error}") from None

    def run(self, tensors: list[Tensor]) -> Any:
        return pytree.tree_unflatten(self._loader.boxed_run(tensors), self._results)
