"""One batch on every rank, stand-in experts, and what the reference says that each call must return."""

import gc

import pytest
import torch

import deep_ep
import expertway
from support import cluster, reference
from support.compare import assert_same, bits

TIMEOUT = 10
EXPERTS = 12
MAX_TOKENS = 32


def timed(rank, timeout=TIMEOUT):
    """The options that every buffer of 2.1 and 2.5 takes."""
    return {"device": rank.device, "num_gpu_timeout_secs": timeout}


def assert_refused(calls):
    """Each call must raise an error that matches its key."""
    for message, call in calls.items():
        with pytest.raises(expertway.InvalidArgumentError, match=message):
            call()


def v1_buffer(rank, *sizes, **options):
    return deep_ep.Buffer(rank.group, *sizes, device=rank.device, timeout=TIMEOUT, **options)


def v2_buffer(rank, kind=deep_ep.ElasticBuffer, **options):
    options.setdefault("num_max_tokens_per_rank", MAX_TOKENS)
    return kind(rank.group, **timed(rank), **options)


def capture(rank, step):
    """Returns a function that replays `step` and gives its outputs. The CPU has no graphs, and calls it again."""
    if rank.device.type == "cpu":
        return step
    gc.collect()  # An earlier test's buffer, freed during the capture, would abort it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay():
        graph.replay()
        return outputs

    return replay


def dequantize(x):
    """float32 rows from bare rows, or from FP8 rows and their float or UE8M0 scales."""
    if isinstance(x, torch.Tensor):
        return x.float()
    rows, scales = x
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
        scales = (exponents << 23).view(torch.float32)
    per_channel = scales[..., None].expand(*scales.shape, reference.SCALE_GROUP).flatten(-2)
    return rows.float() * per_channel[..., : rows.size(-1)]


def gain(owner):
    """What an expert multiplies by, so that a row handled by the wrong one shows."""
    return (owner.float() + 3) * 0.375


