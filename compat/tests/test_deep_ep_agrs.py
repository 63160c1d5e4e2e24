"""The all-gather sessions of `ElasticBuffer`."""

import pytest
import torch
from trips import assert_refused, capture, v2_buffer

import deep_ep
import expertway
from support.peers import assert_same_bits, numbers

SHAPES = [(3, 5), torch.Size([7]), (), (2, 0), (4, 50_000)]


def gather(rank):
    buffer = v2_buffer(rank)
    needed = deep_ep.ElasticBuffer.get_agrs_num_max_session_bytes(rank.group, SHAPES, torch.bfloat16)
    assert needed == 96 + 64 + 32 + 0 + 1_200_000
    assert buffer.get_agrs_num_max_session_bytes(rank.group, SHAPES[0], torch.bfloat16) == 96
    assert buffer.get_agrs_buffer_size_hint(rank.group, needed) == 2 << 20
    buffer.agrs_set_config(needed, len(SHAPES))
    for trip in range(8):
        in_place, batched = trip % 2, trip // 2 % 2
        expected = [numbers((rank.size, *shape), torch.bfloat16, trip, len(shape)) for shape in SHAPES]
        with buffer.agrs_new_session(), buffer.agrs_new_session(enabled=False), torch.inference_mode(trip < 4):
            mine = [each[rank.rank].to(rank.device) for each in expected]
            if in_place:
                slots = buffer.agrs_get_inplace_tensor(SHAPES, torch.bfloat16)
                assert buffer.agrs_get_inplace_tensor(SHAPES[0], torch.bfloat16).data_ptr() == slots[0].data_ptr()
                mine = [slot.copy_(each) for slot, each in zip(slots, mine, strict=True)]
            calls = [buffer.all_gather(mine)] if batched else [buffer.all_gather(each) for each in mine]
            for call in reversed(calls):
                call[-1]()
            gathered = [tensor for call in calls for tensor in call[:-1]]
            for found, each in zip(gathered, expected, strict=True):
                assert_same_bits(found, each)
            assert (gathered[0][rank.rank].data_ptr() == mine[0].data_ptr()) == in_place
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


def test_sessions_reuse_exactly_the_hinted_space(brief_pool):
    brief_pool.run(3, gather)


def replay(rank):
    buffer, x = v2_buffer(rank), torch.zeros(100, device=rank.device)
    buffer.agrs_set_config(rank.size * x.nbytes, 1)

    def step():
        with buffer.agrs_new_session():
            gathered, _ = buffer.all_gather(x)
        buffer.barrier()
        return gathered.clone()

    again = capture(rank, step)
    for trip in range(3):
        expected = numbers((rank.size, len(x)), torch.float32, trip)
        x.copy_(expected[rank.rank])
        assert_same_bits(again(), expected)
    buffer.barrier(with_cpu_sync=True)


def test_the_end_of_a_session_waits_for_its_gathers_even_in_a_graph(node_pool):
    node_pool.run(2, replay)


def refuse(rank):
    buffer, x = v2_buffer(rank), torch.full((8,), float(rank.rank), device=rank.device)
    assert_refused(
        {
            "call agrs_set_config first": buffer.create_agrs_session,
            "num_max_session_bytes is 0": lambda: buffer.agrs_set_config(0, 1),
        }
    )
    buffer.agrs_set_config(128, 2)
    assert_refused({"no session is open": lambda: buffer.all_gather(x), "no session": buffer.destroy_agrs_session})
    with buffer.agrs_new_session():
        slots = buffer.agrs_get_inplace_tensor([(8,), (8,)], torch.float32)
        assert_refused(
            {
                "do not nest": buffer.create_agrs_session,
                "end it before agrs_set_config": lambda: buffer.agrs_set_config(128, 2),
                "needs 64 bytes, but the session has 0 left": lambda: buffer.all_gather([x, x, x]),
                r"t\[1\] is a NoneType": lambda: buffer.all_gather([x, None]),
                "share memory": lambda: buffer.all_gather(slots[::-1]),
            }
        )
        *gathered, wait = buffer.all_gather([x, x + 2])
        wait()
        assert [each[:, 0].tolist() for each in gathered] == [[0, 1], [2, 3]], "a refused gather takes no space"
    with buffer.agrs_new_session(), pytest.raises(expertway.MismatchError, match="the bytes"):  # noqa: PT012
        buffer.all_gather(x[rank.rank :])
        buffer.barrier(with_cpu_sync=True)


def test_bad_arguments_are_refused(node_pool):
    node_pool.run(2, refuse)
