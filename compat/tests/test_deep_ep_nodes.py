"""What the buffers say about several nodes, and which route they take between them."""

import re
from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch
from trips import (
    Trip,
    check_low_latency_step,
    check_v2_step,
    low_latency_dispatch,
    normal_trip,
    v1_buffer,
    v2_buffer,
    v2_step,
)

import deep_ep
import expertway
from deep_ep import _domains
from support.cluster import Cluster

# Each rank's node, then the ranks in each rank's node, and the logical sizes in hybrid mode.
LAYOUTS = [
    ("aaaa", [4, 4, 4, 4], (1, 4)),
    ("aabbcc", [2] * 6, (3, 2)),
    ("abc", [1, 1, 1], (3, 1)),
    ("aaab", [3, 3, 3, 1], (1, 4)),
    ("aabccc", [2, 2, 1, 3, 3, 3], (1, 6)),
    ("abab", [2, 2, 2, 2], (1, 4)),
]


def domains(rank, layout, node_sizes, hybrid):
    nodes = [ord(letter) - ord("a") for letter in layout]
    physical, flat = (len(set(layout)), node_sizes[rank.rank]), (1, rank.size)
    assert expertway.nodes_of(rank.group, rank.device) == nodes

    _domains._known.clear()  # Earlier tests had this group on other nodes.
    assert deep_ep.get_physical_domain_size(rank.group) == physical
    if rank.rank == 0:  # The other ranks are not needed again.
        sizes = [deep_ep.get_logical_domain_size(rank.group, allowed) for allowed in (True, None, False)]
        assert sizes == [hybrid, hybrid, flat]

    for allowed, logical in [(True, hybrid), (False, flat)]:
        buffer = v2_buffer(rank, allow_hybrid_mode=allowed)
        assert buffer.get_physical_domain_size() == (buffer.num_rdma_ranks, buffer.num_nvlink_ranks) == physical
        assert buffer.get_logical_domain_size() == (buffer.num_scaleout_ranks, buffer.num_scaleup_ranks) == logical
        assert deep_ep.comm.get_logical_domain_size(buffer, not allowed) == logical
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(rank.rank, logical[1])
        trip = Trip(rank, 1, topk=6)
        for expand in (False, True):
            check_v2_step(trip, v2_step(buffer, trip, do_expand=expand), hybrid=allowed)

    buffer = v1_buffer(rank)
    assert (buffer.runtime.get_num_rdma_ranks(), buffer.runtime.get_rdma_rank()) == (physical[0], nodes[rank.rank])
    normal_trip(buffer, trip)


@pytest.mark.parametrize(("layout", "node_sizes", "hybrid"), LAYOUTS, ids=[each[0] for each in LAYOUTS])
def test_domains(cpu_pool, layout, node_sizes, hybrid):
    cpu_pool.across(Cluster(layout)).run(len(layout), domains, layout, node_sizes, hybrid)


def copies_sent(rank, options):
    """Of tokens that choose every rank."""
    tokens, hidden = 32, 2048
    buffer = v2_buffer(rank, **options)
    ids = torch.arange(rank.size).repeat(tokens, 1)
    buffer.dispatch(torch.ones(tokens, hidden, dtype=torch.bfloat16), ids, num_experts=rank.size)
    return round(sum(peer.bytes for peer in buffer.runtime.exchange.network_traffic()) / (tokens * hidden * 2))


@pytest.mark.parametrize(
    ("options", "copies"), [({}, 1), ({"allow_hybrid_mode": False}, 3), ({"allow_multiple_reduction": False}, 3)]
)
def test_only_hybrid_mode_sends_one_copy_per_node(cpu_pool, options, copies):
    assert cpu_pool.across(Cluster(2)).run(6, copies_sent, options) == [copies] * 6


def reports_memory(rank):
    buffer = v2_buffer(rank, deep_ep.EPBuffer)
    with redirect_stdout(StringIO()) as report:
        buffer.print_memory_usage()
    exchange = buffer.runtime.exchange
    assert re.findall(r"\d+", report.getvalue()) == [str(exchange.window_bytes), str(exchange.network_bytes)]


def test_the_memory_report_counts_the_network_buffers(cpu_pool):
    cpu_pool.across(Cluster(2)).run(2, reports_memory)


def hinted_hooks(rank, tokens):
    """The second node starts each call only after the first node's send halves have run."""
    hidden, experts = 7168, 8
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, hidden, rank.size, experts)
    buffer, trip = v1_buffer(rank, 0, hint, True), Trip(rank, 1, 4, hidden, experts, topk=8)

    def in_turn(send):
        for node in range(2):
            if node == buffer.runtime.get_rdma_rank():
                results = send()
            torch.distributed.barrier(rank.group)
        results[-1]()
        return results

    recv_x, counts, handle, _, _ = in_turn(lambda: low_latency_dispatch(buffer, trip, tokens, return_recv_hook=True))
    y = trip.slab_experts(recv_x)
    out, _, _ = in_turn(lambda: buffer.low_latency_combine(y, trip.ids, trip.weights, handle, return_recv_hook=True))
    check_low_latency_step(trip, (recv_x, counts, out), tokens, "at_home")


@pytest.mark.parametrize("mode", ["relay", "direct"])
def test_send_halves_of_the_hinted_size_wait_for_no_other_node(cpu_pool, mode):
    cpu_pool.across(Cluster(2, mode)).run(4, hinted_hooks, 128)
