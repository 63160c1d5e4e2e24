"""`PPBuffer`, and the pipeline methods of `ElasticBuffer`."""

import pytest
import torch
import torch.distributed as dist
from trips import Trip, assert_refused, check_v2_step, timed, v2_buffer, v2_step

import deep_ep
import expertway
from support.peers import assert_same_bits, numbers

HIDDEN = 100


def pass_both_ways(rank, send, receive, in_flight, tokens):
    """Every send of a trip is made before any receive."""
    for trip in range(3):
        turns = [(step, index) for step in (1, -1)[: rank.size - 1] for index in range(in_flight)]
        for step, index in turns:
            x = numbers((tokens - index, HIDDEN), torch.bfloat16, rank.rank, trip, 2 + step, index).to(rank.device)
            send(x, (rank.rank + step) % rank.size)
            x.zero_()
        for step, index in turns:
            source = (rank.rank - step) % rank.size
            expected = numbers((tokens - index, HIDDEN), torch.bfloat16, source, trip, 2 + step, index)
            found = torch.empty_like(expected, device=rank.device)
            receive(found, source, num_sms=4)
            assert_same_bits(found, expected)


def pass_around(rank):
    buffer = deep_ep.PPBuffer(rank.group, 40 * HIDDEN * 2, 3, **timed(rank))
    pass_both_ways(rank, buffer.send, buffer.recv, 3, 40)
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()

    buffer = v2_buffer(rank, num_bytes=deep_ep.ElasticBuffer.get_pp_buffer_size_hint(700 * HIDDEN * 2, 2))
    for in_flight, tokens in [(1, 5), (2, 700)]:
        buffer.pp_set_config(tokens * HIDDEN * 2, in_flight)
        pass_both_ways(rank, buffer.pp_send, buffer.pp_recv, in_flight, tokens)
    trip = Trip(rank, 1)
    check_v2_step(trip, v2_step(buffer, trip))
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


def test_tensors_reach_both_neighbours_in_order(brief_pool):
    brief_pool.run(4, pass_around)


def test_a_ring_of_two_has_one_link(node_pool):
    node_pool.run(2, pass_around)


def test_the_size_hint():
    assert deep_ep.ElasticBuffer.get_pp_buffer_size_hint((1 << 20) + 1, 3) == 14 << 20


def wait_in_vain(rank):
    buffer = deep_ep.PPBuffer(rank.group, 64, 1, **timed(rank, 2))
    if rank.rank == 0:
        with pytest.raises(expertway.PeerTimeoutError, match=r"receive failed on rank 0.*rank 1"):  # noqa: PT012
            buffer.recv(torch.empty(16, device=rank.device), 1)
            buffer.barrier(with_cpu_sync=True)
    dist.barrier(rank.group)
    buffer.destroy()


def test_a_silent_neighbour_is_named(node_pool):
    node_pool.run(2, wait_in_vain)


def refuse(rank):
    buffer, x = v2_buffer(rank), torch.zeros(8, device=rank.device)
    after, opposite = (rank.rank + 1) % 4, (rank.rank + 2) % 4
    assert_refused(
        {
            "call pp_set_config first": lambda: buffer.pp_send(x, after),
            "in_flight is 0": lambda: buffer.pp_set_config(32, 0),
        }
    )
    buffer.pp_set_config(32, 1)
    assert_refused(
        {
            f"dst_rank_idx is {opposite}; expected a neighbour": lambda: buffer.pp_send(x, opposite),
            f"src_rank_idx is {rank.rank}": lambda: buffer.pp_recv(x, rank.rank),
            "has 64 bytes, but max_bytes is 32": lambda: buffer.pp_send(x.double(), after),
        }
    )
    buffer.destroy()
    assert_refused({"closed": lambda: buffer.pp_send(x, after)})


def test_bad_arguments_are_refused(node_pool):
    node_pool.run(4, refuse)
