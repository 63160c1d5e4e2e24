"""Sends and receives between pairs of ranks."""

import random
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway import InvalidArgumentError, Pipeline
from support.peers import assert_same_bits, noise, numbers, options_of

MOST = 1_200_000  # Enough for several channels.


def pass_at_random(rank, in_flight):
    """All ranks walk one list of events, in which no pair ever has too many tensors in flight."""
    choose = random.Random(in_flight)
    pairs = [(a, b) for a in range(rank.size) for b in range(rank.size) if a != b]
    sizes = {pair: [] for pair in pairs}
    received = Counter()
    checks = []
    with Pipeline(rank.group, max_bytes=MOST, in_flight=in_flight, **options_of(rank)) as pipeline:
        for _ in range(60 * rank.size):
            pair = source, target = choose.choice(pairs)
            waiting = len(sizes[pair]) - received[pair]
            skew = choose.choice([0, 0, 3])
            if waiting == 0 or (waiting < in_flight and choose.random() < 0.6):
                size = choose.choice([0, 1, 16, 4096, MOST, choose.randrange(MOST)])
                if rank.rank == source:
                    tensor = torch.empty(skew + size, dtype=torch.uint8, device=rank.device)[skew:]
                    pipeline.send(tensor.copy_(noise(size, *pair, len(sizes[pair]))), target)
                    tensor.zero_()
                sizes[pair].append(size)
                continue
            size = sizes[pair][received[pair]]
            if rank.rank == target:
                padded = torch.full((skew + size + 32,), 7, dtype=torch.uint8, device=rank.device)
                pipeline.receive(padded[skew : skew + size], source)
                checks.append((padded, skew, noise(size, *pair, received[pair])))
            received[pair] += 1
        pipeline.synchronize()
        dist.barrier(rank.group)
    for padded, skew, expected in checks:
        assert_same_bits(padded, torch.nn.functional.pad(expected, (skew, 32), value=7))
    return len(checks)


@pytest.mark.parametrize(("ranks", "in_flight"), [(2, 1), (4, 3)])
def test_tensors_arrive_whole_and_in_order(transfer_pool, ranks, in_flight):
    assert min(transfer_pool.run(ranks, pass_at_random, in_flight)) > 10


def pass_along_a_chain(rank):
    later = [rank.rank + 1] if rank.rank + 1 < rank.size else []
    with Pipeline(rank.group, max_bytes=1 << 16, in_flight=32, peers=later, **options_of(rank)) as pipeline:
        for step in range(70):
            first = numbers((2, 3, 5, 7), torch.complex64, step).to(rank.device)
            x = pipeline.receive(torch.empty_like(first), rank.rank - 1) if rank.rank else first
            assert_same_bits(x, sum([1] * rank.rank, first))
            for peer in later:
                strided = (x + 1).transpose(0, 3).contiguous().transpose(0, 3)
                pipeline.send(strided if step % 2 else (x + 1).conj_physical().conj(), peer)
        if rank.rank == 0:
            with pytest.raises(InvalidArgumentError, match="peer is 2, but neither it nor rank 0"):
                pipeline.send(x, 2)
        pipeline.synchronize()
        dist.barrier(rank.group)


def test_a_chain_links_only_neighbours_and_takes_any_tensor(transfer_pool):
    transfer_pool.run(4, pass_along_a_chain)


def overfill(rank):
    with Pipeline(rank.group, max_bytes=64, in_flight=3, **options_of(rank, timeout=0.5)) as pipeline:
        x = torch.zeros(16, device=rank.device)
        if rank.rank == 0:
            for _ in range(3):
                pipeline.send(x, 1)
            pipeline.synchronize()
            with pytest.raises(expertway.PeerTimeoutError, match=r"send failed on rank 0.*rank 1 to take"):  # noqa: PT012
                pipeline.send(x, 1)
                pipeline.synchronize()
        dist.barrier(rank.group)


def test_a_send_waits_only_past_the_limit_and_then_has_a_deadline(transfer_pool):
    transfer_pool.run(2, overfill)


def send_and_leave(rank):
    x = noise(MOST, 1).to(rank.device)
    with Pipeline(rank.group, max_bytes=MOST, **options_of(rank)) as pipeline:
        if rank.rank == 0:
            return pipeline.send(x, 1)
        time.sleep(0.3)
        assert_same_bits(pipeline.receive(torch.empty_like(x), 0), x)
        return pipeline.synchronize()


def test_a_sender_may_close_before_its_tensor_is_received(transfer_pool):
    transfer_pool.run(2, send_and_leave)


def expect_another_length(rank):
    with Pipeline(rank.group, max_bytes=MOST, **options_of(rank)) as pipeline:
        if rank.rank == 0:
            pipeline.send(torch.zeros(10, device=rank.device), 1)
        else:
            with pytest.raises(expertway.MismatchError, match=f"bytes: rank 1 has {MOST}, and rank 0 has 40"):  # noqa: PT012
                pipeline.receive(torch.empty(MOST // 4, device=rank.device), 0)
                pipeline.synchronize()
        dist.barrier(rank.group)


def test_a_receive_of_another_length_is_an_error(transfer_pool):
    transfer_pool.run(2, expect_another_length)


def refuse(rank):
    for config, message in [
        ({"max_bytes": 0}, "max_bytes is 0"),
        ({"max_bytes": 8, "in_flight": 33}, "in_flight is 33"),
        ({"max_bytes": 8, "peers": [2 * rank.rank + 1]}, "rank 1: peer is 3"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            Pipeline(rank.group, **config, **options_of(rank))
    with pytest.raises(expertway.MismatchError, match="max_bytes: rank 0 has 8, and rank 1 has 9"):
        Pipeline(rank.group, max_bytes=8 + rank.rank, **options_of(rank))

    other = 1 - rank.rank
    x = torch.arange(4.0, device=rank.device)
    with Pipeline(rank.group, max_bytes=16, **options_of(rank)) as pipeline:
        for call, message in [
            (lambda: pipeline.send(x.double(), other), "tensor has 32 bytes, but max_bytes is 16"),
            (lambda: pipeline.send(x, rank.rank), f"peer is {rank.rank}"),
            (lambda: pipeline.send(None, other), "tensor is a"),
            (lambda: pipeline.receive(x[::2], other), r"out has strides \[2\]"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                call()
        pipeline.send(x + rank.rank, other)
        assert_same_bits(pipeline.receive(torch.empty_like(x), other), x + other)
        dist.barrier(rank.group)
    with pytest.raises(InvalidArgumentError, match="the pipeline is closed"):
        pipeline.send(x, other)


def test_bad_arguments_are_refused_and_lose_nothing(node_pool):
    node_pool.run(2, refuse)
