"""Debug mode finds damage that the tests really do, and says where it is."""

import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import expertway
from expertway.debug import CorruptionError
from support.compare import bits
from support.debugging import debug_exchange
from support.pool import SMALLEST_WINDOW
from support.trial import Trial, run_trips
from support.trip import LAYOUTS, Trip
from support.windows import memory_at, windows

# On two ranks every token has one expert on each, so rank 0's rows are rank 0's tokens and then rank 1's.
EACH_RANK = Trip(tokens=8, experts=4, topk=2, routing=[[1, 2]] * 8, max_tokens=8, guarded=False)


def finding(call, match):
    with pytest.raises(CorruptionError, match=match) as caught:
        call()
    return caught.value.row, caught.value.source, caught.value.token


def flip_in_the_window(mappings, content):
    """Flips the lowest bit of the first element, wherever `content` is."""
    wanted, flips = bits(content).contiguous().numpy().tobytes(), 0
    for memory in (memory_at(*span) for span in mappings):
        for found in re.finditer(re.escape(wanted), memory.numpy().tobytes()):
            memory[found.start()] ^= 1
            flips += 1
    assert flips, "it is not in the window"


def damage_a_staged_token(rank, trip, part):
    before, trial = windows(), Trial(rank, trip)
    with debug_exchange(rank, window_bytes=1 << 20) as exchange:
        receive = trial.send_dispatch(exchange)
        if rank.rank == 1:
            for token in (6, 3):
                flip_in_the_window(windows() - before, getattr(trial.data, part)[8 + token])
        dist.barrier(rank.group)
        name = {"sent": "x", "scales": "scales"}[part]
        index = f"{1 - rank.rank}, 11" if trip.layout == "slabs" else "11"
        match = rf"^dispatch \(call 0\) on rank {rank.rank}: batch.{name}\[{index}\], token 3 of rank 1, .*rows: 2\)"
        found = finding(receive, match)
        run_trips(rank, replace(trip, seed=1), exchange=exchange)
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("fp8", "part"), [(None, "sent"), ("float", "sent"), ("float", "scales")])
@pytest.mark.parametrize("max_tokens", [None, 8], ids=["exact", "static"])
def test_one_bit_of_a_dispatch_flips_in_the_window(cpu_pool, layout, fp8, part, max_tokens):
    trip = replace(EACH_RANK, layout=layout, fp8=fp8, max_tokens=max_tokens)
    rows = [27 if layout == "slabs" else 11, 11]
    assert cpu_pool.run(2, damage_a_staged_token, trip, part) == [(row, 1, 3) for row in rows]


def damage_a_returned_row(rank, order):
    before = windows()
    ids = torch.full((8, 1), 1 - rank.rank)
    x = torch.randn(8, 256, generator=torch.Generator().manual_seed(rank.rank)).bfloat16()
    with debug_exchange(rank, window_bytes=1 << 20, experts=2) as exchange:
        batch = exchange.dispatch(x, ids)
        pending = exchange.send_combine(-batch.x, batch, sum=order)
        dist.barrier(rank.group)
        if rank.rank == 1:
            return torch.equal(pending.receive(), -x)
        flip_in_the_window(windows() - before, -x[5, 100:])
        return finding(pending.receive, r"^combine \(call 1\) on rank 0: out\[5, 100\] is .* on ranks \[1\]")


@pytest.mark.parametrize("order", ["by_rank", "at_home"])
def test_one_bit_of_a_combine_flips_in_the_window(cpu_pool, order):
    assert cpu_pool.run(2, damage_a_returned_row, order) == [(5, 0, 5), True]


class Faulty:
    """An exchange whose kernels get something wrong. Unlike a window, that can be arranged on any device."""

    def __init__(self, native, method, damage):
        self._native, self._method, self._damage = native, method, damage

    def __getattr__(self, name):
        def damaging(*arguments):
            result = getattr(self._native, name)(*arguments)
            self._damage(expertway.Batch(*result) if name == "dispatch" else result)
            return result

        return damaging if name == self._method else getattr(self._native, name)


def make_faulty(exchange, method, damage):
    exchange._native.exchange = Faulty(exchange._native.exchange, method, damage)


def beyond(tensor, elements):
    """The element that a kernel reaches by counting from the tensor's first."""
    return tensor.as_strided([1], [1], tensor.storage_offset() + elements)


# What rank 0 gets wrong, in which layout; then the message, and the row, source and token.
FAULTS = {
    "swapped rows": (lambda it: it.x[2:10].copy_(it.x[2:10].flip(0)), "grouped", r"x\[2\].*rows: 8", (2, 0, 2)),
    "swapped channels": (lambda it: it.x[9].copy_(it.x[9].roll(2)), "grouped", r"x\[9\]", (9, 1, 1)),
    "weight": (lambda it: it.weights[1, 12].neg_(), "slabs", r"weights\[1, 12\]", (28, 1, 4)),
    "foreign weight": (lambda it: it.weights[4, 1].fill_(1), "compact", r"weights\[4\]", (4, 0, 4)),
    "id": (lambda it: it.ids[15, 0].fill_(0), "compact", r"ids\[15\]", (15, 1, 7)),
    "count": (lambda it: it.counts[0].fill_(1), "grouped", r"counts\[0\] is 1, but 0", (None, None, None)),
    "offset": (lambda it: it.offsets[1].fill_(1), "grouped", r"x\[0\].*not among the rows", (0, 0, 0)),
    "lost token": (lambda it: it.routing.routes[10].fill_(-1), "grouped", "did not arrive", (None, 1, 2)),
    "overrun": (lambda it: beyond(it.x, 32 * 256).fill_(0), "grouped", "guard after batch.x", (32, None, None)),
}


