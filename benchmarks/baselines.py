"""DeepEP 2.1.0 (dd758ca) round trips in microseconds, measured earlier with all ranks sharing one H200 under MPS.

Each is its best run, timed as in expertway.benchmark.timing. They are comparable only with figures from such a machine.
"""

from dataclasses import replace
from typing import NamedTuple

from expertway.benchmark.workload import Case


class Baseline(NamedTuple):
    case: Case
    api: str
    round_trip_us: float


_LOW_LATENCY = [
    (Case("slabs", tokens=1), 35.2),
    (Case("slabs", tokens=8), 38.3),
    (Case("slabs", tokens=32), 49.2),
    (Case("slabs", tokens=128), 114.4),
    (Case("slabs", tokens=128, skew=1.0), 233.9),
    (Case("slabs", 8, 16, 128, hidden=4096, experts=128), 131.7),
]

BASELINES = [
    *(Baseline(case, "low-latency", us) for case, us in _LOW_LATENCY),
    *(Baseline(replace(case, mode="slabs-late"), "low-latency", us) for case, us in _LOW_LATENCY),
    Baseline(Case("grouped", 4, 32, 8), "V2 expanded", 45.2),
    Baseline(Case("grouped", 4, 32, 128), "V2 expanded", 110.0),
    Baseline(Case("grouped", 8, 16, 8), "V2 expanded", 66.6),
    Baseline(Case("grouped", 8, 16, 128), "V2 expanded", 364.0),
    Baseline(Case("compact", 4, 32, 128), "V2", 88.8),
    Baseline(Case("grouped", 4, 32, 4096), "V2 expanded", 1713),
    Baseline(Case("grouped", 8, 16, 4096), "V2 expanded", 4500),
    Baseline(Case("compact", 4, 32, 4096), "V2", 1271),
    Baseline(Case("compact", 8, 16, 4096), "V2", 3929),
    Baseline(Case("compact", 4, 32, 4096), "V1 normal", 1405),
    Baseline(Case("compact", 8, 16, 4096), "V1 normal", 3787),
    Baseline(Case("compact", 2, 8, 4096), "V1 normal", 1924),
]
