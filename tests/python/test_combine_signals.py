"""A combine that starts while its rows are still being written."""

from dataclasses import replace

import pytest
import torch

import expertway
from support.graphs import capture
from support.pool import new_exchange, shared_exchange
from support.producer import Producer
from support.trial import Trial, verify_all
from support.trip import SUMS, Trip

VALUE = 5
SMALL = Trip(tokens=(9, 0, 14), hidden=2600, experts=13)


class SignalledTrial(Trial):
    def __init__(self, rank, trip, block_rows):
        super().__init__(rank, trip)
        blocks = () if block_rows is None else (-(-self.row_shape[-1] // block_rows),)
        signals = torch.zeros((len(self.held), *blocks), dtype=torch.int32, device=rank.device)
        self._waiting = {"signals": signals, "signal_value": VALUE, "signal_rows": block_rows}
        placed = self.placed
        self.producer = Producer(rank, self.inputs["y"], placed.counts, placed.offsets, signals, VALUE, block_rows)

    def combine_options(self):
        return super().combine_options() | self._waiting


def combine_early(rank, block_rows, *trips, **config):
    exchange = shared_exchange(rank, **config)
    for trip in trips:
        trial = SignalledTrial(rank, trip, block_rows)
        trial.dispatch(exchange)
        with trial.producer.running():
            trial.combine(exchange)
        verify_all(exchange, trial)


@pytest.mark.parametrize("block_rows", [None, 4], ids=["experts", "blocks"])
@pytest.mark.parametrize("order", SUMS)
def test_no_row_is_read_before_its_signal(pool, order, block_rows):
    """On a GPU a `capacity` or `values` take the streaming kernel, and the others the decode kernel."""
    trip = replace(SMALL, sum=order)
    trips = [
        replace(trip, weights="late", biases=1),
        replace(trip, layout="slabs", max_tokens=14, weights="late", split=True, dtype=torch.float32, seed=1),
        replace(trip, capacity=256, alignment=8, weights=None, dtype=torch.float16, seed=2),
        replace(trip, values="owner", hidden=101, split=True, seed=3),
    ]
    pool.run(3, combine_early, block_rows, *trips)


def test_other_shapes_and_formats(pool):
    trips = [
        replace(SMALL, fp8_combine=True),
        replace(SMALL, hidden=1101, routing="repeated", seed=1),
        replace(SMALL, tokens=1, weights="late", sms=4, seed=2),  # Channels share each row.
        replace(SMALL, tokens=160, hidden=64, topk=8, sum="at_home", weights="late", sms=3, seed=3),  # Many pushes.
        replace(SMALL, experts=2, topk=2, seed=4),
        replace(SMALL, experts=200, seed=5),
    ]
    pool.run(3, combine_early, 64, *trips)


def test_a_batch_larger_than_the_window(pool):
    trip = replace(SMALL, tokens=(400, 30, 0), hidden=1160, weights="late")
    pool.run(3, combine_early, 64, trip, replace(trip, split=True), window_bytes=2 << 20)


def test_an_exchange_that_carries_on(cpu_pool):
    cpu_pool.run(3, combine_early, 4, SMALL, carry_on=True)


def wait_on_one_rank(rank):
    exchange, trip = shared_exchange(rank), replace(SMALL, sum="at_home", weights="late", max_tokens=14)
    signalled = SignalledTrial(rank, trip, None)
    trial = signalled if rank.rank == 0 else Trial(rank, trip)
    trial.dispatch(exchange)
    with signalled.producer.running():
        trial.combine(exchange)
    verify_all(exchange, trial)


def test_ranks_need_not_agree_about_signals(pool):
    pool.run(3, wait_on_one_rank)


def replay_a_graph(rank):
    exchange = shared_exchange(rank)
    trial = SignalledTrial(rank, replace(SMALL, max_tokens=14), 4)
    graph = capture(lambda: trial.run(exchange))
    graph.replay()  # Loads it, while all rows are signalled.
    for _ in range(2):
        with trial.producer.running():
            graph.replay()
        verify_all(exchange, trial)


def test_each_replay_of_a_graph_waits(gpu_pool):
    gpu_pool.run(3, replay_a_graph)


def miss_a_signal(rank, sizes, impatient):
    with new_exchange(rank, experts=4) as exchange:
        batch = exchange.dispatch(torch.ones(4, 64, device=rank.device), torch.full((4, 1), 3).to(rank.device), **sizes)
        exchange.synchronize()
    signals = torch.ones(2, 32, dtype=torch.int32)
    signals[1, 2] = 0
    message = "the signal of local expert 1, block 2" if rank.rank == 1 or impatient == 1 else "rank 1 to send its rows"
    with new_exchange(rank, timeout=0.3 if rank.rank == impatient else 5) as exchange:
        with pytest.raises(expertway.PeerTimeoutError, match=f"after 0.3 s waiting for {message}"):  # noqa: PT012
            exchange.combine(batch.x, batch, signals=signals.to(rank.device), signal_rows=3)
            exchange.synchronize()
        torch.distributed.barrier(rank.group)


@pytest.mark.parametrize("sizes", [{"max_tokens": 4}, {"capacity": 64}], ids=["decode", "streaming"])
@pytest.mark.parametrize("impatient", [1, 0], ids=["own-deadline", "peers-deadline"])
def test_a_timeout_names_the_expert_and_block(node_pool, sizes, impatient):
    node_pool.run(2, miss_a_signal, sizes, impatient)


def counters(*shape):
    return torch.ones(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signals": counters(3)}, r"signals has shape \[3\]; expected \[local experts\] = \[2\]"),
        ({"signals": counters(2), "signal_rows": 2}, r"expected \[local experts, blocks\]"),
        ({"signals": counters(2, 2), "signal_rows": 2}, "2 blocks per expert, but 5 rows in blocks of 2 need 3"),
        ({"signals": counters(2, 2**18 + 1), "signal_rows": 2}, "the limit is 262144"),
        ({"signals": counters(2, 2), "signal_rows": -1}, "signal_rows is -1"),
        ({"signals": torch.ones(2)}, "signals has dtype float32"),
        ({"signal_rows": 2}, "signal_rows is 2, but signals was not given"),
        ({"signal_value": 3}, "signal_value is 3, but signals was not given"),
        ({"signals": counters(2), "layout": "compact"}, "a compact row stands for several experts"),
        ({"signals": counters(2), "y": torch.ones(8, 5).T}, "y has .* its last stride must be 1"),
        ({"signals": counters(2), "debug": True}, "debug mode .* cannot check a combine with signals"),
    ],
)
def test_bad_options_are_refused(options, message):
    options = dict(options)
    with expertway.Exchange(experts=2, device="cpu", debug=options.pop("debug", False)) as exchange:
        batch = exchange.dispatch(torch.ones(5, 8), torch.ones(5, 1).long(), layout=options.pop("layout", None))
        with pytest.raises(expertway.InvalidArgumentError, match=message):
            exchange.combine(options.pop("y", batch.x), batch, **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_and_compiled_calls(compiled):
    x, signals = torch.randn(3, 8, requires_grad=True), torch.zeros(2, dtype=torch.int32)
    with expertway.Exchange(experts=2, max_tokens=3, device="cpu", timeout=0.1) as exchange:

        def layer(x, value):
            batch = exchange.dispatch(x, torch.tensor([[0, 1]] * 3), signals=signals)
            return exchange.combine(batch.x * 3, batch, signals=signals, signal_value=value)

        run = torch.compile(layer, backend="aot_eager") if compiled else layer
        run(x, expertway.SIGNAL_STEP).sum().backward()
        assert torch.equal(x.grad, torch.full((3, 8), 6.0))
        assert signals.tolist() == [expertway.SIGNAL_STEP] * 2
        with pytest.raises(expertway.PeerTimeoutError, match="the signal of local expert"):
            run(x, 3 * expertway.SIGNAL_STEP)
