"""`expertway doctor` on real ranks, and its findings about machines that the tests do not have."""

from itertools import combinations

import pytest
import torch
import torch.distributed as dist

import expertway
from command_line import DEVICES, ON_GPU, inventory, report_and_text
from expertway.command import findings, probes
from expertway.command.inventory import rdma_ports
from expertway.command.pairs import check_pairs, describe_pairs, summarise_pair
from expertway.launch import LocalRanks
from support.cluster import MOCK_FABRIC, needs_network


def failed(report):
    return [check for check in report["checks"] if check["status"] == "failed"]


@needs_network
@pytest.mark.parametrize("device", DEVICES)
def test_a_healthy_cluster(tmp_path, monkeypatch, device):
    monkeypatch.setenv("EXPERTWAY_PROVIDER", "tcp")
    report, text = report_and_text(tmp_path, "doctor", "--ranks=3", "--nodes=2", "--device", device)
    assert report["passed"]
    assert report["wiring"][0]["nodes"] == [0, 0, 1]
    assert {tuple(pair["ranks"]): pair["link"] for pair in report["pairs"]} == {
        (0, 1): "mapped",
        (0, 2): "tcp",
        (1, 2): "tcp",
    }
    assert all(pair["latency_us"] > 0 and pair["gigabytes_per_second"] > 0 for pair in report["pairs"])
    assert report["providers"]["tcp"] == "works"
    assert [each["nics"] for each in report["nics"]] == [["lo"]] * 3
    assert all(check["advice"] for check in report["checks"] if check["status"] != "ok")
    for words in ("ranks 0-1; rank 2", "tcp, which is not RDMA", "lo All ranks are on one machine", "No check failed"):
        assert words in text


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_gpus_are_described_and_sharing_is_seen(tmp_path, device):
    ranks = torch.cuda.device_count() + 1
    report, text = report_and_text(tmp_path, "doctor", "--ranks", ranks, "--device", device)
    assert report["ranks"][0]["gpu"]["name"] == torch.cuda.get_device_name(0)
    assert report["ranks"][0]["gpu"]["orders_writes_for"]
    assert "under MPS" in text


@needs_network
@pytest.mark.skipif(not MOCK_FABRIC.exists(), reason="the mock of libfabric has not been built")
def test_one_node_is_told_what_it_would_use_across_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTWAY_LIBFABRIC", str(MOCK_FABRIC))
    monkeypatch.setenv("MOCK_FABRIC", "efa")
    report, text = report_and_text(tmp_path, "doctor", "--quick", "--device=cpu")
    assert (report["providers"]["efa"], report["providers"]["cxi"]) == ("works", "no device")
    assert report["wiring"][0]["transport"] is None
    assert all(each["provider"] == "efa" and each["nics"][0] in text and each["reason"] for each in report["nics"])
    assert "would use efa" in text
    assert "waits for its write's delivery" in text


@needs_network
def test_each_failure_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTWAY_LIBFABRIC", str(tmp_path / "absent.so"))
    monkeypatch.setenv("EXPERTWAY_NIC", "lo")
    report, text = report_and_text(tmp_path, "doctor", "--nodes=2", "--device=cpu", code=1)
    settings, exchange, pairs = failed(report)
    assert "The nearest is EXPERTWAY_NICS" in settings["detail"]
    assert "absent.so" in exchange["detail"]
    assert "Install libfabric" in exchange["advice"]
    assert "ranks 0 and 1" in pairs["detail"]
    assert "3 checks failed" in text


def with_rank_1_at_fault(rank, fault, probe, *arguments):
    dispatch = expertway.Exchange.dispatch

    def damage(*given, **options):
        batch = dispatch(*given, **options)
        batch.x.view(torch.uint8).bitwise_xor_(8)
        return batch

    def refuse(*given, **options):
        raise expertway.PeerTimeoutError("the link broke")

    with pytest.MonkeyPatch.context() as patch:
        if rank.rank == 1:
            patch.setattr(expertway.Exchange, "dispatch", {"damage": damage, "refuse": refuse}[fault])
        attempt = probe(rank, probes.Settings(timeout=1 if fault == "refuse" else 30, sms=1), *arguments)
    dist.barrier(rank.group)
    return attempt


