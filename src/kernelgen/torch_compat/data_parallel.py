"""`DistributedDataParallel`, which `replicate` also uses, and FSDP."""

import inspect
import weakref
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, Protocol

import torch
import torch.distributed.utils
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from kernelgen.torch_compat.tracing import never_compiled, only_inlined

# The methods that are replaced, with their parameters, and what else `Wrapper` needs to find.
_METHODS = {
    "_ddp_init_helper": "self parameters expect_sparse_gradient param_to_name_mapping static_graph",
    "_register_delay_all_reduce_hook": "self bucket_cap_mb param_to_hook_all_reduce device_ids",
    "_pre_forward": "self inputs kwargs",
    "_post_forward": "self output",
}
_ATTRIBUTES = (
    "_delay_all_reduce_all_params",
    "_delay_all_reduce_params",
    "_join_config",
    "_set_static_graph",
    "_use_python_reducer",
    "mixed_precision",
    "require_backward_grad_sync",
)
_IGNORED = "_ddp_params_and_buffers_to_ignore"


class _HiddenName(str):
    """Of a parameter that the wrapper ignores, although it is to be kept in step."""


class Wrapper:
    """A `DistributedDataParallel`, held weakly, and what it was about to build its reducer from."""

    def __init__(self, wrapper: Any, *arguments: Any) -> None:
        self._wrapper: Any = weakref.proxy(wrapper)
        self._reduced, self._are_sparse, self._names = arguments
        self._left_out: set[int] | None = None
        self.group = wrapper.process_group

    @property
    def module(self) -> nn.Module:
        """Under `replicate` it is only a list of the parameters."""
        found: nn.Module = self._wrapper.module
        return found

    @property
    def parameters(self) -> list[Tensor]:
        """Those that it keeps in step, frozen or not."""
        return _parameters_in_step(self.module)

    @property
    def synchronizes(self) -> bool:
        """False under `no_sync`."""
        return bool(self._wrapper.require_backward_grad_sync)

    @property
    def unusual_option(self) -> str | None:
        """One with which it does not simply reduce the parameters' gradients in each backward."""
        wrapper = self._wrapper
        options = {
            'optimize_ddp="python_reducer"': wrapper._use_python_reducer,
            "mixed_precision": wrapper.mixed_precision is not None,
            "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
            "join()": wrapper._join_config.enable,
        }
        return next((name for name, is_on in options.items() if is_on), None)

    def expect_sparse(self, parameters: Collection[Tensor]) -> None:
        """torch only does so for its own embedding modules. Call it before `leave_out`."""
        sparse, known = set(map(id, parameters)), zip(self._reduced, self._are_sparse, strict=True)
        self._are_sparse = [is_sparse or id(each) in sparse for each, is_sparse in known]

    def reduce_with(self, hook: Callable[..., object]) -> None:
        """Make it the communication hook, unless there is one. Its state is the group."""
        if not self._wrapper._comm_hooks:
            self._wrapper.register_comm_hook(self.group, hook)

    def leave_out(self, parameters: Collection[Tensor]) -> None:
        """Build a reducer for all the others, unless the present one is that."""
        wrapper, left_out = self._wrapper, set(map(id, parameters))
        if left_out == self._left_out or wrapper._delay_all_reduce_all_params:
            return
        kept = [at for at, each in enumerate(self._reduced) if id(each) not in left_out]
        # A reducer needs a parameter, and does not mind if none of its own gets a gradient.
        stand_in = torch.zeros(1, device=wrapper.device, requires_grad=True)
        _build_reducer(
            wrapper,
            [self._reduced[at] for at in kept] or [stand_in],
            [self._are_sparse[at] for at in kept] or [False],
            {new: self._names[at] for new, at in enumerate(kept) if at in self._names},
            wrapper.static_graph,
        )
        if self._left_out is not None:  # it had a reducer, whose settings the new one takes over
            hooks, wrapper._comm_hooks = vars(wrapper).get("_comm_hooks", []), []
            for hook, state in hooks:
                wrapper.register_comm_hook(state, hook)
            if wrapper.static_graph:
                wrapper.static_graph = False
                wrapper._set_static_graph()
        self._left_out = left_out


class Watcher(Protocol):
    def before_forward(self) -> None: ...
    def after_forward(self, output: object) -> None: ...


_ddp: Any = DistributedDataParallel
_build_reducer: Any = getattr(_ddp, "_ddp_init_helper", None)
_watchers: "weakref.WeakKeyDictionary[nn.Module, Watcher]" = weakref.WeakKeyDictionary()
_Watch = Callable[[Wrapper], Watcher | None]
_MeetUnknown = Callable[[nn.Module, list[Tensor], str], None]


def watch_wrappers(watch: _Watch, meet_unknown: _MeetUnknown) -> None:
    """Show each new wrapper to `watch`. If that gives a watcher, it must have called `leave_out`.

    A later torch's wrapper may not be as this file expects. It is then left as it is, and
    `meet_unknown` gets it, the parameters that it keeps in step, and the name that has changed.
    """
    for name, expected in _METHODS.items():
        method = getattr(_ddp, name, None)
        if not callable(method) or [*inspect.signature(method).parameters] != expected.split():
            return _report_wrappers(meet_unknown, name)
    _replace_methods(watch, meet_unknown)


