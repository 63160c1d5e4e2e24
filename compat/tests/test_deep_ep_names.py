"""Names, events, hints and refusals, none of which need a second rank."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch
from trips import Trip, low_latency_dispatch, v1_buffer, v2_buffer, v2_dispatch

import deep_ep
import expertway

NAMES = {
    "deep_ep": "Buffer ElasticBuffer EPBuffer EPHandle BufferBase Config EventOverlap EventHandle topk_idx_t comm "
    "get_physical_domain_size get_logical_domain_size find_cuda_home check_nccl_so init_jit",
    "deep_ep.buffer": "Buffer",
    "deep_ep.buffers.legacy": "Buffer",
    "deep_ep.buffers.elastic": "ElasticBuffer EPHandle",
    "deep_ep.buffers.ep": "EPBuffer EPHandle",
    "deep_ep.buffers.pp": "PPBuffer",
    "deep_ep.buffers.engram": "EngramBuffer",
    "deep_ep.buffers.bucket": "BucketBuffer BucketSession",
    "deep_ep.buffers.allocator": "BufferAllocator",
    "deep_ep.buffers.base": "BufferBase",
    "deep_ep.comm": "get_physical_domain_size get_logical_domain_size",
    "deep_ep.utils": "EventHandle EventOverlap",
    "deep_ep.utils.event": "EventHandle EventOverlap",
    "deep_ep.utils.envs": "get_physical_domain_size",
    "deep_ep._C": "Config EventHandle topk_idx_t get_num_allocation_alignment get_num_tma_alignment",
    "deep_ep_cpp": "Config EventHandle topk_idx_t",
}


@pytest.mark.parametrize("module", NAMES)
def test_every_version_finds_its_names(module):
    for name in NAMES[module].split():
        assert getattr(importlib.import_module(module), name) is getattr(deep_ep, name)


def test_features_are_detected_truthfully():
    assert not hasattr(deep_ep, "HybridEPBuffer")
    assert "use_fabric" in inspect.signature(deep_ep.Buffer).parameters
    assert deep_ep.topk_idx_t is torch.int64


def test_importing_leaves_cuda_alone():
    program = "import deep_ep, deep_ep_cpp, torch; deep_ep.Buffer.capture(); assert not torch.cuda.is_initialized()"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_hook_runs_once_and_its_result_is_returned():
    event = deep_ep.EventOverlap(deep_ep.EventHandle())
    event.register_hook_after_wait(lambda: "result")
    with pytest.raises(AssertionError, match="already has a hook"):
        event.register_hook_after_wait(print)
    assert [event.wait(), event.current_stream_wait(release_handle=True)] == ["result", None]
    with pytest.raises(AssertionError, match="no event"):
        event.current_stream_wait()


def test_with_block_waits_on_exit():
    event, order = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: order.append("hook"))
    with event as entered:
        order.append("body")
    assert (entered, order) == (event, ["body", "hook"])
    assert event.event is not None
    with event(release_handle=True):
        pass
    with event:
        assert event.event is None


def test_hints_are_small_and_never_shrink():
    hints = [deep_ep.Buffer.get_low_latency_rdma_size_hint(1 << power, 7168, 4, 256) for power in range(15)]
    assert hints == sorted(hints)
    assert hints[7] <= 64_000_000 < hints[10] <= hints[-1] <= 512 << 20
    assert deep_ep.Buffer.get_combine_config(5).get_nvl_buffer_size_hint(1 << 15, 5) <= 64_000_000


def allocates_what_it_needs(rank):
    def window(buffer):
        return buffer.runtime.exchange.window_bytes

    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(256, 7168, rank.size, 256)
    assert expertway.DEFAULT_WINDOW_BYTES < window(v1_buffer(rank, 0, hint, True)) <= hint
    buffer = v1_buffer(rank, 1 << 30, 1 << 31, True)
    assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (1 << 30, 1 << 31)
    assert window(buffer) <= expertway.DEFAULT_WINDOW_BYTES
    assert window(v2_buffer(rank, num_bytes=1 << 32)) <= expertway.DEFAULT_WINDOW_BYTES


def test_buffers_allocate_what_they_need(cpu_pool):
    cpu_pool.run(2, allocates_what_it_needs)


def refuses_by_name(rank):
    buffer, trip = v1_buffer(rank), Trip(rank, 1)
    recv_x, _, handle, _, _ = low_latency_dispatch(buffer, trip)
    per_rank = torch.zeros(rank.size, dtype=torch.int64)

    def dispatch(**options):
        low_latency_dispatch(buffer, trip, **options)

    def combine(**options):
        buffer.low_latency_combine(recv_x, trip.ids, trip.weights, handle, **options)

    for call, name, value in [
        (dispatch, "topk_weights", trip.weights),
        (dispatch, "dispatch_wait_recv_cost_stats", per_rank),
        (combine, "combine_wait_recv_cost_stats", per_rank),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            call(**{name: value})
    with pytest.raises(NotImplementedError, match="get_local_buffer_tensor"):
        buffer.get_local_buffer_tensor(torch.uint8)


def test_missing_features_are_refused_by_name(cpu_pool):
    cpu_pool.run(1, refuses_by_name)


def refuses_bad_arguments(rank):
    old, new, trip = v1_buffer(rank), v2_buffer(rank, deep_ep.EPBuffer), Trip(rank, 1)
    recv_x, _, slabs, _, _ = low_latency_dispatch(old, trip)
    handle = v2_dispatch(new, trip, do_expand=True)[3]
    per_expert, mask = torch.zeros(trip.experts, dtype=torch.int32), torch.ones(len(trip.x), 5, dtype=torch.bool)
    for message, call in {
        "group and comm": lambda: deep_ep.Buffer(None),
        "num_sms is -2": lambda: deep_ep.Buffer.set_num_sms(-2),
        "needs is_token_in_rank": lambda: old.dispatch(trip.x),
        "is_token_in_rank has shape": lambda: old.dispatch(trip.x, None, None, None, mask, per_expert),
        "both set": lambda: low_latency_dispatch(old, trip, async_finish=True, return_recv_hook=True),
        "zero_copy is set": lambda: old.low_latency_combine(recv_x, trip.ids, trip.weights, slabs, zero_copy=True),
        "topk_idx has shape": lambda: old.low_latency_combine(recv_x, trip.ids[:, :1], trip.weights, slabs),
        "needs topk_idx and num_experts": lambda: new.dispatch(trip.x, trip.ids),
        "do_expand is False": lambda: new.dispatch(trip.x, handle=handle),
        "num_experts is 5": lambda: new.dispatch(trip.x, handle=handle, do_expand=True, num_experts=5),
        "handle fixes the routing": lambda: new.dispatch(trip.x, trip.ids, handle=handle, do_expand=True),
        "defer_epilogue needs": lambda: v2_dispatch(new, trip, defer_epilogue=True),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    new.destroy()
    new.destroy()
    assert new.runtime is None
    with pytest.raises(RuntimeError, match="closed"):
        v2_dispatch(new, trip)


def test_bad_arguments_are_refused(cpu_pool):
    cpu_pool.run(1, refuses_bad_arguments)
