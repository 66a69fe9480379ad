"""The language of specs. See docs/rowwise.md and docs/own-optimizer.md."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from kernelgen.genscript.spec import *  # noqa: F403
from kernelgen.genscript.spec import Value as Value

if TYPE_CHECKING:
    from torch import Tensor

_P = ParamSpec("_P")
_Traced = TypeVar("_Traced", covariant=True)
_Real = TypeVar("_Real", covariant=True)


class RowFunction(Protocol[_P, _Traced, _Real]):
    """What `rowwise` gives, to a type checker. Another spec calls it with values."""

    __name__: str

    @overload
    def __call__(self, first: Value, /, *values: Any, **named: Any) -> _Traced: ...
    @overload
    def __call__(self, *values: _P.args, **named: _P.kwargs) -> _Real: ...


@overload
def rowwise(function: Callable[_P, Value]) -> "RowFunction[_P, Value, Tensor]": ...
@overload
def rowwise(
    function: Callable[_P, tuple[Value, Value]],
) -> "RowFunction[_P, tuple[Value, Value], tuple[Tensor, Tensor]]": ...
@overload
def rowwise(
    function: Callable[_P, tuple[Value, ...]],
) -> "RowFunction[_P, tuple[Value, ...], tuple[Tensor, ...]]": ...
def rowwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of one row into a differentiable torch function, for every backend."""
    from kernelgen.runtime.row_functions import row_function  # optimizers render without torch

    return row_function(function)
