"""Finds the ranks and links that hold a job up. Waits are shares of the waiting rank's time, by [waiter, awaited]."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[np.float64]
"""NaN where a rank does not wait for the other directly."""

# How many times the usual wait a suspect causes, so that jitter among equals names nobody.
_CONTRAST = 3


class SlowRank(NamedTuple):
    rank: int
    share: float
    """Of their time that the others waited for it, beyond its own longest wait."""
    before: str
    """The call that it is mostly late for: "dispatch" or "combine"."""


class SlowLink(NamedTuple):
    sender: int
    receiver: int
    share: float
    """Of its time that the receiver waited for the sender's rows."""


def _seen(shares: Shares) -> Shares:
    return shares[~np.isnan(shares)]


def _usual(shares: Shares) -> float:
    """The lower median, so that up to half may be slow."""
    seen = _seen(shares)
    return float(np.quantile(seen, 0.5, method="lower")) if seen.size else 0.0


def slow_ranks(dispatch: Shares, combine: Shares, link: Shares, nodes: list[int], threshold: float) -> list[SlowRank]:
    """A rank that is late only because it waited for another, or for a link, is not slow itself."""
    late = dispatch + combine
    # The upper median: a peer that is slow too waits less.
    caused = np.array([-_usual(-column) for column in late.T])
    # A slow link holds up both ends, and with them their nodes, whose ranks go through a call together.
    excess = np.nan_to_num(link - _usual(link)).clip(0)
    held_up = (np.equal.outer(nodes, nodes) * np.maximum(excess, excess.T).max(axis=1)).max(axis=1)
    suffered = np.nan_to_num(late).max(axis=1) + held_up
    found = []
    for rank, share in enumerate(caused - suffered):
        if share >= threshold and caused[rank] >= _CONTRAST * _usual(np.delete(caused, rank)):
            mostly_dispatch = np.nansum(dispatch[:, rank]) >= np.nansum(combine[:, rank])
            found.append(SlowRank(rank, float(share), "dispatch" if mostly_dispatch else "combine"))
    return sorted(found, key=lambda each: -each.share)


def slow_links(link: Shares, threshold: float) -> list[SlowLink]:
    least = max(threshold, _CONTRAST * _usual(link))
    found = [
        SlowLink(int(sender), int(receiver), float(link[receiver, sender]))
        for receiver, sender in np.argwhere(link >= least)
    ]
    return sorted(found, key=lambda each: -each.share)
