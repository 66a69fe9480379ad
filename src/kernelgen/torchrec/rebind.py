"""TorchRec names the classes that it builds, and has no way to register others.

So its functions are run with those names bound to our classes. TorchRec's own sharders go on
working in the same process.
"""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import version
from types import FunctionType
from typing import Any

TESTED_VERSION = "1.8.0"


class UnsupportedTorchRec(ImportError):
    def __init__(self, change: str) -> None:
        super().__init__(
            f"kernelgen cannot plug into TorchRec {version('torchrec')}: {change}. It is tested "
            f"with TorchRec {TESTED_VERSION}"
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
        if name not in plain.__code__.co_names:
            raise UnsupportedTorchRec(f"{plain.__qualname__} does not make a {name}")
    scope = plain.__globals__ | dict(if_used or {}) | names
    copy = FunctionType(plain.__code__, scope, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy
