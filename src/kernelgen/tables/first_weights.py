"""What decides the first weights of a virtual table's rows."""

import hashlib
from typing import NamedTuple


class Distribution(NamedTuple):
    """Uniform within `center` +- `scale`, or else a bell of that mean and deviation."""

    center: float
    scale: float
    uniform: bool

    @classmethod
    def of(cls, init_range: tuple[float, float] | None) -> "Distribution":
        low, high = init_range or (-1.0, 1.0)
        return cls((low + high) / 2, (high - low) / 2, init_range is not None)


class FirstWeights(NamedTuple):
    """The arguments of `draw_one`, in templates/common/first_weights.h."""

    seed: int
    center: float
    scale: float
    uniform: bool

    @classmethod
    def drawn_from(cls, name: str, seed: int, distribution: Distribution) -> "FirstWeights":
        digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
        return cls(int.from_bytes(digest[:8], "little", signed=True), *distribution)
