"""Copies of experts' weights, and the sums of their gradients."""

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway import InvalidArgumentError, Plan, Replicas
from support.cluster import current
from support.peers import assert_same_bits, numbers, options_of, seeded

SLOTS = 3
SHAPES = [(7,), (2, 3, 16), (600_000,)]  # In float32 the last takes several steps across nodes.


def copy_and_add(rank, experts, dtype, within_node):
    plan = Plan()
    slots = [plan.allocate((SLOTS, *shape), dtype) for shape in SHAPES]
    with Replicas(rank.group, plan, within_node=within_node, **options_of(rank)) as replicas:
        nodes = current().nodes(rank.size)
        node = nodes[rank.rank] if within_node else 0
        assert replicas.size == (nodes.count(node) if within_node else rank.size)
        own = torch.arange(experts).tensor_split(replicas.size)[replicas.rank]
        for trial in range(2):
            mapping = torch.randint(-1, experts, (replicas.size, SLOTS), generator=seeded(node, trial)).int()
            held = mapping[replicas.rank]
            weights = [numbers((experts, *shape), dtype, node, trial) for shape in SHAPES]
            originals = [each[own].to(rank.device) for each in weights]
            replicas.copy_weights([each.fill_(9) for each in slots], originals, mapping.to(rank.device), experts)
            for found, each in zip(slots, weights, strict=True):
                expected = each[held]
                expected[held < 0] = 9
                assert_same_bits(found, expected)

            gradients = [numbers((replicas.size, SLOTS, *shape), dtype, node, trial, 1) for shape in SHAPES]
            for slot, each in zip(slots, gradients, strict=True):
                slot.copy_(each[replicas.rank])
            replicas.add_gradients(slots, originals, mapping.to(rank.device), experts)
            for found, total, each, slot in zip(originals, weights, gradients, slots, strict=True):
                for index, holder in mapping.T.ge(0).nonzero().tolist():
                    total[mapping[holder, index]] += each[holder, index]
                assert_same_bits(found, total[own])
                assert_same_bits(slot, each[replicas.rank])
        replicas.synchronize()


@pytest.mark.parametrize(
    ("ranks", "experts", "dtype", "within_node"),
    [(4, 6, torch.float32, False), (3, 2, torch.bfloat16, False), (4, 4, torch.float16, True)],
    ids=str,
)
def test_weights_are_copied_and_gradients_added_in_order(transfer_pool, ranks, experts, dtype, within_node):
    transfer_pool.run(ranks, copy_and_add, experts, dtype, within_node)


def spoil_the_mapping(rank, expert, error, message):
    plan = Plan()
    slots = plan.allocate((2, 8))
    with Replicas(rank.group, plan, **options_of(rank)) as replicas:
        mapping = torch.full((rank.size, 2), -1, dtype=torch.int32, device=rank.device)
        if rank.rank == 2:
            mapping[1, 0] = expert
        with pytest.raises(error, match=message):  # noqa: PT012
            replicas.copy_weights(slots, torch.zeros((1, 8), device=rank.device), mapping)
            replicas.synchronize()
        dist.barrier(rank.group)


@pytest.mark.parametrize(
    ("expert", "error", "message"),
    [(3, expertway.BadIdError, r"mapping\[1, 0\] is 3; with 3 experts"), (0, expertway.MismatchError, "the mapping")],
    ids=["out of range", "differs"],
)
def test_a_bad_mapping_fails_every_rank(transfer_pool, expert, error, message):
    transfer_pool.run(3, spoil_the_mapping, expert, error, message)


def refuse(rank):
    plan = Plan()
    slots = plan.allocate((2, 8))
    with Replicas(rank.group, plan, **options_of(rank)) as replicas:
        mapping = torch.tensor([[1, -1], [0, 0]], dtype=torch.int32, device=rank.device)
        own = torch.full((1, 8), rank.rank + 1.0, device=rank.device)
        for arguments, message in [
            ((slots, own, mapping[:1]), r"mapping has shape \[1, 2\]"),
            ((slots, own, mapping.long()), "mapping has dtype int64"),
            ((slots[:1], own, mapping), r"replicas\[0\] has 1 rows"),
            ((slots.clone(), own, mapping), r"replicas\[0\] is not in the storage"),
            ((slots, own[:, :4], mapping), r"originals\[0\] has 1 rows and 16 bytes; expected a row of 32"),
            ((slots, own, mapping, 4), "for each of 2 local experts"),
            ((slots, slots[:1], mapping), "share memory"),
            ((slots, [], mapping), "1 replicas and 0 originals"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                replicas.copy_weights(*arguments)
        replicas.copy_weights(slots, own, mapping)
        assert slots[:, 0].tolist() == [[2, 0], [1, 1]][rank.rank]


def test_bad_arguments_are_refused_and_lose_nothing(node_pool):
    node_pool.run(2, refuse)
