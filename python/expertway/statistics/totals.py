"""One rank's counters."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from expertway._native import InvalidArgumentError


class PeerStatistics(NamedTuple):
    dispatch_bytes: int
    """Of this rank's tokens for the peer's experts, with their scales and weights."""
    combine_bytes: int
    """Of the rows that those experts returned."""
    dispatch_wait_ns: int
    """For the peer to begin a dispatch."""
    combine_wait_ns: int
    """For the peer to begin a combine."""
    link_wait_ns: int
    """Across nodes: for the peer's rows, once every rank had begun."""


@dataclass(frozen=True)
class Statistics:
    """Totals since the exchange was created or rejoined. Subtract earlier ones to get those of an interval."""

    rank: int
    seconds: float
    calls: int
    """Dispatches, combines and barriers."""
    expert_tokens: list[int]
    """By expert, and zero for other ranks'. If the exchange has no `experts`, it ends at the last that got a token."""
    peers: list[PeerStatistics]

    def __sub__(self, earlier: "Statistics") -> "Statistics":
        if (earlier.rank, len(earlier.peers)) != (self.rank, len(self.peers)):
            raise InvalidArgumentError(
                f"the earlier statistics are of rank {earlier.rank} of {len(earlier.peers)}; expected rank {self.rank} "
                f"of {len(self.peers)}"
            )
        peers = [
            PeerStatistics(*(new - old for new, old in zip(now, before, strict=True)))
            for now, before in zip(self.peers, earlier.peers, strict=True)
        ]
        tokens = [new - old for new, old in zip_longest(self.expert_tokens, earlier.expert_tokens, fillvalue=0)]
        interval = Statistics(self.rank, self.seconds - earlier.seconds, self.calls - earlier.calls, tokens, peers)
        if min(interval.seconds, interval.calls, *tokens, *map(min, peers)) < 0:
            raise InvalidArgumentError(
                f"the statistics after {earlier.calls} calls do not precede those after {self.calls}; expected earlier "
                "ones of the same exchange, with no rejoin since"
            )
        return interval
