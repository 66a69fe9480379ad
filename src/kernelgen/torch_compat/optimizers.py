"""The parts of `torch.optim.Optimizer` that a subclass needs if it has no per-parameter loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


class _Empty(torch.optim.Optimizer):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's would import the compiler, which takes a second."""


class BareOptimizer(torch.optim.Optimizer):
    """Runs torch's hooks around a subclass's `update`, `checkpoint` and `restore`."""

    # How many global hooks of each kind the subclass knows to have no effect on it.
    idle_global_hooks = 0

    def initialise(self, defaults: dict[str, Any]) -> None:
        """In place of torch's constructor, since the subclass has its own groups and state."""
        template = _Empty([{"params": []}], defaults)
        vars(self).update(
            {k: v for k, v in vars(template).items() if k not in ("state", "param_groups")}
        )

    def update(self) -> None:
        raise NotImplementedError

    def checkpoint(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError

    def has_gradients(self) -> bool:
        groups = self.param_groups
        return any(each.grad is not None for group in groups for each in group["params"])

    def unscales(self) -> bool:
        """Whether `update` honours the `grad_scale` and `found_inf` that a `GradScaler` sets."""
        return False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure` runs first, and its result is returned."""
        idle = self.idle_global_hooks
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or len(_global_optimizer_pre_hooks) > idle
            or len(_global_optimizer_post_hooks) > idle
        ):
            return self.profile_hook_step(BareOptimizer._step)(self, closure)
        return self.update() if closure is None else self._step(closure)

    # This keeps torch from wrapping `step`, since its wrapper takes longer than a small update.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.update()
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` fails on an optimizer with no gradient, unless this is true."""
        return self.unscales() or not self.has_gradients()

    def state_dict(self) -> dict[str, Any]:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = self.checkpoint()
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's own would cast each state to the type of its parameter."""
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, dict(state_dict)) or state_dict
        self.restore(state_dict)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)
