"""The bytes between ranks, and the memory that an exchange holds."""

import re
from pathlib import Path

import pytest
import torch

import expertway
from support.pool import SMALLEST_WINDOW, new_exchange, shared_exchange
from support.trial import run_trips
from support.trip import Trip

WINDOW_LIMIT = 64_000_000


def expected_bytes(trial, peer):
    """What this rank reads from the peer's window in dispatch, and writes to it in combine."""
    trip, data, placed = trial.trip, trial.data, trial.placed
    choices = placed.token[placed.home == peer]
    tokens = len(choices.unique())
    scale_bytes = 0 if data.scales is None else 4 * data.scales.shape[1]
    weight_bytes = 4 * trip.topk if "weights" in trial.inputs else 0
    row_bytes = trip.hidden + -(-trip.hidden // 128) if trip.fp8_combine else trip.hidden * trip.dtype.itemsize
    # A row that is summed at home takes its weight along.
    home_bytes = len(choices) * (row_bytes + 4) if trip.sum == "at_home" else tokens * row_bytes
    values = tokens * trip.topk if trip.layout == "compact" else len(choices)
    return (
        tokens * (data.sent.shape[1] * data.sent.element_size() + scale_bytes + weight_bytes),
        home_bytes + (4 * values if trip.values else 0),
    )


def count_bytes(rank, trip):
    exchange = shared_exchange(rank, count_traffic=True, window_bytes=2 * SMALLEST_WINDOW[rank.device.type])
    before = exchange.traffic()
    (trial,) = run_trips(rank, trip, exchange=exchange)
    for peer, (old, new) in enumerate(zip(before, exchange.traffic(), strict=True)):
        if peer != rank.rank:
            moved, expected = (new[0] - old[0], new[1] - old[1]), expected_bytes(trial, peer)
            assert moved == expected, f"dispatch and combine moved {moved} bytes with rank {peer}; expected {expected}"
            near = exchange.nodes[peer] == exchange.nodes[rank.rank]
            assert (new.routing_bytes > old.routing_bytes) == near, f"the routing for rank {peer} was miscounted"


COUNTED = {
    "several experts on each rank": Trip(topk=12, values="owner"),
    "repeated ids": Trip(routing="repeated", weights="late", layout="slabs", max_tokens=16, capacity=256),
    "cast": Trip(fp8="float", hidden=1000, routing="sparse", weights=None),
    "nvfp4": Trip(block_format="nvfp4", hidden=1000),
    "compact with values": Trip(layout="compact", fp8="ue8m0", cast_by_caller=True, values="owner", split=True),
    "at home": Trip(sum="at_home", topk=6),
    "fp8 combine": Trip(fp8_combine=True, hidden=2500, topk=6),
    "streamed": Trip(tokens=(1500, 0, 700, 3), hidden=512, routing="skewed"),
}


@pytest.mark.parametrize("case", COUNTED)
def test_a_row_crosses_once_per_rank_and_direction(pool, case):
    pool.run(4, count_bytes, COUNTED[case])


def shared_bytes():
    """All that this process has mapped as shared and writable."""
    spans = re.findall(r"^(\w+)-(\w+) rw-s", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def stream_a_production_batch(rank):
    """The batch of rank 0 is larger than the window."""
    tokens = 4608 if rank.rank == 0 else 8
    x = (torch.arange(tokens) % 251).bfloat16()[:, None].repeat(1, 7168).to(rank.device)
    ids = torch.full((tokens, 8), -1)
    ids[:, 3] = 255 - rank.rank
    before = shared_bytes()
    with new_exchange(rank, experts=256, topk=8, hidden=7168) as exchange:
        batch = exchange.dispatch(x, ids.to(rank.device))
        out = exchange.combine(batch.x, batch)
        exchange.synchronize()
        mapped = shared_bytes() - before
    assert torch.equal(out.cpu(), x.cpu()), "the batch did not come back unchanged"
    return exchange.window_bytes, mapped


def test_the_default_window_is_small_and_does_not_grow(node_pool):
    for window_bytes, mapped in node_pool.run(2, stream_a_production_batch):
        assert window_bytes == expertway.DEFAULT_WINDOW_BYTES <= WINDOW_LIMIT < 4608 * 7168 * 2
        if node_pool.device_type == "cpu":
            assert 2 * window_bytes <= mapped <= 2 * WINDOW_LIMIT


def hold_two_decode_batches(rank, sms):
    exchange = shared_exchange(rank, sms=sms if rank.device.type == "cuda" else 1)
    x = torch.zeros(128, 7168, dtype=torch.bfloat16).to(rank.device)
    ids = torch.arange(0, 256, 32).repeat(128, 1).to(rank.device)
    options = {"experts": 256, "max_tokens": 128, "layout": "compact"}
    dispatches = [exchange.send_dispatch(x, ids, **options) for _ in range(2)]
    combines = [exchange.send_combine(batch.x, batch) for batch in [each.receive() for each in dispatches]]
    for each in combines:
        each.receive()
    exchange.synchronize()
    return [each.reads_input for each in dispatches + combines]


@pytest.mark.parametrize(("ranks", "sms"), [(4, 32), (8, 16)])
def test_the_default_window_holds_two_decode_calls(pool, ranks, sms):
    assert pool.run(ranks, hold_two_decode_batches, sms) == [[False] * 4] * ranks


def odd_window(rank):
    with new_exchange(rank, window_bytes=(3 << 20) + 1) as exchange:
        run_trips(rank, Trip(), exchange=exchange)
    return exchange.window_bytes


def test_a_window_is_rounded_up(pool):
    for window_bytes in pool.run(2, odd_window):
        assert window_bytes == 4 << 20 if pool.device_type == "cuda" else 3 << 20 < window_bytes <= 4 << 20
