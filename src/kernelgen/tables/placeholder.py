"""The parameter of a virtual table. It is empty, so arithmetic on it would skip every row.

An initialiser sets the table's first weights. Whatever else needs its values is refused.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kernelgen.tables.first_weights import Distribution
from kernelgen.tables.parameter import TableParameter
from kernelgen.torch_compat.callers import caller_of_override
from kernelgen.torch_compat.subclasses import tree_leaves, without_overrides
from kernelgen.torch_compat.tracing import is_inside_compiler, never_compiled, only_inlined

# These place, wrap, copy or step every parameter alike, and an empty one is right for them.
_BOOKKEEPERS = (
    *("kernelgen.", "torch._", "torch.autograd.", "torch.distributed.", "torch.export."),
    *("torch.fx.", "torch.nn.modules.module", "torch.nn.parallel.", "torch.optim."),
    *("torch.multiprocessing.", "torch.serialization"),
)
_AVERAGER = "torch.optim.swa_utils"
_VIEWS = frozenset(
    {
        *("data", "detach", "flatten", "reshape", "view", "view_as", "expand_as"),
        *("T", "mT", "t", "real"),
    }
)
_COPIES = frozenset(
    {
        *("clone", "contiguous", "to", "type", "type_as", "cpu", "cuda", "pin_memory"),
        *("half", "bfloat16", "float", "double", "requires_grad_", "share_memory_", "detach_"),
    }
)
_COMPARISONS = ("equal", "allclose")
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
_INITS_OF_TORCH = ("normal_", "uniform_", "constant_", "zeros_", "ones_")
_KEYWORDS = {"from": "a", "to": "b"}  # of `Tensor.uniform_`


class Initialisable(Protocol):
    name: str

    def initialise(self, change: Callable[[Distribution], Distribution], call: str) -> None: ...


@dataclass(frozen=True)
class _Link:
    name: str
    rows: Callable[[], Initialisable | None]  # a weak reference, which a copy lacks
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
        return _view(self.detach(), replace(self.link, is_strict=False))

    @staticmethod
    def run(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return _run(function, arguments, keywords)


class _View(Tensor):
    """What `.data`, `.detach()` and their like give."""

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
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _view(tensor: Tensor, link: _Link) -> Tensor:
    view = tensor.as_subclass(_View)
    view.link = link
    return view


@never_compiled
def _run(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Overrides are off."""
    call = partial(function, *arguments, **keywords)
    module, initialiser = caller_of_override()
    if (module.startswith(_BOOKKEEPERS) and module != _AVERAGER) or is_inside_compiler():
        return call()
    leaves = tree_leaves((arguments, keywords))
    own = [x for x in leaves if isinstance(x, VirtualParameter | _View) and "link" in vars(x)]
    if not own:
        return call()
    name, link = function.__name__, own[0].link
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
    if initialiser is not None and initialiser not in _INITS_OF_TORCH:
        raise _refusal(f"torch.nn.init.{initialiser}", link)  # it depends on the number of rows
    is_subject = (arguments[0] if arguments else keywords.get("tensor")) is own[0]
    if is_subject and name in _INITIALISERS and (rows := link.rows()) is not None:
        others = [each for each in leaves if isinstance(each, Tensor) and each is not own[0]]
        if len(own) == 1 and all(each.numel() == 1 for each in others):
            call()  # torch checks the arguments
            given = {_KEYWORDS.get(key, key): x for key, x in keywords.items() if key != "tensor"}
            rows.initialise(partial(_changed, name, arguments[1:], given), name)
            return own[0]
    if is_subject and name in _VIEWS | _COPIES:
        if (result := call()) is own[0] or not isinstance(result, Tensor):
            return result
        return _view(result, link if name in _VIEWS else replace(link, rows=lambda: None))
    makes_tensor = name.startswith("new") or name.endswith("_like")
    if makes_tensor or function.__name__ in ("__get__", "__set__") or not link.is_strict:
        return call()
    if name not in (*_COMPARISONS, "__setitem__") and not name.startswith("_foreach"):
        with suppress(RuntimeError, IndexError):  # as from `max` of no values
            result = call()
            if not any(isinstance(each, Tensor) for each in tree_leaves(result)):
                return result  # it only asked about the tensor
    raise _refusal(name, link)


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
