"""A dispatch that signals each expert to a running consumer."""

import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import expertway
from expertway import SIGNAL_STEP
from support.compare import assert_same
from support.graphs import capture
from support.pool import TIMEOUT, new_exchange, shared_exchange
from support.trial import Trial, verify_all
from support.trip import Trip

HEAD_START = 0.03  # Seconds for which the last rank holds the others' calls up, so that their consumers are polling.


def signalled_trial(rank, trip):
    trial = Trial(rank, trip)
    signals = torch.zeros(len(trial.held), dtype=torch.int32, device=rank.device)
    trial.trip = replace(trip, extra={"signals": signals})
    return trial, signals


class Consumer:
    """Notes each expert's signal, count and offset as it fires, and its rows' last words, last scales and weights."""

    def __init__(self, batch, signals, goal):
        self._batch, self._signals, self._goal = batch, signals, goal
        self._words = [each.view(torch.int32)[..., -1].view(-1) for each in (batch.x, batch.scales)]
        self._words.append(batch.weights.view(torch.int32).view(-1))
        self.rows = signals.new_zeros(len(self._words[0]), 3)
        self.experts = signals.new_zeros(len(signals), 3)

    def launch(self):
        from polling_kernel import look_when_signalled

        x, scales, weights = self._words
        summary = (self._batch.counts, self._batch.offsets)
        words = (x, x.stride(0), scales, scales.stride(0), weights, len(x))
        look_when_signalled[(len(self._signals),)](self._signals, self._goal, *summary, *words, self.rows, self.experts)

    def poll(self):
        deadline = time.monotonic() + 2 * TIMEOUT
        for expert, signal in enumerate(self._signals):
            while (seen := int(signal)) < self._goal and time.monotonic() < deadline:
                time.sleep(0.0001)
            count, offset = int(self._batch.counts[expert]), int(self._batch.offsets[expert])
            self.experts[expert] = torch.tensor([seen, count, offset])
            self.rows[offset : offset + count] = torch.stack([each[offset : offset + count] for each in self._words], 1)

    def verify(self, placed):
        expected = [torch.full_like(placed.counts, self._goal), placed.counts, placed.offsets[:-1]]
        assert_same("signals, counts and offsets", self.experts, torch.stack(expected, 1).int())
        assert_same("rows as signalled", self.rows, torch.stack(self._words, 1).cpu()[placed.row], placed.row)


def consume_early(rank, trip):
    exchange = shared_exchange(rank, sms=8 if rank.device.type == "cuda" else 2)
    trial, signals = signalled_trial(rank, trip)
    trial.dispatch(exchange)
    if signals.is_cuda:
        Consumer(trial.batch, signals, SIGNAL_STEP).launch()  # Compiles and loads it.
    exchange.synchronize()

    trial.load(trip.seed + 1)
    dist.barrier(rank.group)
    if rank.rank + 1 == rank.size:
        time.sleep(HEAD_START)
    if signals.is_cuda:
        trial.dispatch(exchange)
        with torch.cuda.stream(torch.cuda.Stream()):
            consumer = Consumer(trial.batch, signals, 2 * SIGNAL_STEP)
            consumer.launch()
        torch.cuda.synchronize()
    else:  # A CPU call blocks, so only a split one shows its outputs beforehand.
        arguments, options = trial.dispatch_arguments()
        pending = exchange.send_dispatch(*arguments, **options)
        trial.batch = pending.result
        consumer = Consumer(trial.batch, signals, 2 * SIGNAL_STEP)
        thread = threading.Thread(target=consumer.poll)
        thread.start()
        pending.receive()
        thread.join()
    trial.combine(exchange)
    verify_all(exchange, trial)
    consumer.verify(trial.placed)


WATCHED = Trip(tokens=(64, 40), hidden=4096, experts=22, fp8="float", max_tokens=64)


