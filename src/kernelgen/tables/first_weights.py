"""What decides the first weights of a virtual table's rows."""

import hashlib
from typing import NamedTuple


class FirstWeights(NamedTuple):
    """The arguments of `draw_one`, in templates/common/first_weights.h."""

    seed: int
    center: float
    scale: float
    uniform: bool

    @classmethod
    def of(cls, name: str, seed: int, init_range: tuple[float, float] | None) -> "FirstWeights":
        digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
        mixed = int.from_bytes(digest[:8], "little", signed=True)
        low, high = init_range or (-1.0, 1.0)
        return cls(mixed, (low + high) / 2, (high - low) / 2, init_range is not None)
