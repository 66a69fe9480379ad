"""The parameter of a virtual table. It is empty, so a write to it would skip every row.

An initialiser sets the table's first weights, and any other write is refused. To all else it is an
empty tensor.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kernelgen.tables.first_weights import Distribution
from kernelgen.tables.parameter import TableParameter
from kernelgen.tables.table import FP8
from kernelgen.torch_compat.subclasses import tree_leaves, without_overrides
from kernelgen.torch_compat.tracing import is_inside_compiler, never_compiled, only_inlined

_VIEWS = frozenset(
    {
        *("data", "detach", "flatten", "reshape", "view", "view_as", "expand_as"),
        *("T", "mT", "t", "real"),
    }
)
_SLICES = ("__getitem__", "narrow", "select")
_COPIES = frozenset(
    {
        *("clone", "contiguous", "to", "type", "type_as", "cpu", "cuda", "pin_memory"),
        *("half", "bfloat16", "float", "double"),
    }
)
_KEEP_VALUES = ("requires_grad_", "share_memory_", "detach_")
# What each call makes of the present distribution. The parameters have torch's names.
_INITIALISERS: dict[str, Callable[..., tuple[Any, Any, bool]]] = {
    "normal_": lambda _, mean=0, std=1, generator=None: (mean, std, False),
    "uniform_": lambda _, a=0, b=1, generator=None: ((a + b) / 2, (b - a) / 2, True),
    "constant_": lambda _, val: (val, 0, True),
    "fill_": lambda _, value: (value, 0, True),
    "zero_": lambda _: (0, 0, True),
    "mul_": lambda old, other: (old.center * other, old.scale * other, old.uniform),
    "div_": lambda old, other: (old.center / other, old.scale / other, old.uniform),
    "add_": lambda old, other, alpha=1: (old.center + alpha * other, old.scale, old.uniform),
    "sub_": lambda old, other, alpha=1: (old.center - alpha * other, old.scale, old.uniform),
}
_KEYWORDS = {"from": "a", "to": "b"}  # of `Tensor.uniform_`


class Initialisable(Protocol):
    name: str

    def initialise(self, change: Callable[[Distribution], Distribution], call: str) -> None: ...


@dataclass(frozen=True)
class _Link:
    """How a tensor comes from a table."""

    name: str
    rows: Callable[[], Initialisable | None]  # weak. None unless it stands for all their weights
    is_view: bool = True
    is_strict: bool = True


class VirtualParameter(TableParameter):
    link: _Link

    @classmethod
    def bind(cls, parameter: nn.Parameter, rows: Initialisable) -> None:
        cls.convert(parameter).link = _Link(rows.name, weakref.ref(rows))

    def passed_over(self) -> Tensor:
        """A view that takes initialisers, and is an empty tensor to all else."""
        if torch.compiler.is_compiling():
            return self.detach()
        return _derived(self.detach(), replace(self.link, is_strict=False))

    @staticmethod
    def run(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return _run(function, arguments, keywords)


class _Derived(Tensor):
    """A view or a copy of the parameter, or an empty result of arithmetic on it."""

    link: _Link

    @classmethod
    @only_inlined
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        with without_overrides():
            if torch.compiler.is_compiling():
                return function(*arguments, **keywords or {})
            return _run(function, arguments, keywords or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return plain(self).detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def plain(tensor: Tensor) -> Tensor:
    """Without what ties a derived tensor to its table."""
    with without_overrides():
        return tensor.as_subclass(Tensor) if isinstance(tensor, _Derived) else tensor


def _derived(tensor: Tensor, link: _Link) -> Tensor:
    derived = tensor.as_subclass(_Derived)
    derived.link = link
    return derived


def _links(values: object) -> list[_Link]:
    own = (each for each in tree_leaves(values) if isinstance(each, VirtualParameter | _Derived))
    return [each.link for each in own if "link" in vars(each)]


@never_compiled
def _run(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Overrides are off."""
    call, name = partial(function, *arguments, **keywords), function.__name__
    if is_inside_compiler():
        return call()
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", name)
        if (name, attribute) == ("__set__", "data"):
            _check_assignment(*arguments)
        if name == "__set__" or attribute not in _VIEWS:
            return call()
        name = attribute
    subject = arguments[0] if arguments else keywords.get("tensor")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    writes = is_in_place or name == "__setitem__" or keywords.get("inplace")
    for link in _links(subject if writes else keywords.get("out")):
        rows = link.rows() if link.is_view else None
        if rows is not None and _is_initialiser(name, subject, (arguments, keywords)):
            _check_initialiser(function, subject, arguments, keywords)
            given = {_KEYWORDS.get(key, key): x for key, x in keywords.items() if key != "tensor"}
            rows.initialise(partial(_changed, name, arguments[1:], given), name)
            return subject
        if link.is_view and link.is_strict and not _is_empty_step(name, arguments):
            raise _refusal(name, link)
    result = call()
    if writes or type(result) is not Tensor or name.startswith("new") or name.endswith("_like"):
        return result
    is_rearranged = name in _VIEWS or name in _COPIES  # its other arguments give no values
    links = _links(subject if is_rearranged else (arguments, keywords))
    if 0 not in result.shape or not links:
        return result
    source = links[0].rows if is_rearranged else lambda: None
    is_view = links[0].is_view and (name in _VIEWS or name in _SLICES)
    return _derived(result, replace(links[0], rows=source, is_view=is_view))


def _is_initialiser(name: str, subject: object, arguments: object) -> bool:
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    others = [each for each in tensors if each.numel() != 1]
    return name in _INITIALISERS and len(others) == 1 and others[0] is subject


def _check_initialiser(
    function: Any, subject: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> None:
    """torch checks the arguments. It has no samplers for fp8, so it is shown fp32 instead."""
    shown = subject.float() if subject.dtype is FP8 else subject
    if arguments:
        function(shown, *arguments[1:], **keywords)
    else:
        function(**{**keywords, "tensor": shown})


def _is_empty_step(name: str, arguments: Sequence[Any]) -> bool:
    """L-BFGS adds to parameters that have no gradient, and puts back its copies of them."""
    if not arguments or not isinstance(table := arguments[0], VirtualParameter):
        return False
    if (keeper := table.keeper()) is not None and not keeper.is_hidden:
        return False
    sources = [link.rows() for link in _links(arguments[1:])]
    return (name, sources) in (("add_", []), ("copy_", [table.link.rows()]))


def _check_assignment(target: Tensor, values: Tensor) -> None:
    """A move assigns a table its own weights. Averaging assigns it others."""
    for own, given in zip(_links(target), _links(values), strict=False):
        if own.is_view and own.is_strict and given.rows() is not own.rows():
            raise _refusal("assigning .data", own)


def _changed(
    name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], old: Distribution
) -> Distribution:
    center, scale, is_uniform = _INITIALISERS[name](old, *arguments, **keywords)
    return Distribution(float(center), float(scale), is_uniform)


def _refusal(call: str, link: _Link) -> Exception:
    return RuntimeError(
        f"{call} cannot work on virtual table {link.name!r}, whose parameter is empty and holds "
        f"none of its rows. Leave it out (its numel() is 0), and use bags.virtual_table("
        f"{link.name!r}) or state_dict(). To initialise it, use normal_, uniform_ or constant_"
    )
