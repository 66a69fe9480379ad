"""Who called a torch function. Some of torch's helpers show a subclass only their parts."""

import inspect
from types import FrameType

# A call passes through these on its way to a `__torch_function__`.
_BETWEEN = ("torch.overrides", "torch._tensor", "torch.functional", "torch.utils._device")
_INIT = "torch.nn.init"


def caller_of_override() -> tuple[str, str | None]:
    """The calling module's name. If that is `torch.nn.init`, also the function that was asked for.

    Only for code that runs under a `__torch_function__`.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame and (frame.f_code.co_name == "__torch_function__" or _module(frame) in _BETWEEN):
        frame = frame.f_back
    module, initialiser = _module(frame), None
    while frame is not None and _module(frame) == _INIT:
        initialiser, frame = frame.f_code.co_name, frame.f_back
    return module, initialiser


def _module(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__", ""))