@pytest.mark.parametrize(
    "trip",
    [
        replace(WATCHED, layout="slabs"),
        replace(WATCHED, alignment=8, zero="gaps"),
        replace(WATCHED, tokens=1, split=True),
        replace(WATCHED, tokens=(900, 700), max_tokens=None, capacity=4096),
    ],
    ids=["decode", "zeros", "shared-rows", "streaming"],
)
def test_an_expert_is_complete_when_it_is_signalled(pool, trip):
    if pool.device_type == "cuda":
        pytest.importorskip("triton")
    pool.run(2, consume_early, trip)


def signal_once(rank, *trips, **config):
    exchange = shared_exchange(rank, **config)
    for trip in trips:
        trial, signals = signalled_trial(rank, trip)
        plain = Trial(rank, trip)
        (trial if rank.rank else plain).run(exchange)  # Ranks need not agree about signals.
        trial.dispatch(exchange, (trial if rank.rank else plain).batch)
        trial.combine(exchange)
        verify_all(exchange, trial)
        assert signals.tolist() == [(2 if rank.rank else 1) * SIGNAL_STEP] * len(trial.held)


EVERY_KIND = [
    Trip(tokens=(9, 0, 14), hidden=520),
    Trip(tokens=(9, 0, 14), max_tokens=14, experts=250, topk=8, fp8="ue8m0", dtype=torch.float32),
    Trip(max_tokens=16, layout="compact", hidden=101, strided=True, fp8="pow2", dtype=torch.float16),
    Trip(max_tokens=16, experts=2, topk=2, split=True),
    Trip(max_tokens=16, routing="nowhere", layout="slabs", zero="unused"),
    Trip(tokens=256, max_tokens=256, hidden=32, topk=8, block_format="mxfp8", sms=4),
]


def test_every_kind_of_dispatch_adds_one_step(pool):
    pool.run(3, signal_once, *EVERY_KIND)


@pytest.mark.parametrize("setting", ["carry_on", "debug"])
def test_other_kinds_of_exchange(cpu_pool, setting):
    cpu_pool.run(3, signal_once, *EVERY_KIND[:3], **{setting: True})


def replay_a_graph(rank):
    exchange = shared_exchange(rank)
    trial, signals = signalled_trial(rank, Trip(max_tokens=16))
    graph = capture(lambda: trial.run(exchange))
    for replays in (1, 2, 3):
        trial.load(replays)
        graph.replay()
        verify_all(exchange, trial)
        assert (signals == replays * SIGNAL_STEP).all()


def test_each_replay_of_a_graph_adds_one_step(gpu_pool):
    gpu_pool.run(2, replay_a_graph)


def fail(rank, sizes):
    signals = torch.zeros(2, dtype=torch.int32, device=rank.device)
    x, ids = torch.ones(4, 64, device=rank.device), torch.full((4, 1), 99 if rank.rank else 0, device=rank.device)
    with new_exchange(rank, experts=4, sms=2) as exchange:
        with pytest.raises(expertway.BadIdError):  # noqa: PT012
            exchange.dispatch(x, ids, signals=signals, **sizes)
            exchange.synchronize()
        assert signals.tolist() == [SIGNAL_STEP] * 2


@pytest.mark.parametrize("sizes", [{"max_tokens": 4}, {"capacity": 64}], ids=["decode", "streaming"])
def test_a_failure_releases_the_consumer(pool, sizes):
    pool.run(2, fail, sizes)


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        (torch.zeros(3, dtype=torch.int32), r"signals has shape \[3\]; expected \[local experts\] = \[2\]"),
        (torch.zeros(2), "signals has dtype float32"),
        (torch.zeros(4, dtype=torch.int32)[::2], "signals has .* it must be contiguous"),
    ],
)
def test_bad_signals_are_refused(signals, message):
    with expertway.Exchange(experts=2, device="cpu") as exchange:
        with pytest.raises(expertway.InvalidArgumentError, match=message):
            exchange.dispatch(torch.ones(1, 8), torch.zeros(1, 1, dtype=torch.int64), signals=signals)
        exchange.check()