class Trip:
    """Every rank makes the same trip from a seed, and so knows what the others sent.

    `fp8` is None or a scale format. `x` is then the quantised pair, and `plain_x` is what it was cast from.
    """

    def __init__(
        self,
        rank,
        seed,
        tokens=None,
        hidden=256,
        experts=EXPERTS,
        topk=3,
        fp8=None,
        dtype=torch.bfloat16,
        repeats=False,
    ):
        self.rank, self.experts, self.topk, self.dtype = rank, experts, topk, dtype
        random = torch.Generator().manual_seed(seed)
        if tokens is None:
            tokens = torch.randint(1, MAX_TOKENS + 1, (rank.size,), generator=random).tolist()
        self.all_plain, self.all_ids, self.all_weights = [], [], []
        for count in [tokens] * rank.size if isinstance(tokens, int) else tokens:
            ids = torch.rand(count, experts, generator=random).topk(topk).indices
            if repeats:
                ids[::3, -1] = ids[::3, 0]
            self.all_ids.append(ids.masked_fill(torch.rand(count, topk, generator=random) < 0.15, -1))
            self.all_plain.append(torch.randn(count, hidden, generator=random).to(dtype))
            self.all_weights.append(torch.rand(count, topk, generator=random))
        self.all_x = [reference.cast_fp8(x, fp8) if fp8 else x for x in self.all_plain]
        self.plain_x, self.ids, self.weights = (
            each[rank.rank].to(rank.device, copy=True) for each in (self.all_plain, self.all_ids, self.all_weights)
        )
        self.x = tuple(part.to(rank.device) for part in self.all_x[rank.rank]) if fp8 else self.plain_x
        self.first, self.end = reference.expert_bounds(experts, rank.size)[rank.rank : rank.rank + 2]
        self.owners = reference.owners(self.all_ids[rank.rank], experts, rank.size)

    def overwrite(self, other):
        """Puts this trip's inputs into the tensors of `other`, which a graph has captured."""
        for name in ("plain_x", "ids", "weights"):
            getattr(other, name).copy_(getattr(self, name))
        if isinstance(self.x, tuple):
            for target, source in zip(other.x, self.x, strict=True):
                target.copy_(source)

    def place(self, layout="grouped", alignment=1, slab_rows=None):
        return reference.place(self.all_ids, self.experts, self.rank.rank, layout, alignment, slab_rows)

    def aligned_counts(self, alignment=1):
        return reference.round_up(self.place().counts, alignment).tolist()

    def received_tokens(self):
        """Counted through all ranks' batches, in the order of the compact rows."""
        return self.place().token.unique()

    def origins(self):
        """The home of every rank's every token, and its index there."""
        counts = [len(ids) for ids in self.all_ids]
        return torch.repeat_interleave(torch.tensor(counts)), torch.cat([torch.arange(count) for count in counts])

    def source_ends(self, scaleup_ranks=None):
        groups = scaleup_ranks or self.rank.size
        homes = self.origins()[0][self.received_tokens()]
        return torch.bincount(homes % groups, minlength=groups).cumsum(0).int()

    # The stand-in experts. They never wait for the device, so they can be captured.

    def rank_experts(self, recv_x):
        return (dequantize(recv_x) * gain(torch.tensor(self.rank.rank)).item()).to(self.dtype)

    def expanded_experts(self, recv_x, handle):
        rows, ends = dequantize(recv_x), handle.psum_num_recv_tokens_per_expert
        expert = torch.searchsorted(ends, torch.arange(len(rows), dtype=ends.dtype, device=ends.device), right=True)
        return (rows * gain(self.first + expert)[:, None]).to(self.dtype)

    def slab_experts(self, recv_x):
        experts = torch.arange(self.first, self.end, device=self.rank.device)
        return (dequantize(recv_x) * gain(experts)[:, None, None]).to(self.dtype).contiguous()

    def check_rows(self, recv_x, tokens, rows):
        """The given rows of `recv_x` hold the given tokens."""
        if isinstance(self.x, tuple):
            for index, name in enumerate(("recv_x", "scales")):
                sent = torch.cat([bits(x[index]) for x in self.all_x])[tokens].view(self.x[index].dtype)
                assert_same(name, recv_x[index].flatten(0, -2), sent, rows)
        else:
            assert_same("recv_x", recv_x.flatten(0, -2), torch.cat(self.all_x)[tokens], rows)

    def check_compact(self, recv_x, ids=None, weights=None, foreign_weights=False, tokens=None):
        tokens = self.received_tokens() if tokens is None else tokens
        rows = torch.arange(len(tokens))
        self.check_rows(recv_x, tokens, rows)
        sent = torch.cat(self.all_ids)[tokens]
        local = (sent >= self.first) & (sent < self.end)
        if ids is not None:
            assert_same("recv_topk_idx", ids, torch.where(local, sent - self.first, -1).to(ids.dtype), rows)
            assert (ids[len(tokens) :] == -1).all()
        if weights is not None:
            expected = torch.cat(self.all_weights)[tokens]
            assert_same("recv_topk_weights", weights, expected if foreign_weights else expected * local, rows)

    def check_expanded(self, recv_x, weights, handle):
        placed = self.place(alignment=handle.expert_alignment)
        self.check_rows(recv_x, placed.token, placed.row)
        assert_same("psum", handle.psum_num_recv_tokens_per_expert, (placed.offsets[:-1] + placed.counts).int())
        if weights is not None:
            assert_same("weights", weights, torch.cat(self.all_weights)[placed.token, placed.column], placed.row)

    def check_slabs(self, recv_x, counts, max_tokens=MAX_TOKENS):
        slab_rows = self.rank.size * max_tokens
        assert (recv_x[0] if isinstance(recv_x, tuple) else recv_x).shape[:2] == (self.end - self.first, slab_rows)
        placed = self.place("slabs", slab_rows=slab_rows)
        assert_same("recv_count", counts, placed.counts.int())
        self.check_rows(recv_x, placed.token, placed.row)

    def check_combined(self, out, order, per_rank=False, weighted=False, bias=(), relayed=True):
        """`per_rank` is for `rank_experts`; the other stand-ins give a row per choice.

        `relayed` is false for a buffer whose arguments rule out a sum on each node.
        """
        me = self.rank.rank
        gains = gain(self.owners if per_rank else self.all_ids[me])
        rows = (dequantize(self.all_x[me])[:, None] * gains[..., None]).to(self.dtype)
        weights = self.all_weights[me] if weighted else None
        sites = cluster.current().sites(self.rank.size) if relayed else None
        expected = reference.combine(rows, self.owners, weights, order, [term.cpu() for term in bias], per_rank, sites)
        assert_same("combined_x", out, expected)

    def check_returned_weights(self, weights):
        assert_same("combined_topk_weights", weights, self.all_weights[self.rank.rank] * (self.owners >= 0))


