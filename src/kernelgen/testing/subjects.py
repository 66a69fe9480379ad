"""What a check needs of any kind of operator: calls to make, and what those leave out."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.backends import BACKENDS, Backend
from kernelgen.genscript.dtypes import DType
from kernelgen.genscript.variant import Variant
from kernelgen.testing.comparing import Arguments
from kernelgen.testing.guarding import Guard

Case = Mapping[str, Any] | Sequence[Any]


@dataclass(frozen=True)
class Options:
    """The arguments of `check`, which describes them."""

    reference: Callable[..., Any]
    inputs: Mapping[str, Any]
    cases: Sequence[Case]
    dtypes: Sequence[DType]
    tolerance: float

    def applied_to(self, drawn: Arguments, known: Iterable[str]) -> dict[str, Any]:
        """`drawn`, with what `inputs` says in its place. A tensor that is absent stays so."""
        if unknown := self.inputs.keys() - (names := dict.fromkeys(known)):
            raise TypeError(f"inputs names {min(unknown)!r}, which is none of {', '.join(names)}")
        arguments = dict(drawn)
        for name, given in self.inputs.items():
            if not callable(given):
                arguments[name] = given
            elif drawn[name] is not None:
                wanted = list(inspect.signature(given).parameters)
                if unknown := set(wanted) - arguments.keys():
                    raise TypeError(
                        f"the function for {name} may take any of {', '.join(arguments)}, by "
                        f"those names, and not {min(unknown)!r}"
                    )
                arguments[name] = given(**{each: arguments[each] for each in wanted})
        return arguments


@dataclass(frozen=True)
class Trial:
    label: str
    run: Callable[[Guard], int]  # raises `Mistake`, or gives the number of gradients it compared


@dataclass
class Subject:
    name: str
    trials: list[Trial] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)  # trials may add to it
    all_nan: set[str] = field(default_factory=set)  # the trials in which some result was
    backends: Sequence[Backend] = tuple(BACKENDS.values())
    variants: Sequence[Variant] = ()  # where some have templates that only some chips run


def describe(name: str, arguments: Arguments) -> str:
    """A call, as in `scale(x=fp16[3, 8], factor=0.5)`."""
    return f"{name}({', '.join(f'{key}={_short(each)}' for key, each in arguments.items())})"


def _short(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    dtype = str(value.dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
    return f"{dtype}{list(value.shape)}{'' if value.is_contiguous() else ' strided'}"


def telling_number(default: float | None, kind: type) -> float:
    """The default, unless it is one that would hide a term or a factor."""
    if default is None:
        return 2 if kind is int else 0.5
    return default if kind is int else {0.0: 0.125, 1.0: 0.75}.get(default, default)


def draw(shape: Sequence[int], dtype: torch.dtype, below: int = 2) -> Tensor:
    """Normal numbers, or integers from 0."""
    if dtype.is_floating_point:
        return torch.randn(tuple(shape), dtype=torch.float32).to(dtype)
    most = 2 if dtype is torch.bool else min(below, torch.iinfo(dtype).max)
    return torch.randint(max(most, 1), tuple(shape)).to(dtype)
