"""TorchRec names the classes that it builds, and has no way to register others.

So its functions are run with those names bound to our classes. TorchRec's own sharders go on
working in the same process.
"""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import version
from types import CodeType, FunctionType
from typing import Any

TESTED_VERSIONS = ("1.8.0", "1.9.2")


class UnsupportedTorchRec(ImportError):
    def __init__(self, change: str) -> None:
        super().__init__(
            f"kernelgen cannot plug into TorchRec {version('torchrec')}: {change}. It is tested "
            f"with TorchRec {' and '.join(TESTED_VERSIONS)}"
        )


def find(path: str) -> Any:
    """What `module:attribute` names under `torchrec.distributed`. The attribute may have dots."""
    module, _, attributes = path.partition(":")
    try:
        found = import_module(f"torchrec.distributed.{module}")
        for name in attributes.split("."):
            found = getattr(found, name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise UnsupportedTorchRec(f"{path} cannot be found ({error})") from error
    return found


def rebound(
    function: Callable[..., Any], if_used: Mapping[str, object] | None = None, /, **names: object
) -> Callable[..., Any]:
    """A copy of a function in which these global names stand for other things.

    It must use each of `names`, but need not use those of `if_used`.
    """
    plain = inspect.unwrap(function)
    for name in names:
        if name not in _names_in(plain.__code__):
            raise UnsupportedTorchRec(f"{plain.__qualname__} does not make a {name}")
    scope = plain.__globals__ | dict(if_used or {}) | names
    copy = FunctionType(plain.__code__, scope, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy


def builder(kind: Any, /, **names: object) -> Callable[..., Any]:
    """Makes instances of that very class, with these names rebound in its constructor."""
    construct = rebound(kind.__init__, **names)

    def build(*arguments: Any, **keywords: Any) -> Any:
        instance = kind.__new__(kind)
        construct(instance, *arguments, **keywords)
        return instance

    return build


def _names_in(code: CodeType) -> set[str]:
    """Those of its inner functions too."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
