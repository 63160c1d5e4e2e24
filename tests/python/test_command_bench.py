"""`expertway bench`, and the workloads of the libraries beside which it times Expertway."""

import sys
from dataclasses import replace
from importlib.machinery import ExtensionFileLoader
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from command_line import DEVICES, ON_GPU, inventory, report_and_text
from expertway.benchmark.all_to_all import AllToAllWorkload
from expertway.benchmark.deep_ep_workloads import UnavailableError, counterpart, real_deep_ep
from expertway.benchmark.workload import Case, WrongResultError
from expertway.command import plot
from expertway.command.bench_report import BenchReport, Result
from expertway.command.models import PRESETS
from support.cluster import needs_network

CASE = Case("grouped", ranks=2, sms=2, tokens=9, hidden=256, experts=8, topk=3)
CASES = [
    replace(CASE, mode=mode, tokens=tokens, fp8=fp8)
    for mode in ("grouped", "compact", "slabs")
    for tokens, fp8 in ((9, True), (9, False), (1, True), (600, True))
]


def small_model(folder, name, hidden, experts):
    (folder / name).write_text(f'{{"hidden_size": {hidden}, "num_experts": {experts}, "num_experts_per_tok": 2}}')
    return folder / name


@needs_network
@pytest.mark.parametrize("device", DEVICES)
def test_the_report_says_what_was_measured_and_how(tmp_path, monkeypatch, device):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("EXPERTWAY_PROVIDER", "tcp")
    models = small_model(tmp_path, "even", 128, 4), small_model(tmp_path, "odd", 72, 5)
    arguments = "--ranks=2", "--nodes=2", "--tokens=3", "--device", device, "--plot", tmp_path / "times.png"
    report, text = report_and_text(tmp_path, "bench", "--model", *models, *arguments)
    even, odd = report["results"]
    assert (even["dtype"], odd["dtype"]) == ("fp8", "bf16")
    assert even["expertway"]["round_trip_us"] == sorted(even["expertway"]["samples"]["round_trip_us"])[3]
    assert f" {even['expertway']['round_trip_us']:.1f} " in text
    assert "all_to_all" not in odd
    if device == "cpu":
        assert even["all_to_all"]["ratio"] == even["all_to_all"]["round_trip_us"] / even["expertway"]["round_trip_us"]
        assert "do not divide among the ranks" in text
    assert report["ranks"][1]["versions"]["torch"] == torch.__version__
    assert report["ranks"][1]["variables"]["EXPERTWAY_PROVIDER"] == "tcp"
    assert report["wiring"][1]["nodes"] == [0, 1]
    assert "tcp, which is not RDMA" in text
    assert report["method"] in text
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_all_to_all_runs_on_nccl_with_a_gpu_for_each_rank(tmp_path, device):
    arguments = "--ranks=1", "--tokens=3,600", "--against=all-to-all", "--device", device
    report, _ = report_and_text(tmp_path, "bench", "--model", small_model(tmp_path, "model", 128, 4), *arguments)
    assert ["all_to_all" in each for each in report["results"]] == [True, True]


def test_a_failure_is_reported_in_place_of_times(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTWAY_MODE", "fast")
    report, text = report_and_text(tmp_path, "bench", "--device=cpu", code=1)
    assert report["results"] == []
    assert "EXPERTWAY_MODE is 'fast'" in text


def check_all_to_all(rank):
    for case in CASES:
        workload = AllToAllWorkload(rank, case, rank.group)
        assert torch.equal(workload.check().clone(), workload.round_trip())


def test_all_to_all_does_the_same_work(cpu_pool):
    cpu_pool.run(2, check_all_to_all)


def measure_with_swapped_rows(rank):
    workload = AllToAllWorkload(rank, CASE, rank.group)
    if rank.rank == 1:
        combine = workload.combine
        workload.combine = lambda received: combine(received).flip(0)
    with pytest.raises(WrongResultError, match=r"rank 1: .* 8 tokens are wrong"):
        workload.measure()


def test_a_wrong_result_on_one_rank_is_timed_on_none(cpu_pool):
    cpu_pool.run(2, measure_with_swapped_rows)


def check_deep_ep_calls(rank, names):
    """Expertway's package stands in for each version of DeepEP, whose interface it has."""
    import deep_ep

    version, apis = SimpleNamespace(**{name: getattr(deep_ep, name) for name in names}), {}
    for case in CASES:
        try:
            workload = counterpart(version, case.mode)(rank, case, version, rank.group)
        except UnavailableError:
            continue
        workload.measure() if case == CASES[0] else workload.check()
        workload.buffer.destroy()
        apis[case.mode] = workload.api
    return apis


@pytest.mark.parametrize(
    ("names", "apis"),
    [
        (["Buffer"], {"compact": "V1 normal", "slabs": "low-latency"}),
        (["ElasticBuffer"], {"grouped": "V2", "compact": "V2"}),
        (["EPBuffer"], {"grouped": "V2", "compact": "V2"}),
    ],
)
def test_the_calls_for_each_version_of_deep_ep(node_pool, names, apis):
    pytest.importorskip("deep_ep")
    if node_pool.device_type == "cpu" and torch.cuda.is_available():
        pytest.skip("DeepEP's constructors take the GPU where there is one")
    assert node_pool.run(2, check_deep_ep_calls, names) == [apis] * 2


def test_only_the_real_deep_ep_counts(monkeypatch):
    module = pytest.importorskip("deep_ep")
    with pytest.raises(UnavailableError, match="Expertway's own"):
        real_deep_ep()
    monkeypatch.setitem(sys.modules, "deep_ep._C", SimpleNamespace(__loader__=ExtensionFileLoader("_C", "_C.so")))
    assert real_deep_ep() is module
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    with pytest.raises(UnavailableError, match="not installed"):
        real_deep_ep()


def report_from_a_shared_gpu(name):
    def attempts(graphed=True, **times):
        return [{"samples": {key: [us] * 7 for key, us in times.items()}, "graphed": graphed}] * 2

    result = Result(PRESETS["kimi-k2"]._replace(name=name), CASE)
    result.record("expertway", attempts(dispatch_us=5, round_trip_us=10, eager_round_trip_us=20))
    result.record("all_to_all", attempts(graphed=False, round_trip_us=100))
    result.record("deep_ep", attempts(round_trip_us=30))
    ranks = [inventory(rank, {"uuid": "one", "mps": True}) for rank in range(2)]
    wiring = [{"nodes": [0, 0], "sms": 32, "transport": None, "debug": False}] * 2
    return BenchReport("torchrun", "cuda", [result], ranks, wiring=wiring, deep_ep={"version": "2.1", "api": "V2"})


def test_eager_calls_are_compared_with_eager_ones_and_sharing_is_said():
    text = " ".join(report_from_a_shared_gpu("model").as_text().split())
    assert "Eager All-to-all Ratio DeepEP Ratio 9 5.0 10.0 20.0 100.0 5.00x 30.0 3.00x" in text
    assert "shared by ranks 0-1 under MPS" in text


def test_the_plot_has_every_line_and_keeps_names_as_text(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    name = r"$\nosuch$ <script>"
    report = report_from_a_shared_gpu(name)
    figure = plot.draw(name, report.panels(), report.caption())
    lines = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    assert lines == {"Expertway": [10], "Expertway, eager": [20], "All-to-all": [100], "DeepEP": [30]}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "times.svg")
    shown = " ".join(ElementTree.parse(tmp_path / "times.svg").getroot().itertext())
    assert shown.count(name) == 2
    assert "under MPS" in " ".join(shown.split())
