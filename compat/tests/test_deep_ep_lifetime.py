"""What the pipeline, Engram and bucket buffers have in common."""

from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch.distributed as dist
from trips import assert_refused, timed

import deep_ep
import expertway
from support.cluster import Cluster


def engram_buffer(group, **options):
    buffer = deep_ep.EngramBuffer(group, 0, 0, **options)
    buffer.set_config([10, 20], 64, 1, 1)
    return buffer


# How each is made, and what its memory report then says.
BUFFERS = {
    "pipeline": (lambda group, **options: deep_ep.PPBuffer(group, 100, 3, **options), "slots for 600 bytes"),
    "engram": (engram_buffer, "tables of 3840 bytes"),
    "bucket": (lambda group, **options: deep_ep.BucketBuffer(group, 512, **options), "storage of 512 bytes"),
}


def report_of(buffer):
    with redirect_stdout(StringIO()) as report:
        buffer.print_memory_usage()
    return report.getvalue()


def live_and_end(rank, kind):
    create, memory = BUFFERS[kind]
    buffer = create(rank.group, **timed(rank), explicitly_destroy=True)
    assert isinstance(buffer, deep_ep.BufferBase)
    assert deep_ep.comm.get_physical_domain_size(buffer) == deep_ep.comm.get_logical_domain_size(buffer) == (2, 2)
    assert deep_ep.comm.get_comm_stream(buffer) is buffer.get_comm_stream()
    assert buffer.main_context.get_rdma_rank() == rank.rank // 2
    assert memory in report_of(buffer)
    assert str(expertway.DEFAULT_WINDOW_BYTES) not in report_of(buffer)
    assert_refused({"context_idx is 1": lambda: deep_ep.comm.barrier(buffer, context_idx=1)})
    deep_ep.comm.barrier(buffer, with_cpu_sync=True)
    buffer.destroy()
    buffer.destroy()
    assert (buffer.runtime, buffer.main_context) == (None, None)
    assert "nothing" in report_of(buffer)
    assert_refused({"closed": buffer.barrier})


@pytest.mark.parametrize("kind", BUFFERS)
def test_the_functions_of_comm_take_any_buffer(node_pool, kind):
    node_pool.across(Cluster(2)).run(4, live_and_end, kind)


def meet_nobody(rank):
    """Each rank waits in one buffer, which the others leave alone."""
    buffers = [create(rank.group, **timed(rank, 2)) for create, _ in BUFFERS.values()]
    with pytest.raises(expertway.PeerTimeoutError, match=f"failed on rank {rank.rank}"):
        buffers[rank.rank].barrier(with_cpu_sync=True)
    dist.barrier(rank.group)


def test_a_barrier_waits_for_every_rank_and_has_a_deadline(node_pool):
    node_pool.run(len(BUFFERS), meet_nobody)