def normal_dispatch(buffer, trip, **options):
    per_rank, per_block, per_expert, in_rank, _ = buffer.get_dispatch_layout(trip.ids, trip.experts)
    return buffer.dispatch(trip.x, None, per_rank, per_block, in_rank, per_expert, trip.ids, trip.weights, **options)


def normal_trip(buffer, trip, **options):
    recv_x, ids, weights, counts, handle, _ = normal_dispatch(buffer, trip, **options)
    out, returned, _ = buffer.combine(trip.rank_experts(recv_x), handle, weights)
    trip.check_compact(recv_x, ids, weights)
    assert counts == trip.aligned_counts()
    trip.check_combined(out, "by_rank", per_rank=True)
    trip.check_returned_weights(returned)


def low_latency_dispatch(buffer, trip, max_tokens=MAX_TOKENS, **options):
    return buffer.low_latency_dispatch(
        trip.plain_x, trip.ids, max_tokens, trip.experts, use_fp8=isinstance(trip.x, tuple), **options
    )


def low_latency_step(buffer, trip, max_tokens=MAX_TOKENS, out=None):
    recv_x, counts, handle, _, _ = low_latency_dispatch(buffer, trip, max_tokens)
    out, _, _ = buffer.low_latency_combine(trip.slab_experts(recv_x), trip.ids, trip.weights, handle, out=out)
    return recv_x, counts, out


def check_low_latency_step(trip, outputs, max_tokens=MAX_TOKENS, order="by_rank", relayed=True):
    recv_x, counts, out = outputs
    trip.check_slabs(recv_x, counts, max_tokens)
    trip.check_combined(out, order, weighted=True, relayed=relayed)


def v2_dispatch(buffer, trip, **options):
    return buffer.dispatch(trip.x, trip.ids, trip.weights, num_experts=trip.experts, **options)


def v2_experts(trip, recv_x, handle):
    return trip.expanded_experts(recv_x, handle) if handle.do_expand else trip.rank_experts(recv_x)


def v2_step(buffer, trip, **options):
    recv_x, ids, weights, handle, _ = v2_dispatch(buffer, trip, **options)
    out, returned, _ = buffer.combine(v2_experts(trip, recv_x, handle), handle, weights)
    return recv_x, ids, weights, handle, out, returned


def scaleup_ranks(ranks):
    """With hybrid mode allowed."""
    nodes = cluster.current().nodes(ranks)
    sizes = {nodes.count(node) for node in nodes}
    return sizes.pop() if len(sizes) == 1 and nodes == sorted(nodes) else ranks


def check_v2_dispatch(trip, recv_x, ids, weights, handle, hybrid=True):
    assert (ids is None) == handle.do_expand
    if handle.do_expand:
        trip.check_expanded(recv_x, weights, handle)
    else:
        trip.check_compact(recv_x, ids, weights, foreign_weights=True)
    ends = trip.source_ends(scaleup_ranks(trip.rank.size) if hybrid else None)
    assert_same("rank psum", handle.psum_num_recv_tokens_per_scaleup_rank, ends)


def check_v2_combine(trip, out, handle, hybrid=True, multiple_reduction=True, bias=()):
    order = "by_column" if multiple_reduction else "at_home"
    trip.check_combined(out, order, not handle.do_expand, bias=bias, relayed=hybrid and multiple_reduction)


def check_v2_step(trip, outputs, hybrid=True, multiple_reduction=True):
    recv_x, ids, weights, handle, out, returned = outputs
    check_v2_dispatch(trip, recv_x, ids, weights, handle, hybrid)
    check_v2_combine(trip, out, handle, hybrid, multiple_reduction)
    if returned is not None:
        trip.check_returned_weights(returned)
