"""Remembers what the host has worked out from a device's tensor, since reading one has to wait."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from kernelgen.torch_compat.autograd import version_of

Reader = TypeVar("Reader", bound=Callable[..., Any])


def until_changed(read: Reader) -> Reader:
    """Keeps the latest `read(tensor, *rest)` for each tensor, until it is changed in place.

    The answer must be a plain value: a tensor would belong to the stream that computed it.
    """
    known: Any = WeakTensorKeyDictionary()

    @wraps(read)
    def remembering(tensor: Tensor, *rest: Hashable) -> object:
        if tensor.is_cpu or tensor.is_inference():  # The latter does not count its changes.
            return read(tensor, *rest)
        question = (version_of(tensor), rest)
        asked, answer = known.get(tensor, (None, None))
        if asked != question:
            answer = read(tensor, *rest)
            known[tensor] = question, answer
        return answer

    return cast(Reader, remembering)
