"""Members that FBGEMM reads at every call, and that here only say how a module was made."""

from typing import Any

from torch import nn

_FIXED = {"pooling_mode", "output_dtype", "bounds_check_mode_int"}


class FixedOptions(nn.Module):
    """A new value would have no effect, so it is refused."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and vars(self).get(name, value) != value:
            raise AttributeError(
                f"{name} cannot be changed. Make a module with the new value, and load this one's "
                "state dict into it"
            )
        super().__setattr__(name, value)
