"""CUDA graphs and streams."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import expertway
from support.compare import assert_same
from support.graphs import capture
from support.pool import SMALLEST_WINDOW, new_exchange, shared_exchange
from support.trial import Trial, run_trips, verify_all
from support.trip import LAYOUTS, Trip

STATIC = Trip(max_tokens=16, guarded=False)


def replay_with_new_data(graph, exchange, trials, seed, times=1):
    for index, trial in enumerate(trials):
        trial.load(100 * seed + index)
    for _ in range(times):
        graph.replay()
    verify_all(exchange, *trials)


def mix_modes(rank, trip):
    exchange = shared_exchange(rank)
    trial = Trial(rank, trip)
    graph = capture(lambda: trial.run(exchange))
    for seed in range(1, 5):
        run_trips(rank, Trip(tokens=512, hidden=32, topk=2, seed=seed))
        if seed % 2:
            exchange.barrier()  # So that replays meet both odd and even call numbers.
        replay_with_new_data(graph, exchange, [trial], seed)


@pytest.mark.parametrize(("ranks", "layout"), list(zip([2, 4, 8], LAYOUTS, strict=True)))
def test_replays_mix_with_eager_calls(gpu_pool, ranks, layout):
    gpu_pool.run(ranks, mix_modes, replace(STATIC, layout=layout, fp8="float", zero="unused"))


def capture_first(rank):
    with new_exchange(rank) as exchange:
        trial = Trial(rank, replace(STATIC, layout="slabs", weights="late"))
        graph = capture(lambda: trial.run(exchange))
        for seed in (1, 2):
            replay_with_new_data(graph, exchange, [trial], seed)


@pytest.mark.parametrize("ranks", [1, 3])
def test_first_use_under_capture(gpu_pool, ranks):
    gpu_pool.run(ranks, capture_first)


def capture_halves(rank, tokens):
    exchange = shared_exchange(rank, window_bytes=SMALLEST_WINDOW["cuda"])
    trials = [Trial(rank, Trip(tokens, hidden=512, topk=2, max_tokens=tokens)) for _ in range(2)]

    def work():
        for send in (Trial.send_dispatch, Trial.send_combine):
            for receive in [send(trial, exchange) for trial in trials]:
                receive()

    graph = capture(work)
    for seed in (1, 2):
        replay_with_new_data(graph, exchange, trials, seed, times=3)


@pytest.mark.parametrize("tokens", [8, 1000], ids=["fitting", "streamed"])
def test_two_micro_batches_in_a_graph(gpu_pool, tokens):
    gpu_pool.run(2, capture_halves, tokens)


def capture_beside_a_side_stream(rank, fp8):
    exchange = shared_exchange(rank)
    trials = [Trial(rank, replace(STATIC, fp8=fp8, guarded=guarded)) for guarded in (True, False)]
    side = torch.cuda.Stream()

    def work():
        for trial in trials:
            side.wait_stream(torch.cuda.current_stream())
            for call in (trial.dispatch, trial.combine):
                with torch.cuda.stream(side):
                    torch.full((1 << 16,), 0xFF, dtype=torch.uint8, device=rank.device)
                call(exchange)
            torch.cuda.current_stream().wait_stream(side)

    graph = capture(work)
    for seed in (1, 2):
        replay_with_new_data(graph, exchange, trials, seed, times=500)


@pytest.mark.parametrize("fp8", [None, "float"])
def test_a_side_stream_inside_a_graph(gpu_pool, fp8):
    gpu_pool.run(2, capture_beside_a_side_stream, fp8)


def refuse_under_capture(rank):
    exchange = shared_exchange(rank)
    trial, exact = Trial(rank, STATIC), Trial(rank, Trip())

    def work():
        with pytest.raises(expertway.InvalidArgumentError, match="captur"):
            new_exchange(rank)
        with pytest.raises(expertway.InvalidArgumentError, match="captur"):
            exact.dispatch(exchange)
        trial.run(exchange)

    replay_with_new_data(capture(work), exchange, [trial], 1)


def test_creation_and_exact_sizes_are_refused_under_capture(gpu_pool):
    gpu_pool.run(2, refuse_under_capture)


def replay_a_bad_id(rank):
    with new_exchange(rank) as exchange:
        trial = Trial(rank, STATIC)
        graph = capture(lambda: trial.run(exchange))
        replay_with_new_data(graph, exchange, [trial], 1)
        dist.barrier(rank.group)
        if rank.rank == 0:
            trial.inputs["ids"].copy_(torch.full((16, 4), 999))
        graph.replay()
        with pytest.raises(expertway.BadIdError, match="999"):
            exchange.synchronize()
        graph.replay()
        assert_same("counts", trial.batch.counts, torch.zeros(12, dtype=torch.int32))
        assert_same("combined", trial.out, torch.full(trial.out.shape, torch.nan, dtype=torch.bfloat16))


def test_a_failed_graph_gives_no_plausible_output(gpu_pool):
    gpu_pool.run(2, replay_a_bad_id)


def hop_between_streams(rank):
    exchange = shared_exchange(rank)
    trials = [Trial(rank, replace(STATIC, seed=seed, guarded=True)) for seed in range(6)]
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for index, trial in enumerate(trials):
        with torch.cuda.stream(streams[index % 2]):
            trial.run(exchange)
    verify_all(exchange, *trials)


def test_calls_on_different_streams_keep_their_order(gpu_pool):
    gpu_pool.run(2, hop_between_streams)