def dispatch_wrongly(rank, fault):
    damage, layout, match, _ = FAULTS[fault]
    trial = Trial(rank, replace(EACH_RANK, layout=layout))
    with debug_exchange(rank) as exchange:
        if rank.rank == 1:
            return trial.dispatch(exchange)
        make_faulty(exchange, "dispatch", damage)
        return finding(lambda: trial.dispatch(exchange), match)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_dispatch_goes_wrong(node_pool, fault):
    assert node_pool.run(2, dispatch_wrongly, fault) == [FAULTS[fault][-1], None]


def combine_wrongly(rank, name):
    trial = Trial(rank, replace(EACH_RANK, values="owner", biases=1))
    with debug_exchange(rank) as exchange:
        make_faulty(exchange, "combine", lambda out: bits(trial.outputs.get(name, out))[6:, 1].bitwise_xor_(1))
        trial.dispatch(exchange)
        return finding(lambda: trial.combine(exchange), rf"{name}\[6, 1\] is .* ranks \[0, 1\] \(bad rows: 2\)")


@pytest.mark.parametrize("name", ["out", "out_values"])
def test_a_combine_goes_wrong_in_its_last_bit(pool, name):
    assert pool.run(2, combine_wrongly, name) == [(6, 0, 6), (6, 1, 6)]


def forget_a_route(rank, layout):
    """Rank 1's routing is overwritten, so that the call and its repetition make the same mistake."""
    trial = Trial(rank, replace(EACH_RANK, layout=layout))
    with debug_exchange(rank) as exchange:
        trial.dispatch(exchange)
        if rank.rank == 1:
            trial.batch.routing.routes[3] = torch.tensor([-1, 0], device=rank.device)
            return trial.combine(exchange)
        return finding(lambda: trial.combine(exchange), r"out\[3\] lacks the row of its choice 1")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_combine_loses_a_row_every_time(node_pool, layout):
    assert node_pool.run(2, forget_a_route, layout) == [(3, 0, 3), None]


def write_out_of_bounds(rank):
    trial = Trial(rank, replace(EACH_RANK, layout="compact", fp8="float"))
    with debug_exchange(rank) as exchange:
        trial.run(exchange)
        outputs = {f"batch.{name}": getattr(trial.batch, name) for name in ("x", "scales", "weights", "ids")}
        found = []
        for name, output in (outputs | {"out": trial.out}).items():
            bits(beyond(output, output.numel())).fill_(1)
            found.append(finding(exchange.check, rf"\(call {int(name == 'out')}\).*guard after {name} changed")[0])

        trial.dispatch(exchange)
        receive = trial.send_combine(exchange)
        bits(beyond(trial.batch.x, -1)).fill_(1)
        receive()  # A call that has been sent does not fail for another's guard, so one that does can be made again.
        trial.batch = trial.batch._replace(x=None)  # It is gone before the next call.
        found.append(finding(lambda: trial.combine(exchange), r"^dispatch \(call 2\).*guard before batch.x")[0])
        run_trips(rank, EACH_RANK, exchange=exchange)
    return found


def test_an_expert_writes_out_of_bounds(node_pool):
    assert node_pool.run(2, write_out_of_bounds) == [[16, 16, 16, 16, 8, -1]] * 2


def drop_outputs(rank):
    trial = Trial(rank, EACH_RANK)
    with debug_exchange(rank) as exchange:
        trial.dispatch(exchange)
        memory = StorageWeakRef(trial.batch.x.untyped_storage())
        trial.batch = None
        exchange.check()
        return memory.expired()


def test_a_dropped_output_is_freed_after_its_last_check(node_pool):
    assert node_pool.run(1, drop_outputs) == [True]


def change_a_streamed_input(rank):
    trial = Trial(rank, replace(EACH_RANK, tokens=1200, routing=[[1, 2]] * 1200, hidden=1024, max_tokens=1200))
    with debug_exchange(rank, window_bytes=SMALLEST_WINDOW[rank.device.type]) as exchange:
        found = []
        for name, row, send in (("x", 1100, trial.send_dispatch), ("y", 2300, trial.send_combine)):
            if name == "y":
                trial.dispatch(exchange)
            receive = send(exchange)
            trial.inputs[name][row, 7] += 1
            if name == "y":
                trial.inputs[name][2400:] = 0  # These hold no token.
            found.append(finding(receive, rf"{name}\[{row}\], .* changed between the send and the receive half"))
    return found


def test_an_input_changes_while_the_receive_half_still_needs_it(node_pool):
    assert node_pool.run(2, change_a_streamed_input) == [[(1100, rank, 1100), (2300, 1, 1100)] for rank in range(2)]
