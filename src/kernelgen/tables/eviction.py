"""Which rows of a virtual table to delete."""

from dataclasses import dataclass, fields
from numbers import Real

from kernelgen.runtime.checks import integer


@dataclass(frozen=True, kw_only=True)
class Eviction:
    """A row is deleted, with its optimizer state, if it fails any of the limits that are given.

    Args:
        max_age: the seconds since its last update, less those in which the table lay saved.
        min_updates: the number of steps that have updated it.
        min_norm: the L2 norm of its weights.
        max_rows: of the rows that pass, only this many stay: those updated last.
        every: evict after each step whose number is a multiple of this. By default a table's own
            eviction runs as often as training pays for its scans.
    """

    max_age: float | None = None
    min_updates: int | None = None
    min_norm: float | None = None
    max_rows: int | None = None
    every: int | None = None

    def __post_init__(self) -> None:
        given = {
            f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None
        }
        if not given.keys() - {"every"}:
            raise ValueError("an Eviction needs max_age, min_updates, min_norm or max_rows")
        for name, value in given.items():
            if name not in ("max_age", "min_norm"):
                object.__setattr__(self, name, integer(name, value, least=int(name == "every")))
            elif not (isinstance(value, Real) and float(value) >= 0):
                raise ValueError(f"{name} must be a number of at least 0, got {value!r}")
