"""All-gather, reduce-scatter and all-reduce, with plans and sessions."""

import random

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway import Collectives, InvalidArgumentError, Plan
from support.peers import assert_same_bits, noise, numbers, options_of

SPARE = 48 << 20


def lengths_of(trial):
    """Per rank, in elements. The longest takes several steps across nodes, and the last batch two launches."""
    choose = random.Random(trial)
    return [[], [1], [1024, 0, 37], [choose.randrange(5000) for _ in range(40)], [1_100_000]][trial]


def gather(rank, sms):
    with Collectives(rank.group, spare_bytes=SPARE, **options_of(rank, sms=sms)) as collectives:
        for trial in range(10):
            lengths, in_place = [3 * length for length in lengths_of(trial // 2)], trial % 2
            expected = [torch.stack([noise(n, trial, n, peer) for peer in range(rank.size)]) for n in lengths]
            with collectives.session() as session:
                tensors = [session.allocate(each.shape, torch.uint8).fill_(7) for each in expected]
                guard = session.allocate(64, torch.uint8).fill_(9)
                sources = [each[rank.rank].to(rank.device) for each in expected]
                if in_place:
                    sources = [tensor[rank.rank].copy_(source) for tensor, source in zip(tensors, sources, strict=True)]
                collectives.all_gather(tensors, () if trial % 4 == 1 else sources)
                for tensor, each in zip(tensors, expected, strict=True):
                    assert_same_bits(tensor, each)
                assert guard.eq(9).all()
        collectives.barrier()
        collectives.synchronize()


@pytest.mark.parametrize(("ranks", "sms"), [(1, 1), (3, 1), (4, 3)])
def test_all_gather_gives_every_slice(transfer_pool, ranks, sms):
    transfer_pool.run(ranks, gather, sms)


def reduce(rank, dtype):
    digests = []
    with Collectives(rank.group, spare_bytes=SPARE, **options_of(rank)) as collectives:
        for trial in range(10):
            scatters, scale = trial % 2, [1, 0.25, 1 / 3][trial % 3]
            lengths = [n * rank.size + (0 if scatters else n % 3) for n in lengths_of(trial // 2)]
            terms = [torch.stack([numbers(n, dtype, trial, n, peer) for peer in range(rank.size)]) for n in lengths]
            with collectives.session() as session:
                tensors = [session.stage(each[rank.rank]) for each in terms]
                (collectives.reduce_scatter if scatters else collectives.all_reduce)(tensors, scale)
                for tensor, each in zip(tensors, terms, strict=True):
                    part = len(tensor) // rank.size
                    summed = slice(rank.rank * part, (rank.rank + 1) * part) if scatters else slice(None)
                    exact = each[:, summed].double() * scale
                    error = (tensor[summed].cpu().double() - exact.sum(0)).abs()
                    # A rounding per node and one at the end, and in FP32 one per term.
                    assert error.le(exact.abs().sum(0) * torch.finfo(dtype).eps * 3 + 1e-7).all()
                    untouched = each[rank.rank].clone()
                    untouched[summed] = tensor[summed].cpu()
                    assert_same_bits(tensor, untouched)
                    if not scatters:
                        digests.append(tensor.cpu().double().cumsum(0).sum().item())
        collectives.synchronize()
    return digests


@pytest.mark.parametrize(("ranks", "dtype"), [(2, torch.float16), (3, torch.bfloat16), (4, torch.float32)], ids=str)
def test_sums_are_right_and_equal_on_all_ranks(transfer_pool, ranks, dtype):
    first, *others = transfer_pool.run(ranks, reduce, dtype)
    assert all(other == first for other in others)


def sum_with(rank, sms):
    with Collectives(rank.group, spare_bytes=4 << 20, **options_of(rank, sms=sms)) as collectives:
        with collectives.session() as session:
            tensor = session.stage(numbers(1_000_003, torch.float32, rank.rank))
        collectives.all_reduce(tensor)
        return tensor.cpu().numpy().tobytes()


def test_sums_do_not_depend_on_the_budget(transfer_pool):
    assert transfer_pool.run(4, sum_with, 1) == transfer_pool.run(4, sum_with, 3)


def use_a_plan(rank):
    plan = Plan()
    odd, bucket = plan.allocate(3, torch.uint8), plan.allocate((2, 3, 4, 5))
    view = bucket[0] if rank.rank else None
    with pytest.raises(InvalidArgumentError, match="rank 1: tensor 1 of the plan has a view"):
        Collectives(rank.group, plan, **options_of(rank))
    del view
    weight = plan.allocate(0).requires_grad_()
    assert (bucket.is_meta, plan.nbytes) == (True, 128 + 512)
    with torch.inference_mode(), Collectives(rank.group, plan, spare_bytes=256, **options_of(rank)) as collectives:
        assert (bucket.device, bucket.data_ptr()) == (rank.device, collectives.storage.data_ptr() + 128)
        collectives.all_reduce(bucket.add_(rank.rank + 1))
        with collectives.session() as session:
            session.allocate(64).fill_(-1)
            with pytest.raises(InvalidArgumentError, match="needs 4 bytes, but the session has 0 left"):
                session.allocate(1)
            with pytest.raises(InvalidArgumentError, match="do not nest"), collectives.session():
                pass
        with pytest.raises(InvalidArgumentError, match="has ended"):
            session.allocate(1)
        with pytest.raises(InvalidArgumentError, match="its storage already"):
            Collectives(rank.group, plan, **options_of(rank))
    assert bucket.mul_(2).eq(6).all(), "the tensors outlive their collectives"
    assert odd.eq(0).all()
    assert weight.requires_grad


def test_a_plan_places_its_own_tensors(node_pool):
    node_pool.run(2, use_a_plan)


def refuse(rank):
    with Collectives(rank.group, spare_bytes=4096, **options_of(rank)) as collectives, collectives.session() as session:
        x, y, whole = session.allocate(6), session.allocate(6, torch.bfloat16), session.allocate(6, torch.int32)
        outside = torch.zeros(3, device=rank.device)
        for call, message in [
            (lambda: collectives.all_reduce([x, outside]), r"tensors\[1\] is not in the storage"),
            (lambda: collectives.all_reduce([x, y]), "dtypes float32 and bfloat16"),
            (lambda: collectives.all_reduce(whole), "dtype int32"),
            (lambda: collectives.all_reduce([x[:4], x[3:]]), "positions 0 and 1 of the batch share memory"),
            (lambda: collectives.all_reduce(x[::2]), r"strides \[2\]"),
            (lambda: collectives.reduce_scatter(x[:5]), "5 elements, which do not divide among 2 ranks"),
            (lambda: collectives.all_gather(x, outside[:2]), r"sources\[0\] has 8 bytes; expected 12"),
            (lambda: collectives.all_gather(x[:4], outside[:2].view(torch.complex64).conj()), "conjugated"),
            (lambda: collectives.all_gather(x, x[1:4]), "share memory"),
            (lambda: collectives.all_gather([x, y], outside), "2 tensors but 1 sources"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                call()
        collectives.all_gather([x, whole], [outside.fill_(rank.rank), outside])
        assert x.tolist() == [0, 0, 0, 1, 1, 1]
    with pytest.raises(expertway.MismatchError, match="bytes of storage: rank 0 has 0, and rank 1 has 1"):
        Collectives(rank.group, spare_bytes=rank.rank, **options_of(rank))
    with pytest.raises(InvalidArgumentError, match="rank 1: spare_bytes is -1"):
        Collectives(rank.group, spare_bytes=-rank.rank, **options_of(rank))
    with pytest.raises(expertway.MismatchError, match="rank 0 has Collectives, and rank 1 has Replicas"):
        [Collectives, expertway.Replicas][rank.rank](rank.group, **options_of(rank))
    with pytest.raises(InvalidArgumentError, match=f"the storage has {1 << 50} bytes"):
        Collectives(rank.group, spare_bytes=1 << 50, **options_of(rank))


def test_bad_arguments_are_refused_and_lose_nothing(node_pool):
    node_pool.run(2, refuse)


def disagree(rank):
    odd = rank.rank == rank.size - 1
    for call, message in [
        (lambda x: collectives.all_reduce(x[: 12 if odd else 24]), "the bytes: rank . has (48|96), and rank . has"),
        (lambda x: collectives.all_reduce(x[12:] if odd else x[:12]), "places in the storage"),
        (lambda x: collectives.all_reduce([] if odd else x), "the bytes: rank . has (0|96), and rank . has"),
        (lambda x: collectives.all_reduce(x, 2 if odd else 1), "the scale"),
        (lambda x: (collectives.reduce_scatter if odd else collectives.all_reduce)(x), "the kind of call.*all_reduce"),
    ]:
        with Collectives(rank.group, spare_bytes=96, **options_of(rank)) as collectives:
            with pytest.raises(expertway.MismatchError, match=message):  # noqa: PT012
                call(collectives.storage.view(torch.float32))
                collectives.barrier()
                collectives.synchronize()
            dist.barrier(rank.group)


def test_ranks_that_disagree_all_fail(transfer_pool):
    transfer_pool.run(3, disagree)
