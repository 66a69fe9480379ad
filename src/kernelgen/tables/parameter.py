"""The parameter of a table that has more to it than its values: a cache, or a fused optimizer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol, Self, cast

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor

from kernelgen.torch_compat.autograd import gradient_hooks
from kernelgen.torch_compat.subclasses import tree_leaves, without_overrides
from kernelgen.torch_compat.tracing import is_inside_compiler, never_compiled, only_inlined

_plain_grad: Any = Tensor.grad
# Optimizers, gradient clipping and the module itself ask for these at every step.
_NEED_NO_VALUES = frozenset(
    {
        *(Tensor.data_ptr, Tensor.dim, Tensor.element_size, Tensor.numel, Tensor.size),
        *(Tensor.is_complex, Tensor.is_floating_point, Tensor.requires_grad_, Tensor.__len__),
    }
)
_VIEW_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real")
_CHANGES = (
    *("__set__", "requires_grad_", "share_memory_"),
    *("register_hook", "register_post_accumulate_grad_hook"),
)


class GradientKeeper(Protocol):
    """What keeps the gradients of a module's fused tables, which it knows by their indices."""

    used: set[int]  # the tables that autograd may have saved since the last step
    # Whether only lookups train the tables, as in FBGEMM. To any other use they are constants.
    only_lookups: bool
    is_hidden: bool  # whether one of torch's optimizers is stepping, and passes over the tables

    def gradient_of(self, index: int) -> Tensor | None: ...
    def set_gradient(self, index: int, gradient: Tensor | None) -> None: ...
    def add_gradient(self, index: int, gradient: Tensor) -> None: ...
    def notice_change(self, index: int, parameter: Tensor) -> None: ...
    def only_for(self, tables: frozenset[int]) -> AbstractContextManager[Sequence[Tensor]]: ...


