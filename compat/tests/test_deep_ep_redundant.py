"""The redundant experts of `EPBuffer`."""

import pytest
import torch
from trips import Trip, assert_refused, check_v2_step, v2_buffer, v2_step

import deep_ep
import expertway
from support.cluster import current
from support.peers import assert_same_bits, numbers, seeded

LOCAL, SLOTS, WIDTH = 2, 3, 48


def prefetch_and_reduce(rank):
    plan = deep_ep.BufferAllocator()
    slots = [plan.allocate((SLOTS, 4, WIDTH), torch.bfloat16), plan.allocate((SLOTS, 8), torch.float32)]
    slot_grads = plan.allocate((SLOTS, WIDTH), torch.float32)
    buffer = v2_buffer(rank, deep_ep.EPBuffer, lb_allocation_plan_or_num_bytes=plan)
    assert buffer.num_lb_bytes == len(buffer.runtime.lb_storage) == 6 << 20
    nodes = current().nodes(rank.size)
    node = nodes[rank.rank]
    ranks, seat = nodes.count(node), nodes[: rank.rank].count(node)
    own = slice(seat * LOCAL, (seat + 1) * LOCAL)
    for step in range(3):
        mapping = torch.randint(-1, ranks * LOCAL, (ranks, SLOTS), generator=seeded(node, step), dtype=torch.int32)
        on_device, held = mapping.to(rank.device), mapping[seat]
        weights = [numbers((ranks * LOCAL, *each.shape[1:]), each.dtype, node, step) for each in slots]
        mine = tuple(each[own].to(rank.device).flatten(1) for each in weights)
        filled = tuple(each.fill_(9) for each in slots)
        event = buffer.lb_prefetch_weights(filled, mine, on_device, previous_event=buffer.capture())
        trip = Trip(rank, step)
        results = v2_step(buffer, trip)
        assert event.wait() is None
        check_v2_step(trip, results)
        for found, each in zip(slots, weights, strict=True):
            expected = each[held]
            expected[held < 0] = 9
            assert_same_bits(found, expected)

        # Whole numbers, whose sum is the same in any order.
        terms = numbers((ranks, SLOTS, WIDTH), torch.float32, node, step, 1).mul(99).round()
        total = numbers((ranks * LOCAL, WIDTH), torch.float32, node, step, 2).mul(99).round()
        grads = total[own].to(rank.device, copy=True)
        sms = buffer.lb_get_theoretical_num_sms()
        buffer.lb_reduce_grads(slot_grads.copy_(terms[seat]), grads, on_device, sms).wait()
        total.index_add_(0, mapping[mapping >= 0], terms[mapping >= 0])
        assert torch.equal(grads.cpu(), total[own])
        assert_same_bits(slot_grads, terms[seat])
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


def test_each_node_copies_its_weights_and_adds_its_gradients(brief_pool):
    brief_pool.run(4, prefetch_and_reduce)


def refuse(rank):
    def create(plan):
        return v2_buffer(rank, deep_ep.EPBuffer, lb_allocation_plan_or_num_bytes=plan)

    empty = deep_ep.BufferAllocator()
    without, buffer = create(empty), create(1 << 21)
    slots, own = buffer.runtime.lb_storage[:32].view(1, 32), torch.zeros((1, 8), device=rank.device)
    mapping = torch.tensor([[1], [0]], dtype=torch.int32, device=rank.device)
    assert_refused(
        {
            "lb_allocation_plan_or_num_bytes is -1": lambda: create(-1),
            "its storage already": lambda: create(empty),
            "no redundant experts": lambda: without.lb_prefetch_weights(slots, own, mapping),
            "not in the storage": lambda: buffer.lb_prefetch_weights(slots.clone(), own, mapping),
            r"mapping has shape \[1, 1\]": lambda: buffer.lb_prefetch_weights(slots, own, mapping[:1]),
            "dtypes uint8 and float32": lambda: buffer.lb_reduce_grads(slots, own, mapping),
        }
    )
    with pytest.raises(expertway.MismatchError, match="rank 0 has 0, and rank 1 has 2097152"):
        create(rank.rank << 21)
    with pytest.raises(expertway.BadIdError, match="is 2; with 2 experts"):  # noqa: PT012
        buffer.lb_prefetch_weights(slots, own, mapping + 1)
        buffer.barrier(with_cpu_sync=True)


def test_bad_arguments_are_refused(node_pool):
    node_pool.run(2, refuse)
