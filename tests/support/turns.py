"""Steps that the ranks take one at a time, so that any wait for a peer times out."""

import torch
import torch.distributed as dist


def in_turn(rank, send, *arguments, **options):
    for turn in range(rank.size):
        dist.barrier(rank.group)
        if turn == rank.rank:
            pending = send(*arguments, **options)
            if rank.device.type == "cuda":
                torch.cuda.synchronize()
    return pending
