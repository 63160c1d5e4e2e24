"""Random shapes, routings and options, compared with the reference bit for bit."""

import random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.cluster import Cluster
from support.pool import SMALLEST_WINDOW
from support.random_trip import random_trip
from support.trial import check_trips

# Without shrinking, since every failing example can cost a timeout. The message prints the whole trip.
QUICK = settings(
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)


@st.composite
def trips(draw, ranks, salt=None):
    tokens = draw(st.tuples(*[st.integers(0, 70) | st.integers(0, 4)] * ranks))
    hidden = draw(st.integers(1, 400) | st.sampled_from([8, 64, 128, 256, 384]))
    experts = draw(st.integers(ranks, 40) | st.integers(ranks, 300))
    topk = draw(st.integers(1, min(experts, 10)))
    seed = draw(st.integers(0, 2**30))
    # Hypothesis favours small changes to earlier examples, which in so few would leave many options untried.
    options = random.Random(repr((tokens, hidden, experts, topk, seed, salt)))
    return random_trip(options, tokens, hidden, experts, topk, seed)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@QUICK
@given(data=st.data(), small_window=st.booleans())
def test_any_trip_matches_the_reference(pool, ranks, data, small_window):
    config = {"window_bytes": SMALLEST_WINDOW[pool.device_type]} if small_window else {}
    pool.run(ranks, check_trips, data.draw(trips(ranks)), **config)


NODES = {"2x1": "ab", "2x2": "aabb", "2x4": "aaaabbbb", "3x2": "aabbcc", "1+4": "abbbb", "scattered": "abacbaad"}


@pytest.mark.parametrize("layout", NODES.values(), ids=NODES)
@pytest.mark.parametrize("mode", ["relay", "direct"])
@pytest.mark.parametrize("link", ["tcp", "verbs", "efa", "cxi"])
@settings(QUICK, max_examples=8)
@given(data=st.data())
def test_any_trip_on_any_nodes(node_pool, layout, mode, link, data):
    pool = node_pool.across(Cluster(layout, mode, link))
    config = {"window_bytes": SMALLEST_WINDOW[pool.device_type], "network_bytes": 8 << 20}
    pool.run(len(layout), check_trips, data.draw(trips(len(layout), salt=pool.cluster)), **config)
