"""What is particular to several nodes. The rest of the suite runs across them too, through the `pool` fixture."""

import runpy
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import expertway
from support import cluster
from support.cluster import ONE_NODE, Cluster
from support.pool import SMALLEST_WINDOW, new_exchange, shared_exchange
from support.trial import Trial, check_trips, run_trips, verify_all
from support.trip import Trip

model = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/network_model.py")))
DECODE = Trip(
    tokens=128, hidden=7168, experts=240, topk=8, fp8="float", max_tokens=128, layout="compact", guarded=False
)


def describe(rank):
    exchange = shared_exchange(rank)
    return exchange.nodes, exchange.mode, exchange.transport, exchange.network_bytes


def test_an_exchange_says_how_it_is_connected(node_pool):
    for nodes, mode, transport, network_bytes in node_pool.across(Cluster("baaba", "direct")).run(5, describe):
        assert (nodes, mode) == ([0, 1, 1, 0, 1], "direct")
        assert transport.provider in ("tcp", "net", "tcp;ofi_rxm")
        assert (transport.nics, transport.staged) == (["lo"], node_pool.device_type == "cuda")
        assert network_bytes == 270 << 20
    assert node_pool.run(2, describe) == [([0, 0], "relay", None, 0)] * 2


def sent_by(exchange, call):
    before = exchange.network_traffic()
    call(exchange)
    return [
        (new.bytes - old.bytes, new.writes - old.writes)
        for old, new in zip(before, exchange.network_traffic(), strict=True)
    ]


def count_traffic(rank, trip):
    """What this rank sent to each peer in each call, and how many of its tokens chose each site."""
    exchange, trial = shared_exchange(rank), Trial(rank, trip)
    sent = sent_by(exchange, trial.dispatch), sent_by(exchange, trial.combine)
    verify_all(exchange, trial)
    sites = torch.tensor(cluster.current().sites(rank.size))
    chosen = sites[trial.data.owner[trial.mine]]
    remote = {int(site) for site in sites if exchange.nodes[site] != exchange.nodes[rank.rank]}
    return *sent, sum(int((chosen == site).any(1).sum()) for site in remote)


@pytest.mark.parametrize(
    ("where", "ranks"),
    [(Cluster(2), 2), (Cluster(2), 8), (Cluster(3), 6), (Cluster("abbbc"), 5), (Cluster(2, "direct"), 4)],
    ids=["2x1", "2x4", "3x2", "unequal", "2x2 direct"],
)
@pytest.mark.parametrize("weights", ["early", "late"])
def test_a_token_crosses_once_per_site_in_few_writes(node_pool, where, ranks, weights):
    trip = DECODE if weights == "early" else replace(DECODE, layout="grouped", max_tokens=None, weights="late")
    *directions, copies = zip(*node_pool.across(where).run(ranks, count_traffic, trip), strict=True)
    nodes = where.nodes(ranks)
    for sent, row_bytes in zip(directions, (7168 + 4 * 56, 2 * 7168), strict=True):
        total = sum(size for by_peer in sent for size, _ in by_peer)
        assert 1 <= total / (sum(copies) * row_bytes) <= 1.03
        for rank, by_peer in enumerate(sent):
            for peer, (_, writes) in enumerate(by_peer):
                assert writes <= (0 if nodes[peer] == nodes[rank] else 16)
            if where.mode == "relay" and where.layout in (2, 3):
                assert sum(writes > 0 for _, writes in by_peer) == max(nodes), "one rank of each node is written to"


@pytest.mark.parametrize("mode", ["relay", "direct"])
def test_the_model_counts_what_is_sent(cpu_pool, mode):
    *directions, copies = zip(*cpu_pool.across(Cluster(3, mode)).run(6, count_traffic, DECODE), strict=True)
    shape = model.Shape(6, 128, mode == "relay", ranks_per_node=2, experts=240)
    shape = replace(shape, dispatch_round_tokens=64, combine_round_tokens=32)  # Of one CPU thread.
    for direction, sent in zip(model.DIRECTIONS, directions, strict=True):
        expected = torch.tensor([model.expected_traffic(shape, direction, slots) for slots in copies])
        assert torch.tensor(sent).sum((0, 1)).tolist() == expected.sum(0).tolist(), direction


def send_while_the_others_rest(rank):
    """Node 0 sends before node 1 has called, and has every byte delivered before any rank receives."""
    exchange, trial = shared_exchange(rank), Trial(rank, replace(DECODE, tokens=64))
    for send, row_bytes in ((trial.send_dispatch, 7168), (trial.send_combine, 2 * 7168)):
        for node in (0, 1):
            if exchange.nodes[rank.rank] == node:
                before = sum(peer.bytes for peer in exchange.network_traffic())
                receive = send(exchange)
                sent = sum(peer.bytes for peer in exchange.network_traffic())
                assert sent - before > 60 * row_bytes
            dist.barrier(rank.group)
        receive()
        assert sum(peer.bytes for peer in exchange.network_traffic()) == sent
    verify_all(exchange, trial)


@pytest.mark.parametrize("mode", ["relay", "direct"])
def test_rows_cross_between_the_halves_of_a_call(node_pool, mode):
    node_pool.across(Cluster(2, mode)).run(4, send_while_the_others_rest)


