"""Tells which tool is walking a model's modules, for those tools that have no hook."""

import inspect

from torch.compiler import is_compiling

Walker = tuple[str, str]  # a function's module and name

# It takes a model's parameters and buffers for the keys of its state dict, and gives only those
# the prefix of a wrapper such as DDP. `set_state_dict` goes through it.
KEY_LISTER: Walker = ("torch.distributed.checkpoint.state_dict", "_load_model_state_dict")
_WALKS = {
    *("modules", "named_modules", "children", "named_children", "named_buffers"),
    *("recurse", "_iterate_valid_model_state"),
}


def walker() -> Walker | None:
    """Who began the walk. Call it from a module's own `named_children` or its kin, or from
    a function that they call.
    """
    if is_compiling() or (own := inspect.currentframe()) is None:
        return None
    frame = own.f_back and own.f_back.f_back
    del own  # a frame that holds itself would keep its callers' tensors alive
    while frame is not None and frame.f_code.co_name in _WALKS:
        frame = frame.f_back
    return None if frame is None else (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
