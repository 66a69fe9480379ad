"""Makes lasting tensors inside a call that `torch.compile` may be turning into a CUDA graph."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

Result = TypeVar("Result")


def outside_graph_pools(device: torch.device, make: Callable[[], Result]) -> Result:
    """While a graph warms up, its thread allocates from a pool where nothing may outlive the call.

    So on a GPU another thread runs `make`, which cannot take a lock that the caller holds.
    """
    if device.type != "cuda":
        return make()
    result: Future[Result] = Future()

    def run() -> None:
        try:
            made = make()
            torch.cuda.current_stream(device).synchronize()  # the caller may use another stream
            result.set_result(made)
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # no thread can start once the interpreter is shutting down
        return make()
    return result.result()
