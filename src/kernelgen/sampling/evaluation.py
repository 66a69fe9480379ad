"""Works out a traced logit processor in plain torch, for the fallback."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from kernelgen.genscript.rules.expressions import Kind, Rank, Value
from kernelgen.genscript.rules.logit_spec import Processor

_TYPES = {Kind.FLOAT: torch.float32, Kind.INT: torch.int64, Kind.BOOL: torch.bool}
# Any other operation is torch's function of the same name.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("same", "broadcast", "to_float", "to_int", "to_bool"), lambda x: x),
    "power": torch.pow,
    "inverse": torch.reciprocal,
    "equal": torch.eq,
    "both": torch.logical_and,
    "either": torch.logical_or,
    "negate": torch.logical_not,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "sum": lambda x: x.sum(1, keepdim=True),
}


class Evaluation(dict[Value, Tensor]):
    """Gives each traced value, as a matrix if it is per element, and else as a column."""

    def __init__(self, processor: Processor, call: Mapping[str, Any]) -> None:
        self._processor, self._call = processor, dict(call)
        self._logits: Tensor = call["values"]

    def __missing__(self, value: Value) -> Tensor:
        if value.operands:
            operation = _OPERATIONS.get(value.op) or getattr(torch, value.op)
            found = operation(*(self[each] for each in value.operands))
        else:
            found = self._leaf(value)
        rows, size = self._logits.shape
        tensor = torch.as_tensor(found, device=self._logits.device).to(_TYPES[value.kind])
        self[value] = tensor.expand(rows, size if value.rank is Rank.ELEMENT else 1)
        return self[value]

    def faults(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The name of each fault code, the rows that have it, and the value to report."""
        for at, each in enumerate(self._processor.lists):
            largest = torch.nn.functional.pad(self._list(each.argument), (0, 1)).amax(1, True)
            yield f"BAD_LIST_{at}", largest > self._logits.shape[1], largest
        for at, rule in enumerate(self._processor.requirements):
            bits = self[rule.got].contiguous().view(torch.int32)
            yield f"REQUIREMENT_{at}", self[rule.is_broken], bits

    def _leaf(self, value: Value) -> Any:
        name, size = str(value.payload), self._logits.shape[1]
        given, columns = self._call.get(name), torch.arange(size, device=self._logits.device)
        match value.op:
            case "constant":
                return value.payload
            case "logits" | "width" | "column":
                return {"logits": self._logits, "width": size, "column": columns}[value.op]
            case "per_row":
                return self._call[f"shared_{name}"] if given is None else given[:, None]
            case "bitmask":
                return 1 if given is None else given[:, columns // 32] >> columns % 32 & 1
            case "counts":
                return self._tally(name, by_position=False)
            case "sparse" if (values := self._call[f"{name}_values"]) is not None:
                positions = self._tally(name, by_position=True)
                return torch.nn.functional.pad(values, (1, 0)).gather(1, positions)
        return 0 if given is None else given

    def _list(self, name: str) -> Tensor:
        given: Tensor | None = self._call[name]
        return (self._logits[:, :0] if given is None else given).long()

    def _tally(self, name: str, by_position: bool) -> Tensor:
        """How often each token is listed, or 1 more than its last position."""
        tokens, (rows, size) = self._list(name), self._logits.shape
        tokens = tokens.where((tokens >= 0) & (tokens < size), size)
        ones = torch.ones_like(tokens)
        amounts, reduction = (ones.cumsum(1), "amax") if by_position else (ones, "sum")
        return ones.new_zeros(rows, size + 1).scatter_reduce(1, tokens, amounts, reduction)[:, :-1]