@pytest.mark.parametrize("link", ["tcp", "verbs", "efa", "cxi"])
@pytest.mark.parametrize("megabytes", [8, 4, 2])
def test_a_large_batch_streams_through_small_buffers(node_pool, link, megabytes):
    trip = Trip(tokens=(4096, 4095, 33, 2500), hidden=1024, topk=3, guarded=False, sms=3, seed=megabytes)
    trips = replace(trip, routing="skewed", weights="late"), replace(trip, routing="sparse", sum="at_home", split=True)
    node_pool.across(Cluster(2, link=link)).run(4, check_trips, *trips, network_bytes=megabytes << 20)


def trips_beside_copies(rank, trips):
    """Every token goes to a neighbour and to another node. Rows carry the trip's number."""
    exchange = shared_exchange(rank, window_bytes=SMALLEST_WINDOW[rank.device.type])
    x = torch.randint(100, (8, 1024), generator=torch.Generator().manual_seed(rank.rank)).float().to(rank.device)
    ids = torch.tensor([[rank.rank ^ 1, rank.rank ^ 2]] * 8, device=rank.device)
    ballast, wrong = torch.zeros(2, 1 << 22, device=rank.device), torch.zeros((), device=rank.device)
    side = torch.cuda.Stream() if rank.device.type == "cuda" else None
    for trip in range(trips):
        if side is not None:
            with torch.cuda.stream(side):
                ballast[0].copy_(ballast[1])
        batch = exchange.dispatch(x + 100 * trip, ids, experts=4, max_tokens=8)
        wrong += (exchange.combine(batch.x, batch) != 2 * (x + 100 * trip)).sum()
    exchange.synchronize()
    return int(wrong)


@pytest.mark.parametrize("link", ["tcp", "efa"])
def test_one_round_reaches_peers_by_two_paths(node_pool, link):
    assert node_pool.across(Cluster(2, link=link)).run(4, trips_beside_copies, 2000, deadline=120) == [0] * 4


def move_a_batch(rank):
    (trial,) = run_trips(rank, Trip(tokens=(40, 7, 0, 64), weights="late"))
    for where in (Cluster(-2), Cluster(3, "direct"), ONE_NODE):
        where.enter(rank.rank, rank.size)
        with new_exchange(rank, sms=3) as exchange:
            trial.run(exchange, trial.batch.routing)
            verify_all(exchange, trial)


def test_a_batch_moves_to_an_exchange_with_other_nodes(node_pool):
    node_pool.across(Cluster(2)).run(4, move_a_batch)


def create_with(rank, variables, config, match):
    """Only the last rank has the bad setting."""
    last = rank.rank == rank.size - 1
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items() if last else ():
            patch.setenv(name, value)
        with pytest.raises(expertway.Error, match=match):
            new_exchange(rank, **(config if last else {}))
    with new_exchange(rank, window_bytes=2 << 20) as exchange:
        run_trips(rank, Trip(), exchange=exchange)


@pytest.mark.parametrize(
    ("variables", "config", "match"),
    [
        ({"EXPERTWAY_MODE": "hybrid"}, {}, "rank 2: EXPERTWAY_MODE is 'hybrid'; expected relay, direct"),
        ({"EXPERTWAY_MODE": ' "Direct"\r'}, {}, "disagree about the mode"),
        ({}, {"mode": "direct"}, "disagree about the mode"),
        ({}, {"network_bytes": 32 << 20}, "disagree about network_bytes"),
        ({"EXPERTWAY_PROVIDER": "ibgda"}, {}, "rank 2: EXPERTWAY_PROVIDER is 'ibgda'"),
        ({"EXPERTWAY_LIBFABRIC": "/no/libfabric.so"}, {}, "rank 2: .*/no/libfabric.so"),
        ({"EXPERTWAY_NIC_MAP": "0=mlx5_0"}, {}, "rank 2: EXPERTWAY_NIC_MAP is '0=mlx5_0'"),
        ({"DEEP_EP_DEVICE_TO_HCA_MAPPING": "77:lo"}, {}, "rank 2: .*DEEP_EP_DEVICE_TO_HCA_MAPPING"),
    ],
)
def test_a_bad_setting_on_one_rank_is_refused_on_all(node_pool, variables, config, match):
    node_pool.across(Cluster(2)).run(3, create_with, variables, config, match)


def create_badly(rank, config, match):
    with pytest.raises(expertway.Error, match=match):
        new_exchange(rank, **config)


@pytest.mark.parametrize(
    ("config", "match"),
    [
        ({"network_bytes": -1}, "network_bytes is -1"),
        ({"network_bytes": 1 << 32}, "network_bytes is 4294967296"),
        ({"mode": "fast"}, "mode is 'fast'; expected one of"),
    ],
)
def test_a_bad_size_or_mode(node_pool, config, match):
    node_pool.across(Cluster(2)).run(2, create_badly, config, match)


def start_slowly(rank):
    """Every step of the set-up ends late on one rank, and the others dispatch the moment that theirs has ended."""
    trial, gather = Trial(rank, Trip()), dist.all_gather_object

    def late_gather(*arguments):
        gather(*arguments)
        time.sleep(0.02 * (rank.rank == 1))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather_object", late_gather)
        with new_exchange(rank, window_bytes=2 << 20) as exchange:
            trial.run(exchange)
            verify_all(exchange, trial)


@pytest.mark.parametrize("link", ["tcp", "efa"])
def test_an_exchange_is_ready_when_it_has_been_created(node_pool, link):
    node_pool.across(Cluster(2, link=link)).run(4, start_slowly)
