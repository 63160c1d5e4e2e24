"""Pipelines, tables, collectives and replicas in a CUDA graph."""

import torch

import expertway
from support.graphs import capture
from support.peers import options_of


def replay(rank):
    options, after, before = options_of(rank), (rank.rank + 1) % rank.size, (rank.rank - 1) % rank.size
    buckets, spare = expertway.Plan(), expertway.Plan()
    small, large = buckets.allocate(8), buckets.allocate((rank.size, 1 << 18))  # The second suits the copy engines.
    slot = spare.allocate((1, 8))
    x, received = torch.zeros((1, 8), device=rank.device), torch.zeros((1, 8), device=rank.device)
    index = torch.zeros((1, 1), dtype=torch.int64, device=rank.device)
    mapping = torch.zeros((rank.size, 1), dtype=torch.int32, device=rank.device)
    with (
        expertway.Pipeline(rank.group, max_bytes=32, **options) as pipeline,
        expertway.Tables(rank.group, entries=1, hidden=1, dtype=torch.int64, **options) as tables,
        expertway.Collectives(rank.group, buckets, **options) as collectives,
        expertway.Replicas(rank.group, spare, **options) as replicas,
    ):
        tables.write(torch.tensor([[10 * rank.rank]]))
        found = torch.zeros_like(index)

        def calls():
            pipeline.send(x, after)
            pipeline.receive(received, before)
            found.copy_(tables.look_up(index).x)
            collectives.all_reduce(small.copy_(x[0]))
            large[rank.rank].copy_(x[0, 0])
            collectives.all_gather(large)
            replicas.copy_weights(slot, x, mapping)

        calls()  # Loads torch's kernels, which could otherwise wait for one of ours that waits for a peer.
        torch.cuda.synchronize()
        graph = capture(calls)
        for turn in range(7):
            x.fill_(turn + rank.rank)
            index.fill_(turn % rank.size)
            mapping.fill_(turn % rank.size)
            (calls if turn == 3 else graph.replay)()
            assert received.eq(turn + before).all()
            assert found.item() == turn % rank.size * 10
            assert small.eq(sum(turn + peer for peer in range(rank.size))).all()
            assert large.eq(turn + torch.arange(rank.size, device=rank.device)[:, None]).all()
            assert slot.eq(turn + turn % rank.size).all()
        collectives.barrier()
        collectives.synchronize()


def test_replays_see_new_values_and_mix_with_eager_calls(gpu_pool):
    gpu_pool.run(3, replay)
