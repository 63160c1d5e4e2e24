"""`expertway plan`, and the command line itself."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from command_line import expertway_command, report_and_text
from expertway.benchmark.exchange_workload import ExchangeWorkload, exchange_for
from expertway.benchmark.workload import Case
from expertway.command.memory import MIB, memory_for
from support.cluster import ONE_NODE, Cluster
from support.pool import GPU_SMS, TIMEOUT
from support.windows import windows

CASE = Case("grouped", ranks=4, sms=1, tokens=40, hidden=256, experts=18, topk=4)


def real_exchange(rank, case, window_bytes):
    before = windows()
    with exchange_for(rank, case, window_bytes=window_bytes, timeout=TIMEOUT) as exchange:
        return exchange.window_bytes, exchange.network_bytes, sum(end - start for start, end in windows() - before)


@pytest.mark.parametrize(
    ("cluster", "window_mib"),
    [(ONE_NODE, 60), (Cluster(2), 60), (Cluster(2), 4), (Cluster(2), 62), (Cluster(4), 14), (Cluster(2, "direct"), 20)],
    ids=str,
)
def test_the_buffers_are_those_of_a_real_exchange(node_pool, cluster, window_mib):
    ranks_per_node = CASE.ranks // cluster.layout
    planned = memory_for(CASE, ranks_per_node, cluster.mode == "relay", window_mib * MIB)
    for window, network, mapped in node_pool.across(cluster).run(CASE.ranks, real_exchange, CASE, window_mib * MIB):
        assert (window, network) == (planned.window, planned.network)
        if node_pool.device_type == "cpu":
            assert mapped == ranks_per_node * (planned.window + planned.network + planned.network_state)


def test_the_network_buffers_stop_growing_where_the_library_stops(cpu_pool):
    planned = memory_for(CASE, 1, True, 70 * MIB)
    assert cpu_pool.across(Cluster(4)).run(4, real_exchange, CASE, 70 * MIB)[0][1] == planned.network == 512 * MIB


def real_outputs(rank, case):
    with exchange_for(rank, case, window_bytes=2 * MIB, timeout=TIMEOUT) as exchange:
        workload = ExchangeWorkload(rank, case, exchange)
        out, batch = workload.check(), workload.dispatch()
        workload.synchronize()
    tensors = [each for each in (*batch[:4], batch.routing.choices, batch.routing.routes) if each is not None]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    return sum(storages.values()), out.nbytes


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize(
    ("mode", "tokens", "tolerance"),
    [
        ("grouped", 40, 1e-3),
        ("slabs", 200, 1e-3),
        ("compact", 40, 1e-3),
        ("grouped", 2000, 0.05),
        ("compact", 2000, 0.05),
    ],
)
def test_the_batch_is_what_a_real_dispatch_returns(node_pool, mode, tokens, tolerance, fp8):
    case = replace(CASE, mode=mode, tokens=tokens, fp8=fp8, sms=GPU_SMS if node_pool.device_type == "cuda" else 1)
    planned = memory_for(case, case.ranks, True, 2 * MIB)
    batch, combined = node_pool.run(case.ranks, real_outputs, case)[0]
    assert planned.batch == pytest.approx(batch, rel=tolerance)
    assert planned.combined == combined


def test_times_are_labelled_and_are_those_of_the_manual(tmp_path):
    report, text = report_and_text(tmp_path, "plan", "--nodes", "2, 4", "8", "--tokens", " 4096 ,128")
    assert [round(row["modelled"]["round_trip_us"]) for row in report["results"]] == [286, 358, 473, 4922, 5603, 9057]
    assert "Modelled round trip" in text
    assert "MODELLED, not measured" in text
    for row in report["results"]:
        assert 2 * row["memory_bytes"]["total"] == sum(row["memory_bytes"].values())
        assert f" {row['memory_bytes']['total'] / MIB:.0f} " in text


def test_a_slower_network_and_direct_mode_cost_more(tmp_path):
    def row(*arguments):
        return report_and_text(tmp_path, "plan", "--nodes=2", "--tokens=4096", *arguments)[0]["results"][0]

    usual = row()
    for other in (row("--gbps", 100), row("--mode", "Direct"), row("--dtype", "BF16")):
        assert other["modelled"]["round_trip_us"] > usual["modelled"]["round_trip_us"]


def test_uneven_experts_get_memory_but_no_time(tmp_path):
    report, text = report_and_text(tmp_path, "plan", "--nodes=3", "--tokens=8")
    assert report["results"][0]["modelled"] is None
    assert "do not divide evenly" in text


def test_a_name_stays_text_in_the_report_and_its_command(tmp_path):
    config = tmp_path / "a b;$(c) \x1b[2J.json"
    config.write_text('{"hidden_size": 128, "num_experts": 64, "num_experts_per_tok": 2}')
    assert "\x1b" not in expertway_command("plan", "--model", config)[1]
    report = json.loads(expertway_command("plan", "--json", "--model", config)[1])
    assert shlex.split(report["command"]) == ["expertway", "plan", "--json", "--model", str(config)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("plan --nodes 17", "ranks is 136; expected 1 to 128"),
        ("plan --tokens 8 x", "'x' is not a whole number"),
        ("plan --tokens 4,096", "thousands separator"),
        ("plan --tokens 99999999999", "99999999999 is far beyond"),
        ("plan --gbps nan", "'nan' is not a number above 0"),
        ("plan --model gpt-oss --dtype fp8", "has hidden 2880"),
        ("plan --layout slabs --tokens 4096", "takes at most 512"),
        ("plan --model ,", "'' is not a preset"),
        ("plan --output no/such/folder.json", "'no/such' does not exist"),
        ("bench --plot times.txt", "ends in .png"),
        ("bench --ranks 2 --nodes 3", "only 2 ranks"),
        ("doctor --ranks 129", "ranks is 129"),
        ("doctor --timeout 0", "'0' is not a number above 0"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    code, output, errors = expertway_command(*arguments.split())
    assert (code, output) == (2, "")
    assert cause in errors


def test_without_arguments_it_says_what_was_built():
    code, output, _ = expertway_command()
    assert code == 0
    assert [line.split(":")[0] for line in output.splitlines()[1:]] == ["CPU path", "CUDA kernels", "Network transport"]


def test_a_reader_that_leaves_early_is_no_error(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "expertway", "plan", "--output", tmp_path / "plan.json"]
    with open(writing, "w") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 0, ended.stderr
    assert json.loads((tmp_path / "plan.json").read_text())["results"]