class TableParameter(nn.Parameter):
    """An ordinary leaf to autograd. A copy of it is a plain parameter."""

    # This is a weak reference. In a cycle, the tables' memory would outlive their last user.
    keeper: Callable[[], GradientKeeper | None] = staticmethod(lambda: None)
    table_index = 0

    @classmethod
    def convert(cls, parameter: nn.Parameter) -> Self:
        """In place, since other optimizers and the user may hold the parameter."""
        if not isinstance(parameter, TableParameter):
            requires_grad = parameter.requires_grad
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(_hand_over)  # type: ignore[no-untyped-call]
            parameter.requires_grad_(requires_grad)
        if not isinstance(parameter, cls):
            parameter.__class__ = cls
        assert isinstance(parameter, cls)
        return parameter

    @property
    @only_inlined
    def grad(self) -> Tensor | None:
        if (keeper := self.keeper()) is not None:
            gradient = keeper.gradient_of(self.table_index)
            # Dynamo copies it with the parameter, and fails if the two are on different devices.
            return None if type(self) is HostParameter and is_inside_compiler() else gradient
        return cast(Tensor | None, _plain_grad.__get__(self))

    @grad.setter
    @never_compiled
    def grad(self, gradient: Tensor | None) -> None:
        if (keeper := self.keeper()) is not None:
            keeper.set_gradient(self.table_index, gradient)
        else:
            _plain_grad.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def set_(self, *arguments: Any, **keywords: Any) -> Self:
        """torch does not show this method to `__torch_function__`."""
        super().set_(*arguments, **keywords)
        if (keeper := self.keeper()) is not None:
            keeper.notice_change(self.table_index, self)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone().as_subclass(Tensor), self.requires_grad)

    @staticmethod
    def run(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Make a call that torch has shown to this class."""
        return function(*arguments, **keywords)

    @classmethod
    @only_inlined  # or the guards of its own frame would call it again
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if torch.compiler.is_compiling():
            if any(isinstance(each, HostParameter) for each in tree_leaves((arguments, keywords))):
                _announce_use(function, arguments, keywords)
            with without_overrides():
                return function(*arguments, **keywords)
        if function is torch.autograd.backward:
            return _backward(*arguments, **keywords)
        if function is torch.autograd.grad and _by_keeper(arguments[1]):
            return _grad(*arguments, **keywords)
        with without_overrides():
            _announce_use(function, arguments, keywords)
            result = cls.run(function, arguments, keywords)
            is_change = function.__name__ in _CHANGES and isinstance(arguments[0], cls)
            if is_change and (keeper := arguments[0].keeper()) is not None:
                keeper.notice_change(arguments[0].table_index, arguments[0])
            return result


class HostParameter(TableParameter):
    """It is the whole table while some rows are in a cache, so each use flushes that first.

    This is a class, and not a flag, because Dynamo reads a tensor's attributes off its class.
    """

    before_use: Callable[[], object] = staticmethod(lambda: None)


def _share(table: TableParameter) -> Any:
    return reduce_tensor(nn.Parameter(table.detach(), table.requires_grad))  # type: ignore[no-untyped-call]


# torch.multiprocessing goes by the exact class, and would give another process a copy.
ForkingPickler.register(TableParameter, _share)


def has_user_hooks(parameter: Tensor) -> bool:
    return any(hook is not _hand_over for hook in gradient_hooks(parameter))


@never_compiled
def _hand_over(parameter: TableParameter) -> None:
    """Autograd has left a gradient from another use of the table, such as a tied head."""
    if (keeper := parameter.keeper()) is not None:
        with without_overrides():
            gradient = _plain_grad.__get__(parameter)
            _plain_grad.__set__(parameter, None)
        if gradient is not None and not keeper.only_lookups:
            keeper.add_gradient(parameter.table_index, gradient)
    elif not parameter.numel():  # a virtual table, which torch's optimizers must not step
        parameter.grad = None


def _backward(tensors: Any, inputs: Any = None, **keywords: Any) -> None:
    """A fused lookup is not linked to its tables in the graph, but to its keeper's anchors."""
    with ExitStack() as stack:
        for keeper, tables in _by_keeper(inputs).items():
            inputs = [
                *tree_leaves(inputs),
                *stack.enter_context(keeper.only_for(frozenset(tables))),
            ]
        stack.enter_context(without_overrides())
        torch.autograd.backward(tensors, inputs=inputs, **keywords)


def _grad(outputs: Any, inputs: Sequence[Any], **keywords: Any) -> tuple[Tensor | None, ...]:
    """As in FBGEMM, tables that only lookups train are updated, and count as unused."""
    keepers = _by_keeper(inputs)
    if not (keywords.get("allow_unused") and all(keeper.only_lookups for keeper in keepers)):
        raise RuntimeError(
            "torch.autograd.grad cannot give the gradient of a table that has a fused "
            "optimizer. Call backward(), and read the table's .grad"
        )
    with ExitStack() as stack:
        wanted = list(inputs)
        for keeper, tables in keepers.items():
            wanted += stack.enter_context(keeper.only_for(frozenset(tables)))
        stack.enter_context(without_overrides())
        return torch.autograd.grad(outputs, wanted, **keywords)[: len(inputs)]


def _tables_in(values: object) -> list[TableParameter]:
    return [each for each in tree_leaves(values) if isinstance(each, TableParameter)]


def _by_keeper(values: object) -> dict[GradientKeeper, list[int]]:
    found: dict[GradientKeeper, list[int]] = {}
    for table in _tables_in(values):
        if (keeper := table.keeper()) is not None:
            found.setdefault(keeper, []).append(table.table_index)
    return found


@never_compiled
def _announce_use(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    if function.__name__ in ("__get__", "__set__", "__delete__"):  # of an attribute
        uses_values = (
            function.__name__ == "__get__" and function.__self__.__name__ in _VIEW_ATTRIBUTES
        )
    else:
        uses_values = function not in _NEED_NO_VALUES
    for table in _tables_in((arguments, keywords)) if uses_values else ():
        if isinstance(table, HostParameter):
            table.before_use()
        if (keeper := table.keeper()) is not None:
            keeper.used.add(table.table_index)
