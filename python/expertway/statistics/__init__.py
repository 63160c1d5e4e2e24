"""What a running job's ranks have moved, and who waited how long for whom."""

from expertway.statistics.report import Report, gather
from expertway.statistics.suspects import SlowLink, SlowRank
from expertway.statistics.totals import PeerStatistics, Statistics

__all__ = ["PeerStatistics", "Report", "SlowLink", "SlowRank", "Statistics", "gather"]
