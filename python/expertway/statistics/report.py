"""All ranks' counters together, and what they say."""

import pickle
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import zip_longest
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from expertway._native import Error, InvalidArgumentError
from expertway.group import as_group, gathering_on
from expertway.statistics.suspects import Shares, slow_links, slow_ranks
from expertway.statistics.totals import PeerStatistics, Statistics

if TYPE_CHECKING:
    from expertway.exchange import Exchange

DEFAULT_THRESHOLD = 0.05
_MOST_NAMED = 4


class Report:
    """Printing it gives the findings.

    Args:
        statistics: Each rank's, in any order. Those of masked ranks may be missing.
        nodes: Each rank's node. None is a single node.
        threshold: The share of their time that ranks must lose to a rank or link for it to be named.
    """

    def __init__(
        self, statistics: Sequence[Statistics], nodes: Sequence[int] | None = None, threshold: float = DEFAULT_THRESHOLD
    ) -> None:
        if not 0 < threshold < 1:
            raise InvalidArgumentError(f"threshold is {threshold}; expected a share between 0 and 1")
        self.statistics = {each.rank: each for each in statistics}
        sizes = {len(each.peers) for each in statistics}
        if len(sizes) != 1 or len(self.statistics) != len(statistics):
            given = [f"{each.rank} of {len(each.peers)}" for each in statistics]
            raise InvalidArgumentError(f"the statistics are of ranks {given}; expected different ones of one exchange")
        (self.size,) = sizes
        self.nodes = [0] * self.size if nodes is None else list(nodes)
        if len(self.nodes) != self.size:
            raise InvalidArgumentError(f"nodes is {self.nodes}; expected one for each of {self.size} ranks")
        self.threshold = threshold
        self.seconds = max(each.seconds for each in statistics)
        self.calls = max(each.calls for each in statistics)
        self.expert_tokens = [
            sum(tokens) for tokens in zip_longest(*(each.expert_tokens for each in statistics), fillvalue=0)
        ]
        self.dispatch_waits, self.combine_waits, self.link_waits = self._waits()
        self.slow_ranks = slow_ranks(self.dispatch_waits, self.combine_waits, self.link_waits, self.nodes, threshold)
        self.slow_links = slow_links(self.link_waits, threshold)

    def table(self, field: str) -> NDArray[np.int64]:
        """A field of `PeerStatistics`, by [rank, peer]."""
        if field not in PeerStatistics._fields:
            raise InvalidArgumentError(f"field is {field!r}; expected one of {', '.join(PeerStatistics._fields)}")
        table = np.zeros((self.size, self.size), np.int64)
        for rank, totals in self.statistics.items():
            table[rank] = [getattr(peer, field) for peer in totals.peers]
        return table

    def findings(self) -> list[str]:
        """A sentence for each of the worst ranks and links, or one that there is none."""
        sentences = [
            f"{self._name(rank).capitalize()} is slow: the others lost {share:.0%} of their time to it, mostly before "
            f"{call}."
            for rank, share, call in self.slow_ranks[:_MOST_NAMED]
        ]
        sentences += [
            f"The link from {self._name(sender)} to {self._name(receiver)} is slow: the receiver lost {share:.0%} of "
            "its time to it."
            for sender, receiver, share in self.slow_links[:_MOST_NAMED]
        ]
        if unnamed := len(self.slow_ranks) + len(self.slow_links) - len(sentences):
            sentences.append(f"{unnamed} more stand out.")
        return sentences or ["No rank or link stands out."]

    def plot(self, path: str | PathLike[str]) -> None:
        """Saves the heat maps, in the format that the name ends in."""
        if find_spec("matplotlib") is None:
            raise Error("the heat map needs matplotlib; run `pip install matplotlib`")
        from expertway.statistics.heat_map import draw

        draw(self).savefig(path)

    def __str__(self) -> str:
        lines = [*self.findings(), f"{self.calls} calls in {self.seconds:.3g} s."]
        if any(self.expert_tokens):
            busiest = int(np.argmax(self.expert_tokens))
            tokens = self.expert_tokens[busiest]
            lines.append(
                f"Expert {busiest} is the busiest: {tokens} tokens, {tokens / np.mean(self.expert_tokens):.2f} times "
                "the mean."
            )
        waits = np.nan_to_num(self.dispatch_waits + self.combine_waits) + np.nan_to_num(self.link_waits)
        moved = self.table("dispatch_bytes") + self.table("combine_bytes")
        lines.append("rank  node  expert tokens  MB with peers  longest wait")
        for rank, totals in sorted(self.statistics.items()):
            peer = int(waits[rank].argmax())
            longest = f"{waits[rank, peer]:6.1%} for rank {peer}" if waits[rank, peer] else "  none"
            megabytes = (moved[rank].sum() - moved[rank, rank]) / 1e6
            lines.append(
                f"{rank:4}  {self.nodes[rank]:4}  {sum(totals.expert_tokens):13}  {megabytes:13.1f}  {longest}"
            )
        return "\n".join(lines)

    def _name(self, rank: int) -> str:
        return f"rank {rank} (node {self.nodes[rank]})" if max(self.nodes) > 0 else f"rank {rank}"

    def _waits(self) -> tuple[Shares, Shares, Shares]:
        nanoseconds = np.full((self.size, 1), np.nan)
        for rank, totals in self.statistics.items():
            nanoseconds[rank] = max(totals.seconds * 1e9, 1)
        dispatch, combine, link = (self.table(f"{kind}_wait_ns") for kind in ("dispatch", "combine", "link"))
        same_node = np.equal.outer(self.nodes, self.nodes)
        # With relays, only some pairs on different nodes hear from each other directly.
        waited = dispatch + combine + link > 0
        direct = (same_node | waited | waited.T) & ~np.eye(self.size, dtype=bool)
        return (
            np.where(direct, dispatch / nanoseconds, np.nan),
            np.where(direct, combine / nanoseconds, np.nan),
            np.where(direct & ~same_node, link / nanoseconds, np.nan),
        )


def gather(
    exchange: "Exchange", group: Any = None, *, since: Statistics | None = None, threshold: float = DEFAULT_THRESHOLD
) -> Report:
    """Collective over `group`, which has the exchange's ranks. Every rank gets the report.

    `since` is an earlier `exchange.statistics()` of this rank, and leaves out what came before it, such as start-up.
    """
    mine: Statistics | str
    try:
        mine = exchange.statistics() if since is None else exchange.statistics() - since
    except InvalidArgumentError as error:
        mine = f"rank {exchange.rank}: {error}"
    with gathering_on(exchange.device):
        everyones = [pickle.loads(each) for each in as_group(group).all_gather(pickle.dumps(mine))]
    for each in everyones:
        if isinstance(each, str):
            raise InvalidArgumentError(each)
    return Report(everyones, exchange.nodes, threshold)
