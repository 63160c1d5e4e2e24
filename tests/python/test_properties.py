"""Random shapes, routings and options, compared with the reference bit for bit."""

import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.cluster import Cluster
from support.pool import SMALLEST_WINDOW
from support.reference import round_up
from support.trial import check_trips
from support.trip import LAYOUTS, ROUTINGS, ROW_TYPES, SCALE_FORMATS, SUMS, Trip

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

    def one_of(*choices):
        return options.choice(choices)

    def flag():
        return one_of(False, True)

    routing = one_of(*ROUTINGS[:-1], *ROUTINGS)
    layout = one_of(*LAYOUTS)
    compact = layout == "compact"
    alignment = 1 if compact else one_of(1, 3, 8, 128 if experts <= 40 else 2)
    max_tokens = max(*tokens, 1) + one_of(0, 5) if flag() and (layout != "slabs" or experts <= 40) else None
    # Repeated ids can outgrow a default slab.
    repeats_in_slab = max_tokens and layout == "slabs" and routing == "repeated"
    fp8 = one_of(None, None, *SCALE_FORMATS)
    weights = one_of("early", None) if compact else one_of("early", "late", "unused", None)
    return Trip(
        tokens=tokens,
        hidden=hidden,
        experts=experts,
        topk=topk,
        dtype=one_of(*ROW_TYPES),
        id_type=one_of(torch.int64, torch.int32),
        routing=routing,
        seed=seed,
        strided=one_of(False, False, True),
        guarded=flag(),
        split=flag(),
        sms=one_of(None, None, 1, 3),
        layout=layout,
        alignment=alignment,
        max_tokens=max_tokens,
        capacity=round_up(max(sum(tokens), 1) * topk, alignment) if repeats_in_slab else None,
        zero=one_of("none", "gaps", "unused"),
        fp8=fp8,
        cast_by_caller=bool(fp8) and flag(),
        column_major_scales=bool(fp8) and flag(),
        foreign_weights=compact and bool(weights) and flag(),
        weights=weights,
        sum=one_of(*SUMS),
        biases=one_of(0, 0, 1, 2),
        values=one_of(None, "owner", "added" if compact else None),
    )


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