def hide_from_wrappers(
    choose: Callable[[list[Tensor]], list[Tensor]], share: Callable[[list[Tensor], Any], None]
) -> None:
    """A wrapper refuses parameters on two kinds of device, so it is not shown those of `choose`.

    Where it would have broadcast them, `share` gets them and its group.
    """
    initialise = _ddp.__init__

    @wraps(initialise)
    def construct(wrapper: Any, module: nn.Module, *arguments: Any, **keywords: Any) -> None:
        if not (hidden := choose(_parameters_in_step(module))):
            initialise(wrapper, module, *arguments, **keywords)
            return
        chosen, had = set(map(id, hidden)), vars(module).get(_IGNORED)
        names = [name for name, each in module.named_parameters() if id(each) in chosen]
        names += [f".{name}" for name in names]  # its reducer's name for one of the root's own
        vars(module)[_IGNORED] = [*getattr(module, _IGNORED, ()), *map(_HiddenName, names)]
        try:
            initialise(wrapper, module, *arguments, **keywords)
        finally:
            del vars(module)[_IGNORED]
            if had is not None:
                vars(module)[_IGNORED] = had
        given = inspect.signature(initialise).bind(wrapper, module, *arguments, **keywords)
        if given.arguments.get("init_sync", True):
            share(hidden, wrapper.process_group)

    _ddp.__init__ = construct


def broadcast_fp8_as_bytes() -> None:
    """A new wrapper broadcasts every parameter, and gloo has no fp8."""
    utilities: Any = torch.distributed.utils
    if (broadcast := getattr(utilities, "_sync_params_and_buffers", None)) is None:
        return

    def as_bytes(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn else tensor

    @wraps(broadcast)
    def share(process_group: Any, module_states: Any, *arguments: Any, **keywords: Any) -> None:
        broadcast(process_group, list(map(as_bytes, module_states)), *arguments, **keywords)

    utilities._sync_params_and_buffers = share


def _report_wrappers(meet_unknown: _MeetUnknown, changed: str) -> None:
    """By public means alone."""
    set_state = _ddp.__setstate__

    def report(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module" and module is not None:
            meet_unknown(parent, _parameters_in_step(module), changed)

    @wraps(set_state)
    def restore(wrapper: Any, state: Any) -> None:
        set_state(wrapper, state)
        report(wrapper, "module", wrapper.module)

    register_module_module_registration_hook(report)
    _ddp.__setstate__ = restore


def _replace_methods(watch: _Watch, meet_unknown: _MeetUnknown) -> None:
    """Module hooks would miss `replicate`. The Python reducer's traced forward is unwatched."""
    pre_forward, post_forward = _ddp._pre_forward, _ddp._post_forward
    register_delay = _ddp._register_delay_all_reduce_hook

    def show(wrapper: Any, *arguments: Any) -> bool:
        vars(wrapper).pop("_has_watcher", None)  # a copy has the original's
        if missing := [name for name in _ATTRIBUTES if not hasattr(wrapper, name)]:
            meet_unknown(wrapper, _parameters_in_step(wrapper.module), missing[0])
            return False
        if (watcher := watch(Wrapper(wrapper, *arguments))) is not None:
            _watchers[wrapper], wrapper._has_watcher = watcher, not wrapper._use_python_reducer
        return watcher is not None

    @wraps(_build_reducer)
    def build(*arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(_build_reducer).bind(*arguments, **keywords).arguments
        if not show(*[*given.values()][:4]):
            _build_reducer(*arguments, **keywords)

    @wraps(register_delay)
    def delay(wrapper: Any, *arguments: Any, **keywords: Any) -> None:
        register_delay(wrapper, *arguments, **keywords)
        if getattr(wrapper, "_delay_all_reduce_all_params", True):  # it will build no reducer
            show(wrapper, [], [], {})

    @wraps(pre_forward)
    @only_inlined
    def before(wrapper: Any, /, *inputs: Any, **keywords: Any) -> Any:
        if wrapper._has_watcher:
            _before_forward(wrapper)
        return pre_forward(wrapper, *inputs, **keywords)

    @wraps(post_forward)
    @only_inlined
    def after(wrapper: Any, output: Any) -> Any:
        output = post_forward(wrapper, output)
        if wrapper._has_watcher:
            _after_forward(wrapper, output)
        return output

    _ddp._has_watcher, _ddp._register_delay_all_reduce_hook = False, delay
    _ddp._ddp_init_helper, _ddp._pre_forward, _ddp._post_forward = build, before, after


def _parameters_in_step(module: nn.Module) -> list[Tensor]:
    ignored = {name for name in getattr(module, _IGNORED, ()) if not isinstance(name, _HiddenName)}
    return [each for name, each in module.named_parameters() if name not in ignored]


@never_compiled
def _before_forward(wrapper: nn.Module) -> None:
    _watchers[wrapper].before_forward()


@never_compiled
def _after_forward(wrapper: nn.Module, output: object) -> None:
    _watchers[wrapper].after_forward(output)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP has taken over any of the module's parameters."""
    return "_is_fsdp_managed_module" in module.__dict__


def tensors_in(output: object) -> list[Tensor]:
    """Those in any nest of lists, dicts and dataclasses, as DDP finds them."""
    return list(torch.nn.parallel.distributed._find_tensors(output))  # type: ignore[no-untyped-call]
