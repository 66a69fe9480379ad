"""Times random inputs, which nothing was tuned to, and ranks them against the best peer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    case: str
    interface: str
    peer: str
    peer_time: float
    our_time: float

    @property
    def ratio(self) -> float:
        return self.peer_time / self.our_time