def test_a_faulty_rank_fails_its_own_pairs_and_the_others_go_on():
    pairs = [(0, 1), (2, 3)]
    with LocalRanks(4) as ranks:
        attempts = ranks.run(with_rank_1_at_fault, "damage", probes.try_round_trips, timeout=60)
        (finding,) = findings.check_round_trips(attempts)
        assert (finding.status, finding.check) == ("failed", "round trip")
        assert "tokens are wrong" in finding.detail
        for fault, kind in (("damage", "WrongResultError"), ("refuse", "PeerTimeoutError")):
            attempts = ranks.run(with_rank_1_at_fault, fault, probes.try_pairs, pairs, timeout=60)
            bad, good = (summarise_pair(pair, attempts, "cpu") for pair in pairs)
            assert bad["failure"]["kind"] == kind
            assert good["failure"] is None


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 9, 128])
def test_every_pair_meets_once_in_few_rounds(ranks):
    rounds = probes.rounds_of_pairs(ranks)
    assert sorted(pair for pairs in rounds for pair in pairs) == list(combinations(range(ranks), 2))
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)
    assert len(rounds) <= ranks


def test_a_slow_pair_is_named_among_many():
    pairs = [
        {"ranks": list(ranks), "link": "mapped", "latency_us": 5, "failure": None}
        | {"gigabytes_per_second": 20 if ranks == (3, 7) else 300}
        for ranks in combinations(range(16), 2)
    ]
    assert [each.detail for each in check_pairs(pairs, None) if each.status == "warning"] == [
        "Far below the usual 300 GB/s for mapped pairs: ranks 3 and 7."
    ]
    lines = describe_pairs(pairs, "cuda").splitlines()
    assert lines[1].startswith("3 and 7")
    assert len(lines) < 10


@pytest.mark.parametrize(
    ("mps", "variables", "status", "words"),
    [
        (False, {}, "failed", "without MPS"),
        (None, {}, "warning", "does not say whether MPS is on"),
        (True, {}, "warning", "under MPS"),
        (True, {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25"}, "failed", "thread shares"),
    ],
)
def test_ranks_that_share_a_gpu_are_told(mps, variables, status, words):
    ranks = [inventory(rank, {"uuid": uuid, "mps": mps}, variables=variables) for rank, uuid in enumerate("aba")]
    (finding,) = findings.check_sharing(ranks)
    assert finding.status == status
    assert "ranks 0, 2" in finding.detail
    assert words in finding.detail
    assert finding.advice


DRIVER = {"expertway": "1", "torch": "2", "cuda": "13", "driver": "580.1"}


@pytest.mark.parametrize(
    ("second", "advice"),
    [
        (inventory(1, {"capability": [7, 5]}), "capability 8.0"),
        (inventory(1, visible_gpus=8, built={"cuda": False}), "EXPERTWAY_CUDA=ON"),
        (inventory(1, versions=DRIVER), "CUDA_VISIBLE_DEVICES"),
        (inventory(1, versions=DRIVER | {"cuda": None}), "PyTorch for CUDA"),
    ],
)
def test_a_rank_without_a_usable_gpu(second, advice):
    (finding,) = findings.check_devices([inventory(0, {}), second], cpu_wanted=False)
    assert (finding.status, finding.detail.split(":")[0]) == ("failed", "On rank 1")
    assert advice in finding.advice


def test_different_builds_are_named():
    ranks = [inventory(0), inventory(1), inventory(2, versions=DRIVER | {"expertway": "0"})]
    (finding,) = findings.check_software(ranks)
    assert finding.status == "failed"
    assert "rank 2: expertway 0" in finding.detail


def test_gpus_without_peer_access_are_named():
    ranks = [inventory(0, {"peer_access": {"gpu1": True, "gpu2": False}}), inventory(1, {}), inventory(2, {})]
    (finding,) = findings.check_mapping(ranks, None)
    assert finding.detail.endswith("no peer access: 0 and 2.")


def test_staged_writes_are_a_warning_over_rdma():
    wirings = [{"transport": {"provider": "verbs;ofi_rxm", "staged": staged}} for staged in (False, True)]
    *_, direct, staged = findings.check_transport([inventory(0, {}), inventory(1, {})], wirings, in_use=True)
    assert (direct.status, staged.status) == ("ok", "warning")
    assert "rank 1 through pinned host memory" in staged.detail


def test_rdma_devices_that_are_down_or_unused(tmp_path):
    port = tmp_path / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n")
    (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    ranks = [inventory(0, rdma_ports=rdma_ports(tmp_path))]
    assert ranks[0]["rdma_ports"] == {
        "mlx5_0:1": {"state": "DOWN", "rate": "400 Gb/sec (4X NDR)", "link_layer": "unknown"}
    }
    assert "mlx5_0:1 of host" in next(findings.check_providers(ranks, {}, None)).detail
    over_tcp = next(findings.check_transport(ranks, [{"transport": {"provider": "net"}}], in_use=False))
    assert "has RDMA devices" in over_tcp.advice
