"""Small operations on vectors of ids and slots."""

import torch
from torch import Tensor


def where(mask: Tensor) -> Tensor:
    return mask.nonzero().view(-1)


def pieces(values: Tensor, size: int) -> list[Tensor]:
    """Like `split`, but an empty tensor has none."""
    return [values[start : start + size] for start in range(0, len(values), size)]


def put_rows(target: Tensor, places: Tensor, rows: Tensor) -> None:
    """`index_copy_`, which torch lacks for fp8."""
    if target.itemsize == 1:
        target, rows = target.view(torch.uint8), rows.view(torch.uint8)
    target.index_copy_(0, places, rows)


def distinct(values: Tensor) -> Tensor:
    """In ascending order."""
    found: Tensor = torch.unique(values)
    return found


def locate(values: Tensor, ascending: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each value is in `ascending`, which is not empty, and if so where."""
    places = torch.searchsorted(ascending, values).clamp_(max=len(ascending) - 1)
    return ascending.index_select(0, places) == values, places


def is_among(values: Tensor, ascending: Tensor) -> Tensor:
    if not len(ascending):
        return torch.zeros_like(values, dtype=torch.bool)
    return locate(values, ascending)[0]


def host_ids(values: object) -> Tensor:
    advice = "ids must be 1-D integers that fit an int64 (view unsigned ones as that)"
    try:
        ids = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{advice}: {error}") from None
    if ids.ndim != 1 or (ids.numel() and ids.dtype not in (torch.int32, torch.int64)):
        raise TypeError(f"{advice}, got {ids.dtype} of shape {list(ids.shape)}")
    return ids.long().contiguous()
