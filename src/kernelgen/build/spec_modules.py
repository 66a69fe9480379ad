"""Imports the modules and files that a user names, and finds the specs that they define."""

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgen.genscript import spec
from kernelgen.genscript.errors import SpecError
from kernelgen.genscript.operators import find_operator, operator_names
from kernelgen.genscript.rules.model import Optimizer, with_distinct_names
from kernelgen.genscript.variant import Operator, packages_around

Namespace = Mapping[str, Any]


@dataclass(frozen=True)
class OwnSpecs:
    """Optimizers serve every operator that takes optimizers. Any other spec is one operator's."""

    optimizers: tuple[Optimizer, ...] = ()
    # By the spec's full name. Each has the variants of that spec alone.
    operators: tuple[tuple[str, Operator], ...] = ()


def read_specs(sources: Iterable[Path | str]) -> OwnSpecs:
    """A path is a file or a package's folder, and a string is a module's name."""
    namespaces: dict[object, Namespace] = {}
    for source in {_identity(each): each for each in sources}.values():
        with _blaming(source):
            found = [each for each in _namespaces(source) if _holds_specs(each)]
        if not found:
            raise SpecError(
                f"{source} defines no spec, such as a class decorated with @spec.optimizer or a "
                "function with @spec.rowwise or @operators.define"
            )
        for each in found:
            namespaces.setdefault(_identity(Path(each["__file__"])), each)
    return OwnSpecs(
        with_distinct_names(each for names in namespaces.values() for each in _optimizers(names)),
        tuple(pair for names in namespaces.values() for pair in _operators(names)),
    )


def module_or_path(text: str, folder: Path) -> Path | str:
    """A module's name if it looks like one, and is not that of a file or a package in `folder`."""
    name, path = text.strip(), folder / text
    is_dotted = all(map(str.isidentifier, name.split("."))) and not name.endswith(".py")
    return name if is_dotted and not (path.is_file() or _file_of(path).is_file()) else path


def put_on_path(*folders: Path) -> None:
    """They stay there, since a spec may import a helper only when it is traced."""
    names = [str(folder) for folder in folders]
    sys.path[:] = dict.fromkeys([*names, *sys.path])
    importlib.invalidate_caches()


def _identity(source: Path | str) -> object:
    return source.resolve() if isinstance(source, Path) else source


def _file_of(source: Path) -> Path:
    return Path(os.path.abspath(source / "__init__.py" if source.is_dir() else source))


def _holds_specs(namespace: Namespace) -> bool:
    return bool(_optimizers(namespace) or any(_operators(namespace)))


def _optimizers(namespace: Namespace) -> tuple[Optimizer, ...]:
    return spec.specs_in(dict(namespace))


def _operators(namespace: Namespace) -> Iterator[tuple[str, Operator]]:
    module, built_in = namespace["__name__"], list(map(find_operator, operator_names()))
    for name, each in {id(each): (name, each) for name, each in namespace.items()}.values():
        found: list[Operator | None] = []
        if isinstance(each, Operator) and each not in built_in:
            if each.name in operator_names():
                raise SpecError(f"kernelgen has an operator {each.name!r} already; rename yours")
            found = [each]
        elif getattr(each, "__module__", None) == module:
            declared = getattr(each, "__hand_written__", None)
            found = [declared.operator] if declared else [o.for_spec(each) for o in built_in]
        yield from ((f"{module}.{name}", operator) for operator in found if operator)


def _namespaces(source: Path | str) -> list[Namespace]:
    if isinstance(source, str):
        if os.getcwd() not in sys.path:  # as under `python -m`
            sys.path.append(os.getcwd())
        return _imported(source)
    if not (path := _file_of(source)).is_file():
        raise SpecError("there is no such file, nor a folder with an __init__.py")
    packages = packages_around(path)
    parts = [*(each.name for each in reversed(packages)), path.stem]
    name = ".".join(parts).removesuffix(".__init__")
    put_on_path((packages[-1] if packages else path).parent, Path.cwd())
    if packages:
        with suppress(ImportError):  # the file may do without what its package needs
            importlib.import_module(name)
    if _identity(Path(getattr(sys.modules.get(name), "__file__", None) or "")) == _identity(path):
        return _imported(name)
    return [runpy.run_path(str(path), run_name=name)]


def _imported(name: str) -> list[Namespace]:
    """A package brings along those of its modules that it imports."""
    importlib.import_module(name)
    modules = (each for key, each in list(sys.modules.items()) if f"{key}.".startswith(f"{name}."))
    return [vars(each) for each in modules if getattr(each, "__file__", None)]


@contextmanager
def _blaming(source: Path | str) -> Iterator[None]:
    """Names the last line of the user's own code that an error came through."""
    try:
        yield
    except SyntaxError as error:
        place = f"{error.filename}:{error.lineno}" if error.filename else source
        raise SpecError(f"{place}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        problem = error if isinstance(error, SpecError) else f"{type(error).__name__}: {error}"
        frames = traceback.walk_tb(error.__traceback__)
        own = [(frame, line) for frame, line in frames if _is_users(frame.f_globals, source)]
        place = f"{own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else source
        if not own and isinstance(error, ModuleNotFoundError):
            problem = "there is no such file or module"
        is_placed = str(problem).startswith(f"{str(place).rpartition(':')[0]}:")
        raise SpecError(str(problem) if is_placed else f"{place}: {problem}") from None


def _is_users(namespace: Namespace, source: Path | str) -> bool:
    if isinstance(source, str):
        return str(namespace.get("__name__")).partition(".")[0] == source.partition(".")[0]
    home = (packages_around(_file_of(source)) or [_file_of(source)])[-1]
    return Path(namespace.get("__file__") or "").is_relative_to(home)
